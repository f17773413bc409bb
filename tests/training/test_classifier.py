"""The step against the same arithmetic in NumPy, on a model of one matrix."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from training import runtime
from training.recipes import classifier

X = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
Y = np.arange(8, dtype=np.int32) % 3


def linear(dtype="float32"):
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer=keras.initializers.HeNormal(0), dtype=dtype)
    return keras.Sequential([keras.Input((5,)), dense, keras.layers.Activation("linear", dtype="float32")])


def loss_and_gradient(kernel):
    probabilities = np.exp(X @ kernel) / np.exp(X @ kernel).sum(axis=1, keepdims=True)
    return -np.log(probabilities[range(8), Y]).mean(), X.T @ (probabilities - np.eye(3)[Y]) / 8


@pytest.mark.parametrize(
    ("precision", "dtype", "xla", "tolerance"),
    [
        ("float32", "float32", False, 1e-5),
        ("float32", "float32", True, 1e-5),
        ("float16", "mixed_float16", False, 2e-3),
    ],
)
def test_nesterov_with_coupled_decay_that_the_loss_leaves_out(precision, dtype, xla, tolerance):
    model = linear(dtype)
    optimizer = runtime.with_loss_scaling(keras.optimizers.SGD(momentum=0.9, nesterov=True), precision)
    step = classifier.training_step(model, tf.identity, optimizer, weight_decay=0.3, xla=xla)
    kernel, velocity = model.get_weights()[0], 0
    for _ in range(3):
        loss, gradient = loss_and_gradient(kernel)
        gradient += 0.3 * kernel
        velocity = 0.9 * velocity + gradient
        kernel = kernel - 0.2 * (gradient + 0.9 * velocity)
        assert step(X, Y, 0.2)["loss"] == pytest.approx(loss, abs=tolerance)
    np.testing.assert_allclose(model.get_weights()[0], kernel, atol=tolerance)


def test_an_overflow_skips_the_step_and_reports_a_finite_loss():
    model = linear("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**30)
    before = model.get_weights()
    metrics = classifier.training_step(model, tf.identity, optimizer, weight_decay=0.3, xla=False)(X, Y, 0.2)
    assert metrics["loss"] == pytest.approx(loss_and_gradient(before[0])[0], abs=2e-3)
    assert optimizer.dynamic_scale.numpy() == 2.0**29
    np.testing.assert_equal(model.get_weights(), before)


def test_evaluation_counts_each_example_once():
    model = linear()
    kernel = model.get_weights()[0]
    metrics = classifier.evaluation(model, tf.identity, xla=False)([(X[:7], Y[:7]), (X[7:], Y[7:])])
    expected = {"test_loss": loss_and_gradient(kernel)[0], "test_accuracy": np.mean((X @ kernel).argmax(axis=1) == Y)}
    assert metrics == pytest.approx(expected, rel=1e-5)
