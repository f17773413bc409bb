"""A model's last segments are kept when its backward pass follows directly, and replayed whenever it does not."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import zoo
from benchmarks.stock import Flat
from tests.networks import assert_close, normal

X = tf.constant(normal(4, 8))


@pytest.fixture(scope="module", params=["graph", "subclassed"])
def plain(request):
    parts = [layer for _ in range(8) for layer in (layers.Dense(64, "gelu"), layers.Dense(8, "tanh"))]
    model = keras.Sequential([keras.Input((8,)), *parts]) if request.param == "graph" else Flat(parts)
    model(X)
    return model


def alone(model, tape):
    return tf.reduce_sum(model(X, training=True))


def before_a_head(model, tape):
    return tf.reduce_sum(tf.tanh(model(X, training=True) @ tf.ones((8, 3))))


def called_twice(model, tape):
    return tf.reduce_sum(model(model(X, training=True), training=True))


def with_a_penalty(model, tape):
    with tf.GradientTape() as inner:
        inner.watch(X)
        y = model(X, training=True)
    return tf.reduce_sum(inner.gradient(y, X) ** 2)


@pytest.mark.parametrize(("loss", "replays"), [(alone, 0), (before_a_head, 1), (called_twice, 1), (with_a_penalty, 2)])
def test_how_often_the_last_layer_is_replayed(loss, replays, plain):
    def gradients(model):
        with tf.GradientTape() as tape:
            total = loss(model, tape)
        return tape.gradient(total, model.trainable_weights)

    model = zoo.checkpoint(plain)
    traced = tf.function(lambda: gradients(model)).get_concrete_function()
    assert_close(traced(), gradients(plain))
    copies = [op.name for op in traced.graph.get_operations() if op.name.startswith("replay/") and op.type == "MatMul"]
    first, last = (sum(f"/{plain.layers[at].name}" in name for name in copies) for at in (0, -2))
    assert (first > 0, last) == (True, replays)
    assert "or keep if the loss follows directly" in model.plan.rows[-1].action


def test_nothing_is_kept_beside_the_loop_over_logits():
    parts = [layers.Embedding(4000, 8), layers.Dense(64, "gelu"), layers.Dense(8), layers.Dense(4000)]
    plan = str(zoo.checkpoint(keras.Sequential([keras.Input((None,), dtype="int32"), *parts]), "memory").plan)
    assert "logits in tiles" in plan and "or keep" not in plan
