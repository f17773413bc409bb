"""Layers written the way users write them, which would go wrong if their Python ran a second time."""

import contextlib
import dataclasses
import random
import types

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.networks import in_mode, normal
from zoo.backend import replay_count

WIDTH = 4


@dataclasses.dataclass
class World:
    """What the layers share with the training step that calls them, besides their inputs and outputs."""

    gain: float = 1.0
    collected: list = dataclasses.field(default_factory=list)
    calls: int = 0

    @contextlib.contextmanager
    def amplified(self, gain):
        self.gain = gain
        yield
        self.gain = 1.0


class Habit(keras.Layer):
    def __init__(self, world):
        super().__init__()
        self.world, self.strength = world, 1.0
        self.wide, self.narrow = layers.Dense(4 * WIDTH, "tanh"), layers.Dense(WIDTH)
        self.wide.build((None, WIDTH))
        self.narrow.build((None, 4 * WIDTH))
        self.built = True

    def call(self, x):
        self.world.calls += 1
        return x + self.narrow(tf.sin(self.habit(self.wide(x))))

    def compute_output_shape(self, shape):
        return shape


class ReadsAttribute(Habit):
    def habit(self, x):
        return x * self.strength


class ReadsContext(Habit):
    def habit(self, x):
        return x * self.world.gain


class Counts(Habit):
    def habit(self, x):
        self.strength += 0.5
        return x * self.strength


class Normalises(Habit):
    """It depends on `trainable`, which the step toggles."""

    def __init__(self, world):
        super().__init__(world)
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.3)
        self.norm.build((None, 4 * WIDTH))

    def habit(self, x):
        return self.dropout(self.norm(x))


class DropsItself(Habit):
    def habit(self, x):
        return x if random.random() < 0.5 else 3 * tf.tanh(x)


class AddsNumpyNoise(Habit):
    def habit(self, x):
        return x * np.random.rand(4 * WIDTH).astype("float32")


class DrawsFromGenerator(Habit):
    def __init__(self, world):
        super().__init__(world)
        self.generator = tf.random.Generator.from_seed(1)

    def habit(self, x):
        return x * self.generator.normal(tf.shape(x))


class UsesRawVariable(Habit):
    def __init__(self, world):
        super().__init__(world)
        self.raw = tf.Variable(1.0)

    def habit(self, x):
        before = x * self.raw
        return tf.sin(before) * self.raw.assign_add(0.5)


class AssignsInCond(Habit):
    def __init__(self, world):
        super().__init__(world)
        self.count = self.add_weight((), initializer="ones", trainable=False)

    def habit(self, x):
        return x * ops.cond(ops.sum(x) > -1e9, lambda: self.count.assign_add(1.0) * 1.0, lambda: ops.ones(()))


class Branches(Habit):
    def habit(self, x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(2 * x), lambda: x * x)


class Loops(Habit):
    def habit(self, x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, tf.tanh(2 * x)), (0, x), maximum_iterations=2)[1]


class CallsFunction(Habit):
    def __init__(self, world):
        super().__init__(world)
        self.function = tf.function(lambda x: tf.tanh(x * self.wide.kernel[0]), autograph=False)

    def habit(self, x):
        return self.function(x)


class DefinesGradient(Habit):
    def habit(self, x):
        return tf.custom_gradient(lambda x: (x * x, lambda dy: dy * tf.cos(x) * 3))(x)


class Collects(Habit):
    def habit(self, x):
        self.world.collected.append(types.SimpleNamespace(features=tf.cos(x)))
        return x * self.world.collected[-1].features


class AddsLoss(Habit):
    def habit(self, x):
        self.add_loss(tf.reduce_mean(x**4))
        return x


HABITS = Habit.__subclasses__()


def trained(build, mode, toggles=True):
    """Two steps of the model from `build(world)`: all that they compute and leave behind, and the number of replays."""
    keras.utils.set_random_seed(0)
    world = World()
    model = build(world)
    habits = [layer for layer in model._flatten_layers() if isinstance(layer, Habit)]
    weights, x = model.trainable_weights, tf.constant(normal(6, WIDTH))
    world.calls = 0

    def step(x):
        world.collected.clear()
        with tf.GradientTape() as tape:
            tape.watch(x)
            first = model(x, training=True)
            for layer in habits:
                layer.strength, layer.trainable = layer.strength / 2, not toggles
            with world.amplified(2.0):
                second = model(first, training=True)
            for layer in habits:
                layer.trainable = True
            extras = [*model.losses, *(tf.reduce_mean(each.features**2) for each in world.collected)]
            loss = tf.reduce_mean(first * second) + sum(extras)
        return second, tape.gradient(loss, [x, *weights], unconnected_gradients="zero")

    compiled = in_mode(step, mode)
    with replay_count.counting() as replayed:
        results = [compiled(x), compiled(x / 2)]
    raw = [layer.raw for layer in habits if isinstance(layer, UsesRawVariable)]
    state = [variable.numpy() for variable in (*model.weights, *raw)]
    python = world.calls, [layer.strength for layer in habits], random.random(), np.random.rand()
    return types.SimpleNamespace(results=results, state=state, python=python, replays=len(replayed))
