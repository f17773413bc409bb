"""TensorFlow's fused batch norm and its gradient in float64, for which it has no kernel.

As in its CPU kernel, the first two reserve spaces hand the mean and the variance to the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from zoo.backend.interface import Tensor

OPS = ("FusedBatchNormV3", "FusedBatchNormGradV3")


def function(op: str, attribute: Callable[[str], Any]) -> Any:
    """A traced function with the inputs and the results of an operation that has these attributes."""
    factor = attribute("exponential_avg_factor").f if op == OPS[0] else None
    return _traced(attribute("data_format").s.decode(), attribute("is_training").b, attribute("epsilon").f, factor)


@functools.cache
def _traced(layout: str, is_training: bool, epsilon: float, factor: float | None) -> Any:
    axes = [axis for axis, letter in enumerate(layout) if letter != "C"]

    def spread(values: Tensor) -> Tensor:
        return tf.reshape(values, [-1 if letter == "C" else 1 for letter in layout])

    def forward(x: Tensor, scale: Tensor, offset: Tensor, *given: Tensor) -> list[Tensor]:
        mean, variance = reported = given
        if is_training:
            mean, variance = tf.nn.moments(x, axes)
            count = tf.cast(tf.size(x, tf.int64) // tf.size(scale, tf.int64), tf.float64)
            reported = mean, variance * count / tf.maximum(count - 1, 1)
            if factor is not None and factor != 1:
                reported = tuple(old + factor * (new - old) for old, new in zip(given, reported, strict=True))
        y = (x - spread(mean)) * spread(scale * tf.math.rsqrt(variance + epsilon)) + spread(offset)
        return [y, *reported, mean, variance, tf.zeros((), tf.float64)]

    def backward(dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, *rest: Tensor) -> list[Tensor]:
        inverse = spread(tf.math.rsqrt(variance + epsilon))
        normal, through = (x - spread(mean)) * inverse, dy
        if is_training:
            through -= spread(tf.reduce_mean(dy, axes)) + normal * spread(tf.reduce_mean(dy * normal, axes))
        unused = tf.zeros([0], tf.float64)
        of_scale, of_offset = tf.reduce_sum(dy * normal, axes), tf.reduce_sum(dy, axes)
        return [through * spread(scale) * inverse, of_scale, of_offset, unused, unused]

    fn, count = (backward, 6) if factor is None else (forward, 5)
    with tf.init_scope():
        return tf.function(fn, autograph=False).get_concrete_function(*[tf.TensorSpec(None, tf.float64)] * count)
