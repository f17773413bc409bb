"""Our convolution and batch norm against Keras's."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from tests.networks import activation_peak, assert_close, normal, outputs_and_gradients, precision
from zoo.backend import allocator
from zoo.blocks import BatchNorm, Conv
from zoo.blocks.layers import MaxPooling2D


def copies(ours, theirs, shape):
    for layer in (ours, theirs):
        layer.build(shape)
    values = [abs(normal(*weight.shape, seed=seed)) + 0.1 for seed, weight in enumerate(theirs.weights)]
    for layer in (ours, theirs):
        layer.set_weights(values)
    return ours, theirs


@pytest.mark.parametrize("filters", [2, 6])
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (4, 1), (7, 2), ((1, 3), 1)])
def test_convolution(size, stride, padding, filters):
    x = normal(2, 11, 14, 4)
    ours, theirs = copies(*(kind(filters, size, stride, padding) for kind in (Conv, layers.Conv2D)), x.shape)
    expected = outputs_and_gradients(theirs, x, "eager")
    assert_close(outputs_and_gradients(ours, x, "eager"), expected)

    @tf.function(input_signature=[tf.TensorSpec((None, None, None, 4))], autograph=False)  # unknown sizes go by strips
    def traced(x):
        return outputs_and_gradients(ours, x, "eager")

    assert_close(traced(x), expected)


@pytest.mark.skipif(allocator.uses_onednn(), reason="its stock kernel unfolds nothing")
def test_a_large_image_is_never_unfolded_whole():
    def peak(kind):
        return activation_peak(keras.Sequential([keras.Input((250, 256, 16)), kind(16, 7, padding="same")]), 1)

    assert peak(Conv) < 0.5 * peak(layers.Conv2D)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("mixed_float16", 3e-3), ("mixed_bfloat16", 2e-2)])
@pytest.mark.parametrize(("training", "mode"), [(True, "graph"), (True, "xla"), (False, "graph")])
def test_batch_norm(training, mode, dtype, tolerance):
    x = normal(2, 3, 2, 4) + 1  # so few values that Bessel's correction would show
    with precision(dtype):
        ours, theirs = copies(BatchNorm(momentum=0.5), layers.BatchNormalization(momentum=0.5), x.shape)
    assert_close(*(outputs_and_gradients(layer, x, mode, training) for layer in (ours, theirs)), tolerance)
    assert_close(ours.get_weights(), theirs.get_weights(), tolerance)


def test_second_order_against_finite_differences():
    model = keras.Sequential([keras.Input((5, 5, 2)), Conv(3, 3), BatchNorm(), layers.Activation("tanh"), Conv(1, 1)])
    x, kernel = tf.constant(normal(3, 5, 5, 2)), model.weights[0]

    def penalty():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True) ** 2
        return tf.reduce_sum(tape.gradient(y, x) ** 2)

    with tf.GradientTape() as tape:
        value = penalty()
    gradient = tape.gradient(value, kernel)
    step = 2e-3 * gradient / tf.norm(gradient)
    kernel.assign_add(step)
    above = penalty()
    kernel.assign_sub(2 * step)
    assert float(above - penalty()) / 4e-3 == pytest.approx(float(tf.norm(gradient)), rel=0.01)


@pytest.mark.parametrize("side", [7, 10])
def test_max_pooling_under_xla_gives_ties_to_the_same_place(side):
    x = normal(2, side, 9, 3).round()
    ours, stock = (cls(3, 2) for cls in (MaxPooling2D, keras.layers.MaxPooling2D))
    assert_close(outputs_and_gradients(ours, x, "xla"), outputs_and_gradients(stock, x))
