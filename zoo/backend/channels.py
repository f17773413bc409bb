"""Operations along the channels of (batch, height, width, channels) that keep less than Keras's own."""

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from zoo.backend import autodiff
from zoo.backend.autodiff import Tensor


def batch_norm(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise by the batch's own moments, in one kernel whose gradient needs only `x`. Returns those moments too."""
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=[], variance=[], epsilon=epsilon, is_training=True
    )
    # The kernel reports the variance with Bessel's correction, and Keras stores it without.
    if x.shape.is_fully_defined():
        count = x.shape.num_elements() // x.shape[-1]
        return y, mean, variance * (max(count - 1, 1) / max(count, 1))
    count = tf.cast(tf.size(x, tf.int64) // x.shape[-1], tf.float32)
    return y, mean, variance * (tf.maximum(count - 1, 1) / count)


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * scale + shift`, worked out in the precision of `scale` without a copy of `x` in it."""
    # On a GPU, the fused gradient refuses to run when operations must be deterministic.
    if scale.dtype != tf.float32 or is_op_determinism_enabled():
        return tf.cast(tf.cast(x, scale.dtype) * scale + shift, x.dtype)
    epsilon = 2.0**-10  # cuDNN wants one, and this one sums with the variance to exactly 1
    mean, variance = tf.zeros(scale.shape), tf.fill(scale.shape, 1 - epsilon)
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=shift, mean=mean, variance=variance, epsilon=epsilon, is_training=False
    )[0]


def append(features: Tensor, new: Tensor) -> Tensor:
    """Concatenate channels.

    With an unknown batch size, the stock gradient asks `new` for its shape, and so has a replay compute it.
    """
    old = features.shape[-1]
    return autodiff.with_gradient(
        lambda *both: tf.concat(both, axis=-1),
        [features, new],
        lambda upstream, *_: [channels(upstream, 0, old), channels(upstream, old, -1)],
    )


def channels(x: Tensor, start: int, count: int) -> Tensor:
    """A slice of the last axis; a count of -1 takes the rest. On a CPU this is faster than `x[..., start:stop]`."""
    before = len(x.shape) - 1
    return tf.slice(x, [0] * before + [start], [-1] * before + [count])
