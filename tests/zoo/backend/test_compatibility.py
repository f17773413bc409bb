"""A Keras or TensorFlow that has changed a private name stops the feature that needs it, and says why."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import zoo
from tests.networks import chain, normal, outputs_and_gradients
from zoo.backend import autodiff, compatibility, order, segments, state
from zoo.backend.tf.replay import eager, forward_graph, outside

CHECKS = (
    compatibility.require_keras,
    segments.require_replays,
    autodiff._require_bypass,
    state._require_handles_to_show,
    order._require_loops_to_show,
)


@pytest.fixture(autouse=True)
def unchecked():
    for check in CHECKS:
        check.cache_clear()


@pytest.mark.parametrize("name", compatibility.KERAS_NAMES)
def test_keras_uses_each_name_and_a_class_that_does_not_is_noticed(name, monkeypatch):
    compatibility.require_keras(name)
    compatibility.require_keras.cache_clear()
    consequence = compatibility.KERAS_NAMES[name][1]
    monkeypatch.setitem(compatibility.KERAS_NAMES, name, (layers.ReLU, consequence))
    with pytest.raises(RuntimeError, match=f"no longer uses '{name}', so {consequence}"):
        compatibility.require_keras(name)


def test_a_keras_that_runs_its_graphs_another_way(monkeypatch):
    plain, functional = chain(4, 8), compatibility.KERAS_NAMES["_run_through_graph"][0]
    monkeypatch.setattr(functional, "call", lambda self, x, **_: keras.Function.call(self, x))
    with pytest.raises(RuntimeError, match="checkpointing would save nothing"):
        zoo.checkpoint(plain)


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [
        (forward_graph, "_GRADIENT_SCOPE", forward_graph.re.compile("renamed")),
        (outside.tf_ops, "get_gradient_function", lambda _: None),
        (eager.pywrap_tfe, "TFE_Py_TapeSetDeleteTrace", lambda _: None),
    ],
    ids=["graph", "outside", "eager"],
)
def test_a_tensorflow_in_which_nothing_would_be_replayed(owner, name, changed, monkeypatch):
    model = zoo.checkpoint(chain(4, 8))
    segments.require_replays.cache_clear()
    monkeypatch.setattr(owner, name, changed)
    if owner is eager.pywrap_tfe:
        monkeypatch.setattr(eager.record, "record_operation_backprop_only", lambda *_: None)
    with pytest.raises(RuntimeError, match="checkpointing would save nothing"):
        outputs_and_gradients(model, normal(2, 8))


def test_a_recompute_grad_that_cannot_be_switched_off(monkeypatch):
    def renamed(fn):
        return tf.custom_gradient(lambda x: (fn(x), lambda dy: autodiff.vjp(lambda x: [fn(x)], [x], [dy])))

    monkeypatch.setattr(tf, "recompute_grad", renamed)
    with pytest.raises(RuntimeError, match=r"would compare tf\.recompute_grad with itself"):
        zoo.verify(chain(1, 8), normal(2, 8), mode="eager")


def test_variables_that_are_changed_without_their_handle(monkeypatch):
    def assign_add(variable, value):
        tf.raw_ops.AssignAddVariableOp(resource=variable._handle, value=value)

    monkeypatch.setattr(type(tf.Variable(0.0)), "assign_add", assign_add)
    with pytest.raises(RuntimeError, match="variables that no layer tracks"):
        state.Snapshot().adding_all_used()


def test_loops_that_do_not_show(monkeypatch):
    monkeypatch.setattr(order, "_in_loop", lambda: False)
    with pytest.raises(RuntimeError, match="XLA's loops"):
        tf.function(order.in_xla_loop, jit_compile=True, autograph=False)()
