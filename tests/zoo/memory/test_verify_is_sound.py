"""What passes `verify` is right: planted faults fail, also where rounding moves the results further than they do."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from tests.backends import tf
from tests.networks import MODES, normal, precision
from zoo.backend import keras_private
from zoo.engine import replay

ERRORS = {"float32": 0.01, "mixed_float16": 0.05, "mixed_bfloat16": 0.05}


def plant(monkeypatch, model, error):
    """Make one kernel's gradient too large, unless recomputation is off. Returns that kernel's name."""
    with_kernel = [each for each in keras_private.sublayers(model) if isinstance(each, layers.Conv2D | layers.Dense)]
    layer = with_kernel[len(with_kernel) // 2]
    name, read = layer.kernel.path, type(layer).kernel.fget

    def kernel(self):
        if self is not layer or not replay.is_enabled():
            return read(self)
        value = keras.ops.convert_to_tensor(read(self))
        return value + error * (value - keras.ops.stop_gradient(value))

    monkeypatch.setattr(type(layer), "kernel", property(kernel))
    return name


class Faulty(keras.Layer):
    """`fault(x)` in the model's pass, and `plain(x)` in the plain one."""

    def __init__(self, fault, plain=lambda x: x):
        super().__init__()
        self.fault, self.plain = fault, plain

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.fault(x) if replay.is_enabled() else self.plain(x)


def around(middle):
    """The bias before the norm has a gradient that is only rounding."""
    first = [layers.Dense(12), layers.BatchNormalization(), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((8,)), *first, middle, layers.Dense(4)])


def other_tanh(x):
    return ops.sinh(x) / ops.cosh(x)


def resnet(is_full):
    if is_full:
        return zoo.resnet50(input_shape=(64, 64, 3), checkpoint=True), normal(4, 64, 64, 3)
    x = images = keras.Input((8, 8, 16))
    for index in range(2):
        x = zoo.blocks.bottleneck(x, 4, f"block{index}")
    return zoo.checkpoint(keras.Model(images, x), "speed"), normal(2, 8, 8, 16)


def unet_in_tiles(is_full):
    if is_full:
        return zoo.stream(zoo.unet(filters=8, depth=2), 64), normal(1, 192, 192, 3)
    return zoo.stream(zoo.unet(filters=2, depth=1), 16, "down1_1_relu"), normal(1, 40, 40, 3)


def transformer(is_full):
    size = {"depth": 4, "width": 128, "heads": 4} if is_full else {"depth": 1, "width": 8, "heads": 2}
    ids = np.random.default_rng(0).integers(20, size=(2, 200 if is_full else 70), dtype="int32")
    model = zoo.bert(**size, vocabulary_size=20, max_length=200, checkpoint="memory")
    return model, {"token_ids": ids, "segment_ids": ids % 2, "padding_mask": np.ones_like(ids)}


@pytest.mark.parametrize(
    ("build", "is_full", "policy"),
    [
        (resnet, False, "float32"),
        (unet_in_tiles, False, "mixed_bfloat16"),
        (transformer, False, "mixed_float16"),
        # In float32, only the ResNet is deep enough for rounding to rival the error.
        *(
            pytest.param(build, is_full, policy, marks=pytest.mark.slow)
            for build in (resnet, unet_in_tiles, transformer)
            for is_full, policy in ((build is resnet, "float32"), (True, "mixed_float16"))
        ),
    ],
)
def test_an_error_in_one_kernels_gradient_fails_and_the_model_without_it_passes(build, is_full, policy, monkeypatch):
    with precision(policy):
        model, x = build(is_full)
    right = zoo.verify(model, x)
    assert right.ok and right.replayed_segments, right
    name = plant(monkeypatch, model, ERRORS[policy])
    wrong = zoo.verify(model, x)
    assert not wrong.ok and wrong.weight_gradients.is_judged, wrong
    assert wrong.weight_gradients.worst == name
    assert wrong.weight_gradients.worst_error == pytest.approx(ERRORS[policy], rel=0.02)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_other_rounding_passes_with_the_same_dropout_masks(policy, mode):
    with precision(policy):
        model = around(Faulty(other_tanh, ops.tanh))
    report = zoo.verify(model, normal(64, 8), mode=mode)
    assert report.ok, report
    assert report.weight_gradients.float64_error < 1e-12 < report.weight_gradients.error


@pytest.mark.tensorflow
def test_a_fault_in_code_that_runs_only_in_half_precision_fails():
    def fault(x):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: 1.05 * g))(x) if x.dtype == tf.float16 else x

    with precision("mixed_float16"):
        found = zoo.verify(around(Faulty(fault)), normal(16, 8)).input_gradients
    assert "not rounding" in found.problem


@pytest.mark.tensorflow
def test_a_fault_that_float64_hides_fails():
    report = zoo.verify(around(Faulty(lambda x: tf.cast(tf.cast(x, tf.bfloat16), x.dtype))), normal(16, 8))
    assert report.outputs.float64_error == 0
    assert "loses more to rounding" in report.outputs.problem


@pytest.mark.tensorflow
def test_a_fault_of_eager_mode_alone_does_not_pass():
    model = around(Faulty(lambda x: 1.01 * x if tf.executing_eagerly() else x))
    report = zoo.verify(model, normal(16, 8), mode="eager")
    assert not report.ok and 'mode="graph"' in report.outputs.problem


@pytest.mark.tensorflow
def test_what_cannot_run_in_float64_cannot_be_judged():
    model = around(Faulty(lambda x: x + 1e-2 * x.numpy().std()))
    report = zoo.verify(model, normal(16, 8), mode="eager")
    assert not report.ok and not report.outputs.is_judged
    assert "CANNOT BE JUDGED" in str(report) and "cannot be traced" in str(report)


def test_results_that_are_mostly_rounding_cannot_be_judged():
    with precision("mixed_bfloat16"):
        model = around(Faulty(lambda x: ops.sin(999 * other_tanh(x)), lambda x: ops.sin(999 * ops.tanh(x))))
    found = zoo.verify(model, normal(16, 8)).outputs
    assert not found.ok and "mostly rounding" in found.problem


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("activation", "loss"), [(ops.sigmoid, "binary_crossentropy"), (ops.softmax, "sparse_categorical_crossentropy")]
)
def test_lost_logits_show_in_the_compiled_loss(activation, loss):
    """Without `_keras_logits` the loss clips confident predictions. The outputs and their gradients are the same."""
    head = Faulty(lambda x: tf.identity(activation(x)), activation)
    model, x = keras.Sequential([keras.Input((8,)), layers.Dense(4), head]), 30 * normal(16, 8)
    assert zoo.verify(model, x).ok
    model.compile("sgd", loss)
    report = zoo.verify(model, x)
    assert report.outputs.ok and not report.weight_gradients.ok
    assert "own loss" in report.losses.problem
    head.fault = activation
    assert zoo.verify(model, x).ok
