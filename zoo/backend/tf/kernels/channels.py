"""Operations along the channels of (batch, height, width, channels) that keep less than Keras's own."""

import math
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from zoo.backend import slicing
from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, devices, order, windows
from zoo.backend.tf.replay.segments import saved
from zoo.backend.tf.windows import channels

_EPSILON = 2.0**-10  # cuDNN wants one, and this one sums with the variance to exactly 1
_INT32_LIMIT = 2**31
# The largest batches that PyTorch gives to cuDNN's batch norm, which refuses larger ones. XLA does not use it.
_CUDNN_TRAINING_BATCH, _CUDNN_INFERENCE_BATCH = 880_801, 65_535


def batch_norm(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise by the batch's own moments, in one kernel whose gradient needs only `x`. Returns those moments too."""
    results: list[Tensor] = []

    def forward(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        results.extend(
            tf.raw_ops.FusedBatchNormV3(x=x, scale=scale, offset=offset, mean=[], variance=[], epsilon=epsilon)
        )
        return results.pop(0)

    def backward(dy: Tensor) -> Gradients:
        late = order.barrier([x], [dy])[0]  # or XLA centres `x` in the forward pass, and keeps both
        reserves = {f"reserve_space_{number}": space for number, space in enumerate(results[2:], 1)}
        return list(
            tf.raw_ops.FusedBatchNormGradV3(y_backprop=dy, x=late, scale=scale, epsilon=epsilon, **reserves)[:3]
        )

    if order.in_xla():
        y = autodiff.with_gradient(forward, [x, scale, offset], backward)
    else:
        y = _within_batch_limit(lambda x: forward(x, scale, offset), x, _CUDNN_TRAINING_BATCH)
    if order.in_xla() and (x.shape.num_elements() or _INT32_LIMIT) >= _INT32_LIMIT:
        # XLA counts the elements for Bessel's correction in 32 bits. This is its formula, so it shares the sums.
        squares = tf.reduce_mean(tf.square(tf.cast(tf.stop_gradient(x), tf.float32)), [0, 1, 2])
        return y, results[0], tf.maximum(squares - tf.square(results[0]), 0)
    count = _positions(x, tf.float32)
    # The kernel reports the variance with Bessel's correction, and Keras stores it without.
    return y, results[0], results[1] * (windows.most(count - 1, 1) / windows.most(count, 1))


def moments(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance. Unlike Keras's, which stop a gradient, they are right at second order too."""

    def forward(x: Tensor) -> Tensor:
        x = tf.cast(x, dtype)
        mean = tf.reduce_mean(x, [0, 1, 2])
        return tf.stack([mean, tf.reduce_mean(tf.math.squared_difference(x, mean), [0, 1, 2])])

    def backward(upstream: Tensor) -> Gradients:
        x, mean = kept()
        of_mean, of_variance = tf.unstack(upstream / _positions(x, dtype), 2)
        slope = 2 * of_variance
        late = x if x.dtype == dtype else order.barrier([x], [upstream])[0]  # or the wide copy is made early, and kept
        return [tf.cast(tf.cast(late, dtype) * slope + (of_mean - mean * slope), x.dtype)]

    mean, variance = tf.unstack(autodiff.with_gradient(forward, [x], backward))
    kept = saved(x, mean)
    return mean, variance


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * scale + shift`, worked out in the precision of `scale` without a copy of `x` in it."""
    if not _can_fuse(scale):
        return tf.cast(tf.cast(x, scale.dtype) * scale + shift, x.dtype)
    mean, variance = _neutral_moments(scale)
    options = {"mean": mean, "variance": variance, "epsilon": _EPSILON, "is_training": False}
    return _within_batch_limit(
        lambda x: tf.raw_ops.FusedBatchNormV3(x=x, scale=scale, offset=shift, **options)[0], x, _CUDNN_INFERENCE_BATCH
    )


def rectify(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return tf.nn.relu(scale_and_shift(x, scale, shift))


def rectify_part(x: Tensor, scale: Tensor, shift: Tensor, whole: Callable[[], Tensor]) -> Tensor:
    """`rectify` that does not keep `x`, because by the backward pass it is the first channels of `whole()`."""
    if not _can_fuse(scale):
        return rectify(x, scale, shift)

    def backward(dy: Tensor) -> Gradients:
        part = channels(order.barrier([whole()], [dy])[0], 0, scale.shape[0])
        [active] = kept()
        if order.in_xla():
            # On a CPU, XLA drops the barrier and takes every layer's slice at once, so we make it depend on `dy`.
            # We also compute `y` again from it. Otherwise XLA fuses the code that made `y` into this, and keeps `x`.
            part = tf.where(tf.math.is_nan(dy), dy, part)
            active = scale_and_shift(part, scale, shift)
        dy = tf.raw_ops.ReluGrad(gradients=dy, features=active)
        # The kernel that `scale_and_shift` has for its gradient, so that the two agree to the last bit.
        reserves = {f"reserve_space_{number}": space for number, space in enumerate((*_neutral_moments(scale), 0.0), 1)}
        options = {"epsilon": _EPSILON, "is_training": False, **reserves}
        return list(tf.raw_ops.FusedBatchNormGradV3(y_backprop=dy, x=part, scale=scale, **options)[:3])

    y = autodiff.with_gradient(rectify, [x, scale, shift], backward)
    kept = saved(y)
    return y


def append(features: Tensor, new: Tensor) -> Tensor:
    """Concatenate channels.

    With an unknown batch size, the stock gradient asks `new` for its shape, and so has a replay compute it.
    """
    old = features.shape[-1]
    return autodiff.with_gradient(
        lambda *both: tf.concat(both, axis=-1),
        [features, new],
        lambda upstream: [channels(upstream, 0, old), channels(upstream, old, -1)],
    )


def _within_batch_limit(kernel: Callable[[Tensor], Tensor], x: Tensor, limit: int) -> Tensor:
    """`kernel(x)`. On a GPU, a batch above `limit` is given to it as one tall image, which is the same to a norm."""
    example = x.shape[1:]
    if order.in_xla() or not devices.targets_gpu() or not example.is_fully_defined():
        return kernel(x)
    # A reshape hinders the choice of layouts, so we leave it out where cuDNN could not index such a batch anyway.
    largest = _INT32_LIMIT // example.num_elements() if x.shape[0] is None else x.shape[0]
    if largest <= limit:
        return kernel(x)

    def stacked(x: Tensor) -> Tensor:
        batch, height, *rest = windows.sizes(x)
        return tf.reshape(x, [*tf.unstack(tf.where(batch > limit, [1, batch * height], [batch, height]), 2), *rest])

    def unstacked(x: Tensor) -> Tensor:
        return tf.ensure_shape(tf.reshape(x, [-1, *example]), shape)

    # The stock gradient of a reshape asks its input for its shape, and so has a replay compute it.
    shape, tall = x.shape, autodiff.with_gradient(stacked, [x], lambda dy: [unstacked(dy)])
    return autodiff.with_gradient(unstacked, [kernel(tall)], lambda dy: [stacked(dy)])


def _positions(x: Tensor, dtype: tf.DType) -> Tensor:
    """How many values each channel has."""
    count = math.prod(windows.sizes(x)[:-1])
    return count if isinstance(count, int) else tf.cast(count, dtype)


def _can_fuse(scale: Tensor) -> bool:
    """On a GPU, the fused gradient for fixed moments refuses to run when operations must be deterministic."""
    return scale.dtype == tf.float32 and not is_op_determinism_enabled() and not slicing.is_expected()


def _neutral_moments(scale: Tensor) -> tuple[Tensor, Tensor]:
    return tf.zeros(scale.shape), tf.fill(scale.shape, 1 - _EPSILON)
