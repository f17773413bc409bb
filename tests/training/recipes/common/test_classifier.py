"""The step against the same arithmetic in NumPy, on a model of one matrix."""

import keras
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from training.recipes.common import classifier, runtime, scores
from training.recipes.common.trainer import Update

X = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
Y = np.arange(8, dtype=np.int32) % 3


def linear(dtype="float32"):
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer=keras.initializers.HeNormal(0), dtype=dtype)
    return keras.Sequential([keras.Input((5,)), dense, keras.layers.Activation("linear", dtype="float32")])


def update(model, optimizer, **fields):
    return Update(model, classifier.step_spec(optimizer=optimizer, **fields))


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
    step = update(model, optimizer, coupled_decay=0.3, xla=xla)
    kernel, velocity = model.get_weights()[0], 0
    for _ in range(3):
        loss, gradient = loss_and_gradient(kernel)
        gradient += 0.3 * kernel
        velocity = 0.9 * velocity + gradient
        kernel = kernel - 0.2 * (gradient + 0.9 * velocity)
        assert step([(X, Y)], 0.2)["loss"] == pytest.approx(loss, abs=tolerance)
    np.testing.assert_allclose(model.get_weights()[0], kernel, atol=tolerance)


def test_an_overflow_skips_the_step_and_reports_a_finite_loss():
    model = linear("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**30)
    before = model.get_weights()
    metrics = update(model, optimizer, coupled_decay=0.3, xla=False)([(X, Y)], 0.2)
    assert metrics["loss"] == pytest.approx(loss_and_gradient(before[0])[0], abs=2e-3)
    assert optimizer.dynamic_scale.numpy() == 2.0**29
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize(("precision", "dtype"), [("float32", "float32"), ("float16", "mixed_float16")])
def test_two_accumulated_halves_equal_the_whole_batch(precision, dtype):
    model = linear(dtype)
    optimizer = runtime.with_loss_scaling(keras.optimizers.SGD(), precision)
    step = update(model, optimizer, xla=False, accumulate=2)
    kernel = model.get_weights()[0]
    for _ in range(2):
        loss, gradient = loss_and_gradient(kernel)
        kernel = kernel - 0.5 * gradient
        assert step([(X[:4], Y[:4]), (X[4:], Y[4:])], 0.5)["loss"] == pytest.approx(loss, abs=2e-3)
    np.testing.assert_allclose(model.get_weights()[0], kernel, atol=2e-3)


def test_class_weights_and_the_models_own_penalties():
    model, weights = linear(), np.array([3.0, 1.0, 0.5])
    model.layers[0].kernel.regularizer = keras.regularizers.L2(0.1)
    kernel = model.get_weights()[0]
    step = update(model, keras.optimizers.SGD(), xla=False, class_weights=[3.0, 1.0, 0.5])
    step([(X, Y)], 1.0)
    errors = np.exp(X @ kernel) / np.exp(X @ kernel).sum(axis=1, keepdims=True) - np.eye(3)[Y]
    gradient = X.T @ (errors * weights[Y, None]) / 8 + 0.2 * kernel
    np.testing.assert_allclose(model.get_weights()[0], kernel - gradient, atol=1e-5)


def test_figures_by_class():
    logits, labels = np.eye(3, dtype=np.float32)[[0, 0, 0, 1, 0, 0]], np.array([0, 0, 0, 0, 1, 1])
    report = scores.report(logits, labels, ["a", "b", "absent"], "images", "test")
    assert (report["test_accuracy"], report["balanced_accuracy"], report["images"]) == (0.5, 0.375, 6)
    assert [list(row.values()) for row in report["classes"]] == [
        ["a", 4, 0.6, 0.75, 2 / 3, 0.375],
        ["b", 2, 0, 0, 0, 0.375],
        ["absent", 0, None, None, None, None],
    ]


def test_evaluation_counts_each_example_once():
    model = linear()
    kernel, batches = model.get_weights()[0], [(X[:7], Y[:7]), (X[[7, 0, 1]], Y[7:])]
    metrics = scores.metrics(*classifier.results(model, batches), "validation")
    expected = {"val_loss": loss_and_gradient(kernel)[0], "val_accuracy": np.mean((X @ kernel).argmax(axis=1) == Y)}
    assert metrics == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("classes", [2, 5])
def test_areas_equal_scikit_learns_with_ties(classes):
    random = np.random.default_rng(classes)
    labels, values = random.integers(classes, size=200), random.random((200, classes + 1)).round(1)
    expected = [roc_auc_score(labels == at, values[:, at]) for at in range(classes)]
    *areas, absent = (scores.area_under_curve(labels == at, own) for at, own in enumerate(values.T))
    assert (areas, absent) == (pytest.approx(expected, abs=1e-12), None)
