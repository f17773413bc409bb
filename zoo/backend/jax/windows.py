"""Loops over windows of a tensor, with one trace for all of them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from zoo.backend.interface import Size, Tensor

least, most = min, max


def sizes(x: Tensor) -> list[Size]:
    return list(x.shape)


def loop(count: Size, body: Callable[[Tensor, list[Tensor]], list[Tensor]], state: list[Tensor]) -> list[Tensor]:
    return lax.fori_loop(0, count, body, state)


def take(x: Tensor, starts: Sequence[Size], lengths: Sequence[Size]) -> Tensor:
    return lax.dynamic_slice(x, _corner(x, starts), [x.shape[0], *lengths, *x.shape[1 + len(starts) :]])


def pick(x: Tensor, places: Tensor) -> Tensor:
    return jnp.take_along_axis(x, jnp.expand_dims(places, tuple(range(2, x.ndim))), 1, mode="clip")


def add(total: Tensor, window: Tensor, starts: Sequence[Size]) -> Tensor:
    corner = _corner(total, starts)
    part = lax.dynamic_slice(total, corner, window.shape) + window.astype(total.dtype)
    return lax.dynamic_update_slice(total, part, corner)


def only(window: Tensor, firsts: Sequence[Size], lengths: Sequence[Size]) -> Tensor:
    for axis, (first, length) in enumerate(zip(firsts, lengths, strict=True), 1):
        offsets = lax.broadcasted_iota("int32", window.shape, axis) - first
        window = jnp.where((offsets >= 0) & (offsets < length), window, jnp.zeros((), window.dtype))
    return window


def _corner(x: Tensor, starts: Sequence[Size]) -> list[Tensor]:
    return [jnp.asarray(start, "int32") for start in (0, *starts, *[0] * (x.ndim - 1 - len(starts)))]
