"""The mean and variance of a tensor that exists only tile by tile, for each example and channel.

They are held as one tensor of (3, batch, channels): the mean, the variance, and the number of positions so far. Each
tile's are taken around its own mean and then merged (Chan et al. 1979), so no large sums are ever subtracted.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from zoo.backend import Tensor, windows
from zoo.engine.grid import Window


@dataclasses.dataclass(frozen=True)
class Norm:
    """A layer that needs the moments of one of a step's tensors."""

    key: Any  # of its statistics, among the step's inputs
    source: Any  # of that tensor, among the step's results
    level: int  # it depends only on norms of lower levels
    channels: int
    dtype: str  # of the moments: at least float32
    pool: Callable[[Tensor], Tensor]  # from the moments to its statistics, which may span examples, groups and replicas
    track: Callable[[Tensor], None]  # gets those statistics once for each call


def with_tile(norm: Norm, moments: Tensor, window: Window, x: Tensor) -> Tensor:
    """The moments of the positions so far and of this tile's."""
    x = ops.cast(x, norm.dtype)
    mean, variance, count = ops.unstack(moments, 3)
    added = _sum(norm, window, ops.ones([1, *windows.sizes(x)[1:-1], 1], norm.dtype))
    own = _sum(norm, window, x - spread(mean, x)) / ops.maximum(added, 1)  # less the mean so far
    squares = _sum(norm, window, ops.square(x - spread(mean + own, x)))
    total = ops.maximum(count + added, 1)
    variance = (count * variance + squares + ops.square(own) * count * added / total) / total
    return ops.stack([mean + own * added / total, variance, count + added])


def share(norm: Norm, moments: Tensor, gradient: Tensor, window: Window, x: Tensor) -> Tensor:
    """A scalar whose gradient for `x` is this tile's part of the `gradient` of the moments."""
    centred = ops.cast(x, norm.dtype) - spread(moments[0], x)
    of_mean, of_variance = (spread(each / moments[2], x) for each in ops.unstack(gradient, 3)[:2])
    return ops.sum(window.own(norm.source, centred * (of_mean + of_variance * centred)))


def spread(values: Tensor, x: Tensor) -> Tensor:
    """(batch, channels), with axes of length 1 for the positions of `x`."""
    return values[(slice(None), *[None] * (len(x.shape) - 2))]


def _sum(norm: Norm, window: Window, x: Tensor) -> Tensor:
    return ops.sum(window.own(norm.source, x), tuple(range(1, len(x.shape) - 1)))
