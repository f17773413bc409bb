"""Cutting tensors into tiles, each inside a window that holds all that it depends on.

Lengths are counted in *periods*. A period is the shortest shift that moves every tensor of the step by whole positions:
four pixels of the image, say, and one of a tensor that two strides have made from it.

Two choices make any size exact, with one trace for all tiles:

- A window is the whole tensor less some whole periods at each end. So every layer pads and rounds as it does on the
  whole, and its result is the whole result less the same periods.
- At a border a window slides inwards rather than being padded, so the layers' own padding falls on the true border.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from keras import ops

from zoo.backend import Size, Tensor, windows


@dataclasses.dataclass(frozen=True)
class Axis:
    """In periods. A tile's results are right if its window has `before` and `after` more on each side."""

    length: Size
    size: Size  # of a tile, at most
    before: int = 0
    after: int = 0

    @functools.cached_property
    def count(self) -> Size:
        return windows.most(-(-self.length // self.size), 1)

    @functools.cached_property
    def tile(self) -> Size:
        """Tiles are as even as their number allows, since a short last one would cost a whole window."""
        return -(-self.length // self.count)

    @functools.cached_property
    def outside(self) -> Size:
        """The periods that a window leaves out."""
        return windows.most(self.length - (self.before + self.tile + self.after), 0)


class Grid:
    """The tiles along the axes after the batch's. `periods` has each tensor's positions in a period, if not one."""

    def __init__(self, axes: Sequence[Axis], periods: Mapping[Any, Sequence[int]] | None = None) -> None:
        self.axes, self._periods = axes, periods or {}
        self.count = math.prod(axis.count for axis in axes)
        self.outside = [axis.outside for axis in axes]  # here, since a tensor that a loop makes cannot leave it

    def period(self, key: Any) -> Sequence[int]:
        return self._periods.get(key, [1] * len(self.axes))


class Window:
    """The one for the tile of this number."""

    def __init__(self, grid: Grid, index: Tensor) -> None:
        self._grid, self._numbers = grid, list[Tensor]()
        for axis in reversed(grid.axes):
            index, self._numbers = index // axis.count, [index % axis.count, *self._numbers]
        pairs = zip(grid.axes, self._numbers, strict=True)
        self.starts = [ops.clip(number * axis.tile - axis.before, 0, axis.outside) for axis, number in pairs]

    def take(self, key: Any, whole: Tensor) -> Tensor:
        triples = zip(windows.sizes(whole)[1:], self._grid.outside, self._grid.period(key), strict=False)
        return windows.take(whole, self._origin(key), [size - outside * period for size, outside, period in triples])

    def add(self, key: Any, whole: Tensor, part: Tensor) -> Tensor:
        return windows.add(whole, part, self._origin(key))

    def own(self, key: Any, part: Tensor) -> Tensor:
        """`part`, with zeros outside the tile. The last tile also takes what is left over after its periods."""
        firsts, lengths = [], []
        for at, (axis, period) in enumerate(zip(self._grid.axes, self._grid.period(key), strict=True)):
            firsts.append((self._numbers[at] * axis.tile - self.starts[at]) * period)
            is_last = self._numbers[at] == axis.count - 1
            lengths.append(ops.where(is_last, windows.sizes(part)[at + 1], axis.tile * period))
        return windows.only(part, firsts, lengths)

    def _origin(self, key: Any) -> list[Tensor]:
        return [start * period for start, period in zip(self.starts, self._grid.period(key), strict=True)]
