"""What cannot be replayed exactly is refused by `Recompute` and kept by `checkpoint`, by name."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import zoo
from tests.networks import POLICIES, assert_close, in_mode, normal


class Culprit(keras.Layer):
    def __init__(self):
        super().__init__(name="culprit")
        self.raw = tf.Variable(2.0)
        self.count = self.add_weight((), initializer="zeros", trainable=False)
        self.calls = 0

    def compute_output_shape(self, shape):
        return shape


class RawRandom(Culprit):
    def call(self, x):
        return x * tf.random.uniform(tf.shape(x))


class RawVariable(Culprit):
    def call(self, x):
        return x * self.raw.assign_add(1.0)


class AssignsInCond(Culprit):
    def call(self, x):
        return x * ops.cond(ops.sum(x) > -1e9, lambda: self.count.assign_add(1.0) * 1.0, lambda: ops.ones(()))


class NumpyRandom(Culprit):
    def call(self, x):
        return x * np.random.default_rng().random()


class Counter(Culprit):
    def call(self, x):
        self.calls += 1
        return x * self.calls


class Stash(Culprit):
    def call(self, x):
        self.last = x * x
        return x


CULPRITS = {
    RawRandom: r"tf\.random",
    RawVariable: r"raw tf\.Variable",
    AssignsInCond: "inside a cond",
    NumpyRandom: "each time its Python runs",
    Counter: "each time its Python runs",
    Stash: "attribute 'last'",
}


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(("culprit", "reason"), CULPRITS.items())
def test_recompute_refuses(culprit, reason, mode):
    layer = zoo.Recompute(culprit())

    def step():
        with tf.GradientTape():
            return layer(tf.ones((2, 3)), training=True)

    with pytest.raises(zoo.NotReplayableError, match=f"culprit.*{reason}"):
        in_mode(step, mode)()


def around(culprit):
    def block():
        return [layers.Dense(16), layers.LayerNormalization(), layers.Activation("tanh"), layers.Dense(3)]

    return keras.Sequential([keras.Input((3,)), *block(), culprit, *block()])


@pytest.mark.parametrize(("culprit", "reason"), CULPRITS.items())
def test_checkpoint_keeps_and_says_so(culprit, reason):
    with pytest.warns(zoo.KeptLayerWarning, match=f"'culprit' is kept.*{reason}"):
        model = zoo.checkpoint(around(culprit()))
    assert [row.layers for row in model.plan.rows if row.action.startswith("keep: it")] == ["culprit"]


@pytest.mark.parametrize("policy", POLICIES)
def test_gradients_are_right_around_a_kept_layer(policy):
    plain = around(RawRandom())
    with pytest.warns(zoo.KeptLayerWarning):
        model = zoo.checkpoint(plain, policy)

    def gradients(model):
        tf.random.set_seed(0)
        with tf.GradientTape() as tape:
            y = model(normal(4, 3), training=True)
        return tape.gradient(y, model.trainable_weights)

    assert_close(gradients(model), gradients(plain))
