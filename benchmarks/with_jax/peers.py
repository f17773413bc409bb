"""The networks of `benchmarks.keras_peers` in plain JAX, with `jax.checkpoint` on the same blocks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.with_jax.steps import Argument, Step

Array = Any


class Layers:
    """The layers take their weights from a list, in the order of their calls. Without a list, they describe it."""

    def __init__(self, recomputes: bool, weights: Sequence[Array] | None = None, seed: Array = 0) -> None:
        self._recomputes, self._weights, self._key = recomputes, weights, jax.random.key(seed)
        self.described: list[Argument] = []

    def block(self, fn: Callable[..., Array], *inputs: Array, **options: Any) -> Array:
        call = functools.partial(fn, **options)
        return (jax.checkpoint(call) if self._recomputes else call)(*inputs)

    def weight(self, shape: Sequence[int], mean: float = 0, deviation: float = 0) -> Array:
        self.described.append(Argument(len(self.described), list(shape), "float32", mean, deviation))
        return jnp.zeros(shape) if self._weights is None else self._weights[len(self.described) - 1]

    def kernel(self, *shape: int) -> Array:
        return self.weight(shape, deviation=math.prod(shape[:-1]) ** -0.5)

    def dense(self, x: Array, units: int) -> Array:
        return x @ self.kernel(x.shape[-1], units) + self.weight([units])

    def conv(
        self, x: Array, filters: int, size: int, stride: int = 1, bias: bool = True, padding: str = "SAME"
    ) -> Array:
        return self._convolve(lax.conv_general_dilated, x, filters, size, stride, bias, padding)

    def up(self, x: Array, filters: int, size: int) -> Array:
        return self._convolve(lax.conv_transpose, x, filters, size, 2, True, "SAME")

    def norm(self, x: Array, axes: Sequence[int], affine: bool = True) -> Array:
        y = (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
        return y * self.weight(x.shape[-1:], mean=1) + self.weight(x.shape[-1:]) if affine else y

    def batch_norm(self, x: Array) -> Array:
        return self.norm(x, tuple(range(x.ndim - 1)))

    def instance_norm(self, x: Array, affine: bool = True) -> Array:
        return self.norm(x, tuple(range(1, x.ndim - 1)), affine)

    def dropout(self, x: Array) -> Array:
        key = jax.random.fold_in(self._key, len(self.described))
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    def _convolve(
        self, op: Callable[..., Array], x: Array, filters: int, size: int, stride: int, bias: bool, padding: str
    ) -> Array:
        axes = "DHW"[5 - x.ndim :]
        kernel, layout = self.kernel(*[size] * len(axes), x.shape[-1], filters), (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        y = op(x, kernel, [stride] * len(axes), padding, dimension_numbers=layout)
        return y + self.weight([filters]) if bias else y


def _max_pool(x: Array, size: int) -> Array:
    window, strides = ((1, *[each] * (x.ndim - 2), 1) for each in (size, 2))
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, "SAME")


def _stem(nn: Layers, images: Array) -> Array:
    return nn.block(lambda x: _max_pool(jax.nn.relu(nn.batch_norm(nn.conv(x, 64, 7, 2, bias=False))), 3), images)


def _classifier(nn: Layers, x: Array) -> Array:
    return jax.nn.softmax(nn.dense(x.mean((1, 2)), 1000))


def densenet121(nn: Layers, images: Array) -> Array:
    def unit(*features: Array, filters: int, size: int = 1) -> Array:
        return nn.conv(jax.nn.relu(nn.batch_norm(jnp.concatenate(features, -1))), filters, size, bias=False)

    features = [_stem(nn, images)]
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            x = nn.block(unit, *features, filters=sum(x.shape[-1] for x in features) // 2)
            features = [lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4]
        for _ in range(depth):
            features.append(nn.block(lambda *xs: unit(unit(*xs, filters=128), filters=32, size=3), *features))
    return _classifier(nn, jax.nn.relu(nn.batch_norm(jnp.concatenate(features, -1))))


def resnet50(nn: Layers, images: Array) -> Array:
    def unit(x: Array, filters: int, size: int = 1, stride: int = 1) -> Array:
        return nn.batch_norm(nn.conv(x, filters, size, stride, bias=False))

    def bottleneck(x: Array, width: int, stride: int) -> Array:
        shortcut = x if x.shape[-1] == 4 * width else unit(x, 4 * width, stride=stride)
        y = jax.nn.relu(unit(jax.nn.relu(unit(x, width)), width, 3, stride))
        return jax.nn.relu(shortcut + unit(y, 4 * width))

    x = _stem(nn, images)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            x = nn.block(bottleneck, x, width=64 * 2**stage, stride=2 if stage and not index else 1)
    return _classifier(nn, x)


def bert(nn: Layers, tokens: Array) -> Array:
    (batch, length), width, heads = tokens.shape, 768, 12

    def encoder(x: Array) -> Array:
        queries, keys, values = (nn.dense(x, width).reshape(batch, length, heads, -1) for _ in range(3))
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries * (width / heads) ** -0.5, keys)
        weights = nn.dropout(jax.nn.softmax(jnp.where(tokens[:, None, None] > 0, scores, -1e9)))
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights, values).reshape(x.shape)
        x = nn.norm(x + nn.dropout(nn.dense(attended, width)), (-1,))
        return nn.norm(x + nn.dropout(nn.dense(jax.nn.gelu(nn.dense(x, 4 * width), False), width)), (-1,))

    words, segments, places = (nn.weight((count, width), deviation=0.02) for count in (30522, 2, length))
    x = nn.dropout(nn.norm(words[tokens] + segments[tokens % 2] + places, (-1,)))
    for _ in range(4):
        x = nn.block(encoder, x)
    return nn.dense(nn.dropout(jnp.tanh(nn.dense(x[:, 0], width))), 2)


def generator(nn: Layers, images: Array) -> Array:
    def conv(x: Array, filters: int, size: int) -> Array:
        margins = [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)]
        return nn.conv(jnp.pad(x, margins, "reflect"), filters, size, padding="VALID")

    def activated(x: Array) -> Array:
        return jax.nn.relu(nn.instance_norm(x, affine=False))

    x = nn.block(lambda x: activated(conv(x, 64, 7)), images)
    for filters in (128, 256):
        x = nn.block(lambda x, filters: activated(nn.conv(x, filters, 3, 2)), x, filters=filters)
    for _ in range(9):
        x = nn.block(lambda x: x + nn.instance_norm(conv(activated(conv(x, 256, 3)), 256, 3), affine=False), x)
    for filters in (128, 64):
        x = nn.block(lambda x, filters: activated(nn.up(x, filters, 3)), x, filters=filters)
    return nn.block(lambda x: jnp.tanh(conv(x, 3, 7)), x)


def unet(nn: Layers, x: Array) -> Array:
    """With batch norm on images, and instance norm on volumes."""
    norm, widths, skips = nn.batch_norm if x.ndim == 4 else nn.instance_norm, (32, 64, 128, 256), []

    def double(x: Array, filters: int) -> Array:
        for _ in range(2):
            x = jax.nn.leaky_relu(norm(nn.conv(x, filters, 3)), 0.01)
        return x

    def joined(x: Array, skip: Array, filters: int) -> Array:
        return double(jnp.concatenate([nn.up(x, filters, 2), skip], -1), filters)

    for width in widths:
        skips.append(nn.block(double, x, filters=width))
        x = _max_pool(skips[-1], 2)
    x = nn.block(double, x, filters=2 * widths[-1])
    for width in reversed(widths):
        x = nn.block(joined, x, skips.pop(), filters=width)
    return nn.conv(x, 3, 1)


NETWORKS = {each.__name__: each for each in (densenet121, resnet50, bert, generator)} | {"unet2d": unet, "unet3d": unet}


def step(name: str, shape: Sequence[int], recomputes: bool, platform: str) -> Step:
    """The gradients of a random projection of the output, as in the zoo's meter. `shape` is the batch's."""
    batch = Argument(2**31, list(shape), *(("int32", 1, 0) if name == "bert" else ("float32", 0.5, 0.3)))
    layers = Layers(recomputes=False)
    jax.eval_shape(functools.partial(NETWORKS[name], layers), _symbol(batch))

    def loss(weights: Sequence[Array], x: Array, seed: Array) -> Array:
        y = NETWORKS[name](Layers(recomputes, weights, seed), x)
        return jnp.sum(y * jax.random.normal(jax.random.key(seed), y.shape)) * y.size**-0.5

    arguments = [*layers.described, batch, Argument(0, [], "int32", 1, 0)]
    *weights, x, seed = map(_symbol, arguments)
    lowered = jax.jit(jax.grad(loss), keep_unused=True).trace(weights, x, seed).lower(lowering_platforms=(platform,))
    return Step(lowered.as_text(), arguments, len(weights))


def _symbol(argument: Argument) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(argument.shape, argument.dtype)
