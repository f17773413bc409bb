import pytest
import tensorflow as tf

from tests.networks import assert_close, normal
from zoo.backend.tf.kernels import convolution


@pytest.mark.parametrize(
    ("sides", "size", "stride", "mode"),
    [((9, 10), 3, 2, "graph"), ((12, 7), 4, 2, "open"), ((13, 11), 2, 3, "eager"), ((10, 9), 3, 2, "xla")],
)
def test_the_gradients_of_a_wide_strided_convolution_unfold_nothing_and_are_the_stock_ones(sides, size, stride, mode):
    given = [tf.constant(normal(2, *sides, 32)), tf.constant(normal(size, size, 32, 4) / 8)]

    def gradients(x, convolve=convolution.conv2d, padding="valid"):
        with tf.GradientTape() as tape:
            tape.watch([x, given[1]])
            y = tf.sin(convolve(x, given[1], stride, padding))
        return tape.gradient(y, [x, given[1]])

    spec = tf.TensorSpec((None, None, None, 32) if mode == "open" else given[0].shape)
    traced = tf.function(gradients, jit_compile=mode == "xla", autograph=False).get_concrete_function(spec)
    assert not any("Backprop" in op.type for op in traced.graph.get_operations())
    assert_close((gradients if mode == "eager" else traced)(given[0]), gradients(given[0], tf.nn.conv2d, "VALID"))
