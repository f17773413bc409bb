"""The functions that the zoo's layers are written with. XLA fuses them, so they need no gradients of their own."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from keras import ops

from zoo.backend.interface import Size, Tensor
from zoo.backend.jax import fused


def conv2d(x: Tensor, kernel: Tensor, stride: int, padding: str) -> Tensor:
    return ops.conv(x, kernel, stride, padding, "channels_last")


def upsample(x: Tensor, kernel: Tensor) -> Tensor:
    """The transpose of a 3×3 convolution with stride 2 and a pixel of padding. The kernel is (3, 3, out, in)."""
    return lax.conv_transpose(x, kernel, (2, 2), [(1, 2), (1, 2)], transpose_kernel=True)


def pools_by_itself() -> bool:
    return False


def batch_norm(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = moments(x, "float32")
    y = (x.astype("float32") - mean) * (scale * lax.rsqrt(variance + epsilon)) + offset
    return y.astype(x.dtype), mean, variance


def moments(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    wide = x.astype(dtype)
    mean = jnp.mean(wide, (0, 1, 2))
    return mean, jnp.mean(jnp.square(wide - mean), (0, 1, 2))


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x.astype(scale.dtype) * scale + shift).astype(x.dtype)


def rectify(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return ops.relu(scale_and_shift(x, scale, shift))


def rectify_part(x: Tensor, scale: Tensor, shift: Tensor, whole: Callable[[], Tensor]) -> Tensor:
    return rectify(x, scale, shift)


def append(features: Tensor, new: Tensor) -> Tensor:
    return jnp.concatenate([features, new], -1)


def normalise(x: Tensor, axes: Sequence[int], epsilon: float, affine: Sequence[Tensor] = ()) -> Tensor:
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    centred = wide - jnp.mean(wide, axes, keepdims=True)
    y = centred * lax.rsqrt(jnp.mean(jnp.square(centred), axes, keepdims=True) + epsilon)
    return (y * affine[0] + affine[1] if affine else y).astype(x.dtype)


def dropout_mask(seed: Tensor, number: Size, shape: Sequence[Size], rate: float) -> Tensor:
    return jax.random.bernoulli(jax.random.fold_in(seed, number), 1 - rate, shape)


def dropout_mask_in_blocks(seed: Tensor, count: Size, shape: Sequence[Size], rate: float) -> Tensor:
    blocks = jax.vmap(lambda number: dropout_mask(seed, number, shape, rate), out_axes=2)(jnp.arange(count))
    return blocks.reshape(shape[0], shape[1], count * shape[2], shape[3])


def gelu(x: Tensor) -> Tensor:
    return ops.gelu(x, approximate=False)


def require_at_most(size: Size, limit: int, message: str) -> Size:
    if size > limit:
        raise ValueError(f"{message} The input has {size}.")
    return size


def rows_of(mask: Tensor, rows: Tensor) -> Tensor:
    return jnp.take(mask, rows, axis=2, mode="clip")


def products(queries: Tensor, keys: Tensor) -> Tensor:
    return jnp.einsum("...qd,...kd->...qk", queries, keys)


def fused_attention(queries: Tensor, keys: Tensor) -> Callable[..., Tensor] | None:
    """A function of the queries, keys and values by head, `allowed` and `causal`, if the device has a kernel for it."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, causal: bool) -> Tensor:
        bias = None
        if allowed is not None:  # a row with nothing allowed gets no bias, under which its gradient would be lost
            bias = jnp.where(allowed | ~allowed.any(-1, keepdims=True), 0, -3e4).astype(queries.dtype)
            bias = jnp.broadcast_to(bias, (len(queries), 1, queries.shape[2], keys.shape[2]))
        queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
        return fused.attend(queries, keys, values, bias, queries.shape[-1] ** -0.5, causal).swapaxes(1, 2)

    return attend if fused.is_available(queries) and keys.shape[2] % 2 == 0 else None


def dropped_product(weights: Tensor, dropout_mask: Tensor, values: Tensor) -> Tensor:
    return jnp.where(dropout_mask, weights, 0) @ values
