"""The private names of Keras and TensorFlow that the engine leans on. These fail if an upgrade moves one."""

import keras
import tensorflow as tf
from keras import layers, ops

from zoo.backend import keras_private, keras_views, order, segments
from zoo.engine import dry_run


def test_the_call_context_is_read_and_restored():
    seen = []

    class Spy(keras.Layer):
        def call(self, x, training=None):
            seen.append((training, keras_private.CallState.current()))
            return x

    spy = Spy(dtype="mixed_float16")
    spy.built = True
    spy(ops.ones(1), training=True)
    state = seen[-1][1]
    assert (state.arguments["training"], state.autocast.dtype) == (True, "float16")
    with state.restored():
        spy(ops.ones(1))
    assert seen[-1][0] is True


def test_the_stateless_scope_is_found():
    with keras.StatelessScope() as scope:
        assert keras_private.current_scope() is scope


def test_a_models_graph_and_its_runner():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.ReLU()])
    assert [node.operation for node in keras_private.nodes_in_order(keras_private.functional_of(model))] == model.layers
    assert keras_views.with_graph_runner(model, lambda inputs, _: inputs[0] + 6)(ops.ones((1, 2))).numpy().tolist() == [
        [7, 7]
    ]


def test_a_view_tracks_its_own_attributes():
    layer = layers.Dense(2)
    view = keras_views.view(layer)
    view.extra = layers.ReLU()
    assert (keras_private.children(view), keras_private.children(layer)) == ([view.extra], [])


def test_a_recording_inside_another_sees_the_same_operations():
    inner = []

    def record_again(x):
        return segments.record(lambda _: tf.sin(x) * x, lambda recording, _: inner.extend(recording.operations) or ())

    assert dry_run.operations_of(record_again, keras.KerasTensor((2, 3))) == inner
    assert [op.outputs[0].shape for op in inner] == [(2, 3), (2, 3)]


def test_each_call_of_a_layer_is_observed():
    model, events = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.ReLU()]), []
    with keras_private.observing_calls(events.append, lambda: events.append("left")):
        model(ops.ones((1, 2)))
    assert list(dict.fromkeys(event for event in events if event != "left")) == [model, *model.layers]
    assert 2 * events.count("left") == len(events)


def test_the_barrier_has_a_gradient():
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = order.barrier([x], [x + 1])[0] ** 2
        return tape.gradient(y, x)

    assert slope(tf.constant([3.0])).numpy().tolist() == [6]


def test_a_barrier_that_was_traced_outside_xla_still_holds_in_it():
    x = tf.ones(3)
    traced = tf.function(lambda x: order.barrier([x + 1], [x * 2])).get_concrete_function(x)
    compiled = tf.function(lambda x: traced(x), jit_compile=True)
    assert "opt-barrier" in compiled.experimental_get_compiler_ir(x)("hlo")
    assert compiled(x)[0].numpy().tolist() == traced(x)[0].numpy().tolist() == [2, 2, 2]
