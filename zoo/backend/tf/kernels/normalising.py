"""Instance norm and layer norm, whose gradients keep only the input, in its own type."""

from collections.abc import Sequence

import tensorflow as tf

from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, order
from zoo.backend.tf.replay.segments import saved


def normalise(x: Tensor, axes: Sequence[int], epsilon: float, affine: Sequence[Tensor] = ()) -> Tensor:
    """To mean 0 and variance 1 over `axes`, in at least float32. `affine` is a scale and a shift for the last axis."""
    dtype = tf.float32 if x.dtype.size < 4 else x.dtype

    def mean(values: Tensor) -> Tensor:
        return tf.reduce_mean(values, axes, keepdims=True)

    def normalised(x: Tensor) -> tuple[Tensor, Tensor]:
        wide = tf.cast(x, dtype)
        centred = wide - mean(wide)
        factor = tf.math.rsqrt(mean(tf.square(centred)) + epsilon)
        return centred * factor, factor

    def forward(x: Tensor, *affine: Tensor) -> Tensor:
        y, _ = normalised(x)
        return tf.cast(y * affine[0] + affine[1] if affine else y, x.dtype)

    def backward(dy: Tensor) -> Gradients:
        # Without the barrier, this is merged with the forward pass and kept, and `dy` is centred long before a replay.
        x, dy = order.barrier([*kept(), dy])
        y, factor = normalised(x)
        dy, outer = tf.cast(dy, dtype), list(range(len(x.shape) - 1))
        of_affine = [tf.reduce_sum(dy * y, outer), tf.reduce_sum(dy, outer)] if affine else []
        dy = dy * affine[0] if affine else dy
        return [tf.cast((dy - mean(dy) - y * mean(dy * y)) * factor, x.dtype), *of_affine]

    kept = saved(x)
    return autodiff.with_gradient(forward, [x, *affine], backward)
