import numpy as np
import pytest
import tensorflow as tf

from zoo.backend.tf.slices import convolutions


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [2, 0], [1, 3], [0, 0]]])
@pytest.mark.parametrize(("strides", "size"), [((1, 1), (3, 2)), ((2, 3), (3, 4)), ((3, 3), (1, 1))])
def test_both_gradients_equal_the_stock_kernels(padding, strides, size):
    random = np.random.default_rng(0)
    x, kernel = (tf.constant(random.normal(size=shape)) for shape in ((3, 9, 11, 2), (*size, 2, 5)))

    @tf.function(autograph=False)
    def both():
        stock = tf.gradients(tf.sin(tf.nn.conv2d(x, kernel, strides, padding)), [x, kernel])
        return stock, [convolutions.gradient(each.op, each.op.inputs) for each in stock]

    for expected, actual in zip(*both(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
