"""Loops over windows of a tensor, with one trace for all of them, in a graph and under XLA."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import order


def sizes(x: Tensor) -> list[Size]:
    """The shape, with Python's numbers wherever it is known."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def least(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tf.minimum(a, b)


def most(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)


def loop(count: Size, body: Callable[[Tensor, list[Tensor]], list[Tensor]], state: list[Tensor]) -> list[Tensor]:
    """`state = body(index, state)` for each index, strictly one after the other."""

    def step(index: Tensor, before: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return index + 1, [tf.ensure_shape(new, old.shape) for new, old in zip(body(index, before), state, strict=True)]

    start = (tf.constant(0), state)
    return list(tf.while_loop(lambda i, _: i < count, step, start, parallel_iterations=1, maximum_iterations=count)[1])


def take(x: Tensor, starts: Sequence[Size], lengths: Sequence[Size]) -> Tensor:
    """The window of these lengths along the axes after the batch's."""
    batch, *rest = sizes(x)
    rest = rest[len(starts) :]
    # Given a size of -1, XLA would first pad the whole of `x` to twice its length along every axis.
    window = tf.slice(x, [0, *starts, *[0] * len(rest)], [batch, *lengths, *rest])
    known = [length if isinstance(length, int) else None for length in lengths]
    window.set_shape([x.shape[0], *known, *x.shape[1 + len(starts) :]])
    return window


def pick(x: Tensor, places: Tensor) -> Tensor:
    """`x[i, places[i]]` for each `i`."""
    return tf.gather(x, places, batch_dims=1)


def channels(x: Tensor, start: int, count: int) -> Tensor:
    """A slice of the last axis; a count of -1 takes the rest. On a CPU this is faster than `x[..., start:stop]`."""
    before = len(x.shape) - 1
    return tf.slice(x, [0] * before + [start], [-1] * before + [count])


def add(total: Tensor, window: Tensor, starts: Sequence[Size]) -> Tensor:
    """`total` with `window` added to it at `starts`. Inside a loop this takes no copy of `total`."""
    window, begin, lengths = tf.cast(window, total.dtype), [0, *starts], sizes(window)[: 1 + len(starts)]

    def scattered() -> Tensor:
        ranges = [start + tf.range(length) for start, length in zip(begin, lengths, strict=True)]
        return tf.tensor_scatter_nd_add(total, tf.stack(tf.meshgrid(*ranges, indexing="ij"), axis=-1), window)

    def assigned() -> Tensor:
        end, value = tf.stack(begin) + lengths, take(total, starts, lengths[1:]) + window
        return tf.raw_ops.TensorStridedSliceUpdate(
            input=total, begin=begin, end=end, strides=[1] * len(begin), value=value
        )

    # A graph's scatter copies the whole of its input, and XLA cannot assign at a place that varies.
    return order.depending_on_xla(assigned, scattered)


def only(window: Tensor, firsts: Sequence[Size], lengths: Sequence[Size]) -> Tensor:
    """`window`, with zeros outside these ranges of the axes after the batch's."""
    inside = tf.constant(True)
    for axis, (first, length) in enumerate(zip(firsts, lengths, strict=True), 1):
        offsets = tf.range(sizes(window)[axis]) - first
        inside &= tf.reshape((offsets >= 0) & (offsets < length), [-1, *[1] * (len(window.shape) - 1 - axis)])
    return tf.where(inside, window, tf.zeros((), window.dtype))
