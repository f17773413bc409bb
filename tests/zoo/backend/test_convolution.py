import pytest
import tensorflow as tf

from tests.networks import assert_close, normal
from zoo.backend.tf.kernels import convolution


@pytest.mark.parametrize("sides", [(9, 10), (12, 7)])
def test_a_strided_gradient_that_unfolds_nothing_is_the_stock_one(sides, monkeypatch):
    monkeypatch.setattr(convolution, "_MOST_BYTES", 0)
    given = [tf.constant(normal(2, *sides, 3)), tf.constant(normal(3, 3, 3, 4))]

    def gradients(convolve, padding):
        with tf.GradientTape() as tape:
            tape.watch(given)
            y = tf.sin(convolve(*given, 2, padding))
        return tape.gradient(y, given)

    traced = tf.function(lambda: gradients(convolution.conv2d, "valid")).get_concrete_function()
    assert "Conv2DBackpropInput" not in {op.type for op in traced.graph.get_operations()}
    assert_close(traced(), gradients(tf.nn.conv2d, "VALID"))
