"""A replay may round otherwise than the first run. The gradient must still be that of what the first run computed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorflow.python.framework import op_def_registry

import zoo
from tests.networks import assert_close, in_mode, normal, precision
from zoo.backend import replay_count
from zoo.backend.tf import order
from zoo.backend.tf.replay import operations
from zoo.blocks.layers import MaxPooling2D

WINNERS = {
    "max": lambda x: tf.reduce_max(x, (1, 2)),
    "min": lambda x: tf.reduce_min(x, 1),
    "segments": lambda x: tf.math.unsorted_segment_max(x, [0, 1, 0, 1], 2),
    "pooling": MaxPooling2D(2),
}
CHOICES = {
    "ArgMax": lambda x: x * tf.one_hot(tf.argmax(x, -1), 8),
    "TopKV2": lambda x: tf.gather(x, tf.argsort(x), batch_dims=1),
    "Greater": lambda x: x * tf.cast(x > 0.3, x.dtype),
    "Round": lambda x: x * tf.round(4 * x),
    "Cast": lambda x: x * tf.gather(tf.linspace(0.0, 1.0, 9), tf.cast(4 * x + 4, tf.int32)),
    "FakeQuantWithMinMaxArgs": lambda x: x * tf.quantization.fake_quant_with_min_max_args(x),
}


def gradients_of(fn, weights):
    def step(x):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.square(y)) for y in keras.tree.flatten(fn(x)))
        return tape.gradient(loss, weights)

    return step


def replayed_types(step, x):
    ops = tf.function(step, autograph=False).get_concrete_function(x).graph.get_operations()
    return {op.type for op in ops if op.name.startswith("replay/")}


@pytest.fixture
def replays_round_otherwise(monkeypatch):
    """Whether XLA's do depends on what it fuses. So we change the last digits of what passes a replay's barrier."""
    together = order._together
    monkeypatch.setattr(order, "_together", lambda tensors: [x * (1 + 2**-21) for x in together(tensors)])


@pytest.mark.usefixtures("replays_round_otherwise")
@pytest.mark.parametrize("kept", ["result", "candidates"])
@pytest.mark.parametrize(
    ("name", "from_outside"),
    # Traced outside XLA, pooling is the stock operation, whose compiled gradient reads the candidates alone.
    [*((name, False) for name in WINNERS), *((name, True) for name in WINNERS if name != "pooling")],
)
def test_the_winner_gets_its_gradient_under_xla(name, kept, from_outside):
    dense, x = layers.Dense(64, "swish"), tf.constant(normal(4, 16, 16, 8))
    dense.build(x.shape)

    def block(x):
        candidates = dense(x)
        winners = WINNERS[name](candidates)
        return winners if kept == "result" else (candidates, tf.sin(winners) * 50)

    def headed(results):
        """A segment that leads straight into the backward pass would not be replayed."""
        return keras.tree.map_structure(lambda y: y @ normal(64, 4), results)

    recomputed = zoo.Recompute(block)
    forward = in_mode(lambda x: headed(recomputed(x, training=True)), "graph" if from_outside else "eager")
    with replay_count.counting() as replayed:
        actual = in_mode(gradients_of(forward, dense.weights), "xla")(x)
    assert replayed
    assert_close(actual, gradients_of(lambda x: headed(block(x)), dense.weights)(x))


@pytest.mark.parametrize("op_type", CHOICES)
def test_a_choice_is_not_made_again(op_type):
    dense, x = layers.Dense(8, "tanh"), tf.constant(normal(5, 8))
    dense.build(x.shape)

    def block(x):
        return tf.sin(CHOICES[op_type](dense(x)))

    step = gradients_of(zoo.Recompute(block), dense.weights)
    assert {"Tanh", op_type} & replayed_types(step, x) == {"Tanh"}
    for mode in ("eager", "graph"):
        assert_close(in_mode(step, mode)(x), gradients_of(block, dense.weights)(x))


def test_a_choice_inside_a_branch_is_not_made_again_but_a_mask_of_noise_or_padding_is():
    dense, drop, x = layers.Dense(8, "tanh"), layers.Dropout(0.5), tf.constant(normal(5, 8))
    dense.build(x.shape)

    def types(fn):
        return replayed_types(gradients_of(zoo.Recompute(lambda x: tf.sin(fn(x))), dense.weights), x)

    def branched(fn):
        return lambda x: (lambda h: tf.cond(x[0, 0] > -9, lambda: fn(h), lambda: h))(dense(x))

    assert "StatelessIf" in types(branched(tf.square))
    assert "StatelessIf" not in types(branched(CHOICES["ArgMax"]))
    assert {"GreaterEqual", "NotEqual"} <= types(lambda x: drop(dense(x), training=True) * tf.cast(x != 0, x.dtype))


class Routed(layers.Layer):
    """Each row takes the best of its experts. `offsets` has a gradient exactly where one was taken."""

    def build(self, shape):
        self.norm, self.router, self.experts = layers.LayerNormalization(), layers.Dense(8), layers.Dense(8 * 16)
        self.offsets = self.add_weight((shape[0], 8, 16), "zeros")
        self.taken = self.add_weight((shape[0],), "zeros", "int32", trainable=False)

    def call(self, x):
        h = self.norm(x)
        best = ops.argmax(ops.softmax(0.1 * self.router(h)), -1)
        self.taken.assign(best)
        return x + tf.gather(ops.tanh(ops.reshape(self.experts(h), (-1, 8, 16))) + self.offsets, best, batch_dims=1)


def test_only_the_experts_that_were_taken_are_trained_in_bfloat16():
    with precision("mixed_bfloat16"):
        blocks = [Routed() for _ in range(4)]
        model = zoo.checkpoint(keras.Sequential([keras.Input((16,), 1024), layers.Dense(16), *blocks]))
    model.compile("sgd", "mse", jit_compile=True)
    model.fit(normal(1024, 16), normal(1024, 16, seed=1), batch_size=1024, verbose=0)
    for block in blocks:
        np.testing.assert_array_equal(block.offsets.numpy().any(-1), np.eye(8, dtype=bool)[block.taken.numpy()])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_operation_that_is_not_known_is_not_repeated(mode):
    """This one is random, although TensorFlow calls it stateless."""
    scale = tf.Variable(tf.ones(3))
    pooled = zoo.Recompute(lambda x: tf.square(tf.nn.fractional_avg_pool(x * scale, [1, 1.5, 1.5, 1])[0]))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(pooled(x))
        return loss, tf.reduce_sum(tape.gradient(loss, scale)) / 2  # equal, since the loss is a square

    assert_close(*in_mode(step, mode)(tf.constant(normal(2, 20, 20, 3))))


def test_no_known_operation_has_state_or_a_seed_of_its_own():
    definitions = map(op_def_registry.get, dir(tf.raw_ops))
    known = [each for each in definitions if each and operations.is_pure(each.name)]
    assert len(known) > 200
    assert [each.name for each in known if each.is_stateful or "seed" in {attr.name for attr in each.attr}] == []
