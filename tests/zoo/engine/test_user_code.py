"""A model's Python runs once, so whatever it does, the results are those of the plain model."""

import dataclasses
import functools
import gc
import weakref

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from keras import layers

import zoo
from benchmarks.stock import Flat
from tests.habits import HABITS, WIDTH, trained
from tests.networks import MODES, POLICIES, activation_peak, assert_close, assert_same, chain, in_mode, normal


def sequential(parts):
    return keras.Sequential([keras.Input((WIDTH,)), *parts])


def assert_equal_training(checkpointed, plain, mode, **options):
    actual, expected = trained(checkpointed, mode, **options), trained(plain, mode, **options)
    assert_close(actual.results, expected.results)
    assert_close(actual.state, expected.state, 1e-6)
    assert actual.python == expected.python
    assert (actual.replays > 0, expected.replays) == (True, 0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("habit", HABITS)
def test_each_habit(habit, mode):
    assert_equal_training(lambda world: zoo.Recompute(habit(world)), habit, mode)


@pytest.mark.parametrize(("mode", "examples"), [("eager", 15), ("graph", 8), ("xla", 4)])
@pytest.mark.filterwarnings("ignore:.*finds nothing in")
def test_random_programs(mode, examples):
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.seed(2)
    @hypothesis.given(
        st.lists(st.tuples(st.sampled_from(HABITS), st.booleans()), min_size=3, max_size=5),
        st.sampled_from([Flat, sequential]),
        st.sampled_from([*POLICIES, "Recompute"]),
        st.booleans(),
    )
    def check(program, container, policy, toggles):
        def plain(world):
            return container([habit(world) for habit, _ in program])

        def checkpointed(world):
            wrapped = [zoo.Recompute(habit(world)) if own else habit(world) for habit, own in program]
            model = container([*wrapped[:-1], zoo.Recompute(wrapped[-1])])
            return zoo.Recompute(model) if policy == "Recompute" else zoo.checkpoint(model, policy)

        assert_equal_training(checkpointed, plain, mode, toggles=toggles)

    check()


@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_belongs_to_the_raw_random_numbers_that_were_drawn(mode):
    layer, x = zoo.Recompute(lambda x: 2 * x * tf.exp(tf.random.normal(tf.shape(x)))), tf.ones((4, 8))

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, x)

    step = in_mode(step, mode)
    (first, gradient), (second, _) = step(), step()
    assert_close(gradient, first)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_python_callback_runs_once(mode):
    seen, x = [], tf.constant(normal(2, 3))

    def noted(value):
        seen.append(value)
        return np.float32(len(seen) + 1)

    layer = zoo.Recompute(lambda x: tf.sin(tf.sin(x) * tf.numpy_function(noted, [x], tf.float32, stateful=False)))

    def step(x):  # on a constant, the graph's optimiser would itself run the callback
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return tape.gradient(y, x)

    assert_close(in_mode(step, mode)(x), np.cos(2 * np.sin(x)) * 2 * np.cos(x))
    assert len(seen) == 1


@dataclasses.dataclass
class Output:
    hidden: tf.Tensor
    scores: tf.Tensor


@pytest.mark.parametrize("mode", MODES)
def test_tensors_that_leave_in_a_dataclass_or_in_an_argument(mode):
    x = tf.constant(normal(2, 3))

    def block(x, cache):
        cache["keys"] = tf.sin(3 * x)
        return Output(tf.tanh(cache["keys"] * x), tf.exp(tf.cos(x)))

    def gradient(fn):
        cache = {}
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = fn(x, cache=cache)
            y = output.hidden * output.scores * cache["keys"]
        return tape.gradient(y, x)

    recomputed = zoo.Recompute(block)
    assert_close(in_mode(lambda: gradient(recomputed), mode)(), gradient(block))


@pytest.mark.parametrize("mode", MODES)
def test_weights_that_change_between_the_passes(mode):
    plain, x = chain(4, 8), tf.constant(normal(4, 8))
    start = plain.get_weights()

    def gradient(model):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        for weight in plain.weights:
            weight.assign(2 * weight)
        return tape.gradient(y, x)

    expected = gradient(plain)
    plain.set_weights(start)
    assert_close(in_mode(functools.partial(gradient, zoo.checkpoint(plain)), mode)(), expected)


@pytest.mark.parametrize("mode", MODES)
def test_grouped_convolutions_are_recomputed(mode):
    """Keras runs each of them in a compiled function of its own, as in ConvNeXt."""
    plain = keras.Sequential([keras.Input((16, 16, 8))])
    for _ in range(12):
        plain.add(layers.Conv2D(8, 3, padding="same", groups=8, activation="tanh"))
    model = zoo.checkpoint(plain)
    assert not any(row.action.startswith("keep: it") for row in model.plan.rows)
    assert_same(model, normal(2, 16, 16, 8), mode, plain)
    if mode == "graph":
        assert activation_peak(model, 32) < 0.75 * activation_peak(plain, 32)


class CountsInLoop(keras.Layer):
    def build(self, _):
        self.count = self.add_weight((), initializer="ones", trainable=False)

    def call(self, x):
        def turn(i, x):
            return i + 1, tf.tanh(x * self.count.assign_add(1.0))

        return tf.while_loop(lambda i, _: i < 2, turn, (0, x), maximum_iterations=2)[1]

    def compute_output_shape(self, shape):
        return shape


def test_a_loop_that_changes_state_is_kept_by_name():
    plain = keras.Sequential([keras.Input((8,)), chain(3, 8), CountsInLoop(name="culprit"), chain(3, 8)])
    with pytest.warns(zoo.KeptLayerWarning, match="'culprit' is kept.*loop that changes state"):
        model = zoo.checkpoint(plain)
    assert [row.layers for row in model.plan.rows if row.action.startswith("keep: it")] == ["culprit"]
    assert_same(model, normal(4, 8), "graph", plain)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prepare", [zoo.checkpoint, zoo.Recompute, lambda plain: zoo.checkpoint(Flat([plain]))])
def test_a_deleted_model_is_freed(prepare, mode):
    def use():
        plain = keras.Sequential([keras.Input((8, 8)), zoo.blocks.TransformerBlock(2, 16), layers.Dense(8, "tanh")])
        model = zoo.checkpoint(plain, "memory") if prepare is zoo.checkpoint else prepare(plain)

        def step(x):
            with tf.GradientTape() as tape:
                y = model(x, training=True)
            return tape.gradient(y, model.trainable_weights)

        in_mode(step, mode)(tf.ones((2, 8, 8)))
        return [weakref.ref(weight.value) for weight in plain.weights]

    weights = use()
    keras.backend.clear_session()
    gc.collect()
    assert not any(weight() is not None for weight in weights)
