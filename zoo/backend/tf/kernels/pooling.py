"""Max pooling with a lean gradient under XLA.

XLA's own scatters into a table of zeros of the input's size, on a CPU with four more tables of indices, and may build
them long before they are needed. That is a third of ResNet-50's peak on a CPU, and a seventh of DenseNet's on a GPU.
"""

import itertools

import tensorflow as tf

from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, order


def pools_by_itself() -> bool:
    return order.in_xla()


def max_pool(x: Tensor, size: int, stride: int) -> Tensor:
    """Without padding. Of equal values the first gets the gradient, as in the stock operation."""

    def forward(x: Tensor) -> Tensor:
        return tf.nn.max_pool2d(x, size, stride, "VALID")

    def backward(dy: Tensor) -> Gradients:
        # Pooled again, since `x` may come from a replay that rounds otherwise than the forward pass did.
        y, shape, free, parts = forward(x), tf.shape(x), tf.constant(True), []
        extent = (tf.shape(y) - 1) * [1, stride, stride, 1] + 1
        for down, across in itertools.product(range(size), repeat=2):
            begin = tf.constant([0, down, across, 0])
            places = {"begin": begin, "end": begin + extent, "strides": [1, stride, stride, 1]}
            wins = free & (tf.raw_ops.StridedSlice(input=x, **places) == y)
            free &= ~wins
            parts.append(tf.raw_ops.StridedSliceGrad(shape=shape, dy=dy * tf.cast(wins, dy.dtype), **places))
        return [tf.ensure_shape(tf.add_n(parts), x.shape)]

    return autodiff.with_gradient(forward, [x], backward)
