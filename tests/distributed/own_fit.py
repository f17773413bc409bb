"""A user's own `fit` on two replicas, which are Horovod's ranks or those of a strategy."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import SGD

import zoo
from tests.distributed.optimizers import HOLDERS, Wrapper, clipped
from tests.networks import assert_close, normal
from zoo.backend import replicas
from zoo.distribute import Broadcast, DistributedOptimizer, synchronize_norms


@keras.saving.register_keras_serializable("tests")
class OwnNorm(keras.Layer):
    """Its config says nothing of its norm."""

    def build(self, shape):
        self.norm = layers.BatchNormalization()
        self.norm.build(shape)

    def call(self, x, training=None):
        return self.norm(x, training=training)


def with_norms():
    stack = [layers.BatchNormalization(), OwnNorm(), zoo.blocks.DenseBlock(2, 2), layers.Flatten(), layers.Dense(2)]
    return keras.Sequential([keras.Input((2, 2, 2)), *stack])


def with_mask():
    stack = [layers.Masking(), layers.BatchNormalization(synchronized=True), layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((3, 2)), *stack])


def dense():
    return keras.Sequential([keras.Input((2,)), layers.Dense(2)])


def with_dropout(policy):
    x = inputs = keras.Input((300, 2))  # long enough for tiles
    x = layers.Dropout(0.3)(layers.MultiHeadAttention(1, 2, dropout=0.5)(x, x))
    return zoo.checkpoint(keras.Model(inputs, layers.GlobalAveragePooling1D()(x)), policy)


def cases(folder):
    """For each name: functions that give the model and the optimizer, and the inputs of one batch."""
    images = normal(4, 2, 2, 2) + np.arange(4, dtype="float32").reshape(4, 1, 1, 1)
    padded = normal(4, 3, 2) * (np.arange(3) <= np.array([[0], [0], [2], [1]]))[..., None].astype("float32")
    found = {name: (dense, make, normal(4, 2)) for name, make in HOLDERS.items()}
    for name in ("plain", "checkpointed"):
        found[name] = (lambda name=name: keras.models.load_model(Path(folder, f"{name}.keras")), SGD, images)
    return found | {"masked": (with_mask, SGD, padded)}


def trained(build, make, x, scope=contextlib.nullcontext, rows=slice(None), callbacks=None, batch_size=4):
    keras.utils.set_random_seed(0)
    with scope():
        model = build()
        model.compile(make(), "mse", jit_compile=False)
    model.fit(x[rows], normal(4, 2, seed=1)[rows], batch_size, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    return model.get_weights()


def record_one_process(folder):
    synchronize_norms(with_norms()).save(Path(folder, "plain.keras"))
    synchronize_norms(zoo.checkpoint(with_norms())).save(Path(folder, "checkpointed.keras"))
    for name, case in cases(folder).items():
        np.savez(Path(folder, f"{name}.npz"), *trained(*case))


def check_all(folder, scope=contextlib.nullcontext, rank=None):
    rows, callbacks = (slice(None), []) if rank is None else (slice(2 * rank, 2 * rank + 2), [Broadcast()])
    found = cases(folder)
    for name, (build, make, x) in found.items():
        weights = trained(build, lambda make=make: DistributedOptimizer(make()), x, scope, rows, callbacks)
        with np.load(Path(folder, f"{name}.npz")) as expected:
            assert_close(weights, list(expected.values()), 1e-4)

    _, _, x = found["wrapper"]
    for outer in (lambda wrapper: wrapper, DistributedOptimizer):
        weights = trained(
            dense, lambda outer=outer: outer(Wrapper(DistributedOptimizer(clipped()))), x, scope, rows, callbacks
        )
        with np.load(Path(folder, "wrapper.npz")) as expected:
            assert_close(weights, list(expected.values()), 1e-4)

    work = lambda: DistributedOptimizer(SGD(1.0)), normal(4, 300, 2), scope, rows, callbacks
    assert_close(trained(lambda: with_dropout("memory"), *work), trained(lambda: with_dropout(False), *work), 1e-4)

    check_draws(scope, eagerly=False, unseeded=rank is not None)
    check_draws(scope, eagerly=True, unseeded=rank is not None)


class Drawing(keras.Model):
    """Each step notes a number from each source of them, on each replica."""

    def __init__(self, unseeded):
        super().__init__()
        self.dropout, self.dense, self.seen = layers.Dropout(0.5), layers.Dense(1), []
        untracked = keras.random.SeedGenerator(1)
        self.sources = (lambda: keras.random.normal((), seed=untracked), lambda: tf.random.normal((), seed=1))
        self.sources += (lambda: keras.random.normal(()),) if unseeded else ()

    def call(self, x, training=None):
        return self.dense(x)

    def train_step(self, data):
        mask = self.dropout(tf.range(64.0) ** 2, training=True)
        own = tf.stack([tf.reduce_sum(mask), *(draw() for draw in self.sources)])
        [both] = replicas.total([tf.one_hot(replicas.index(), 2)[:, None] * own])
        if replicas.index() == 0 or replicas.horovod():
            tf.numpy_function(lambda rows: self.seen.append(rows.copy()), [both], [])
        return super().train_step(data)


def check_draws(scope, eagerly, unseeded):
    keras.utils.set_random_seed(0)
    with scope():
        model = Drawing(unseeded)
        model(np.ones((1, 2), "float32"))
        model.compile(DistributedOptimizer("sgd"), "mse", jit_compile=False, run_eagerly=eagerly)
    for callbacks in ([], [Broadcast()], [Broadcast()]):
        model.fit(normal(4, 2), normal(4, 1), batch_size=2, verbose=0, callbacks=callbacks)
    draws = np.reshape(model.seen, (12, -1))  # three fits of two steps on two replicas
    assert [len(set(source)) for source in draws.T] == [12] * (3 + unseeded), draws


def check_a_loop_of_ones_own():
    gathered = zoo.distribute.init().allgather_object
    keras.utils.set_random_seed(0)
    masks = gathered(layers.Dropout(0.5)(tf.ones(64), training=True).numpy().tolist())
    assert masks[0] != masks[1]
    splits = gathered(keras.random.shuffle(tf.range(64)).numpy().tolist())
    assert splits[0] == splits[1]


def check_broadcast(rank):
    """It reaches the state of an optimizer that another holds, and finds one that would drift."""
    model, inner = dense(), clipped()
    inner.build(model.trainable_weights)
    inner.momentums[0].assign(np.full((2, 2), 1.0 + rank))
    model.compile(DistributedOptimizer(Wrapper(inner)), "mse")
    zoo.distribute.broadcast(model)
    assert (inner.momentums[0].numpy() == 1).all()

    partly = Wrapper(DistributedOptimizer("sgd"))
    partly.other = SGD()
    scaled = keras.optimizers.LossScaleOptimizer(Wrapper(DistributedOptimizer("sgd")))
    for optimizer, cause in ((partly, "would drift apart"), (scaled, "outside the LossScaleOptimizer")):
        with pytest.raises(ValueError, match=cause):
            trained(dense, lambda optimizer=optimizer: optimizer, normal(4, 2), callbacks=[Broadcast()])
