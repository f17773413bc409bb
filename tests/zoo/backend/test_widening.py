"""A traced function in float64, against the same code written for float64."""

import numpy as np
import pytest
import tensorflow as tf

from tests.networks import assert_close, normal
from zoo.backend import programs, widening


def widened(fn, *inputs, xla=False):
    inputs = [tf.convert_to_tensor(x) for x in inputs]
    with widening.Widened(programs.trace(fn, inputs, xla)) as wide:
        return wide(*inputs), wide.narrow_ops


def with_gradients(fn):
    def both(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = fn(*inputs)
            loss = tf.reduce_sum(tf.sin(results[0]))
        return results, tape.gradient(loss, inputs)

    return both


@pytest.mark.parametrize("xla", [False, True])
def test_loops_and_branches_with_their_gradients(xla):
    @with_gradients
    def compute(x):
        y = tf.scan(lambda total, row: tf.tanh(total + row), x)
        return [tf.cond(y[0, 0] > 0, lambda: y * y, lambda: tf.exp(y))]

    x = normal(5, 3).astype("float16")
    found, narrow = widened(compute, x, xla=xla)
    assert_close(found, compute(tf.cast(x, tf.float64)), 1e-13)
    assert not narrow


@pytest.mark.parametrize("is_training", [False, True])
def test_the_fused_batch_norm(is_training):
    @with_gradients
    def compute(x, scale, offset):
        options = {"is_training": is_training, "exponential_avg_factor": 0.25}
        return tf.compat.v1.nn.fused_batch_norm(x, scale, offset, [1.0, -2.0], [0.5, 3.0], **options)

    inputs = [tf.constant(x) for x in (normal(2, 3, 3, 2), normal(2, seed=1), normal(2, seed=2))]
    found, narrow = widened(compute, *inputs)
    for own, stock in zip(*map(tf.nest.flatten, (found, compute(*inputs))), strict=True):
        assert_close(own, stock)
    assert not narrow


def test_random_draws_are_the_same():
    def compute(x):
        return tf.nn.experimental.stateless_dropout(x, 0.5, [1, 2])

    x = tf.ones(100, tf.float16)
    np.testing.assert_array_equal(widened(compute, x)[0], compute(x))


def test_an_operation_without_a_float64_kernel_runs_in_float32_and_is_named():
    x = normal(1, 4, 4, 4, 1)
    found, narrow = widened(lambda x: tf.nn.max_pool3d(x, 2, 2, "VALID"), x)
    np.testing.assert_array_equal(found, tf.nn.max_pool3d(x, 2, 2, "VALID"))
    assert (found.dtype, narrow) == (tf.float64, {"MaxPool3D"})
