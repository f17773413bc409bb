"""Batches from images held in memory, and the seeded order that all batches follow."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PADDING = 4

ORDER, AUGMENTATION, SPLIT = range(3)  # independent random streams from one seed
FLIP_AXES = {"none": (), "horizontal": (1,), "both": (0, 1)}


@dataclasses.dataclass(frozen=True)
class Share:
    """The part of each batch that falls to this process: that of `local` replicas, from number `first` on."""

    first: int = 0
    local: int = 1
    replicas: int = 1

    def rows(self, count: int) -> np.ndarray:
        """Its rows of a batch of `count`. One that does not divide evenly is topped up from its start."""
        each = math.ceil(count / self.replicas)
        return np.arange(self.first * each, (self.first + self.local) * each) % count

    def new(self, count: int, new: int) -> int:
        """How many of those rows are among the batch's first `new`. They come first."""
        each = math.ceil(count / self.replicas)
        return min(max(new - self.first * each, 0), self.local * each)


WHOLE = Share()


class Examples(NamedTuple):
    images: np.ndarray  # (count, height, width, channels) uint8
    labels: np.ndarray  # (count,) int32


def in_order(examples: Examples, batch_size: int, share: Share = WHOLE) -> Iterator[Examples]:
    """Every example once. Those that top a batch up come last in it, and have no label."""
    for start in range(0, len(examples.labels), batch_size):
        count = min(batch_size, len(examples.labels) - start)
        chosen = start + share.rows(count)
        yield Examples(examples.images[chosen], examples.labels[chosen[: share.new(count, count)]])


def augmented_batch(
    examples: Examples, batch_size: int, seed: int, step: int, fill: Sequence[float], share: Share = WHOLE
) -> Examples:
    """The batch for `step`: shuffled, padded with the colour `fill`, cropped and flipped. It has no state.

    An epoch's last batch is topped up from its first, so that every step has one shape and is compiled once.
    """
    count, height, width, channels = examples.images.shape
    epoch, position = divmod(step, math.ceil(count / batch_size))
    chosen = shuffled(count, seed, epoch).take(np.arange(batch_size) + position * batch_size, mode="wrap")

    random = np.random.default_rng([seed, AUGMENTATION, step])
    top, left = random.integers(2 * PADDING + 1, size=(2, batch_size))
    flipped = random.random(batch_size) < 0.5
    own = share.rows(batch_size)
    chosen, top, left, flipped, batch_size = chosen[own], top[own], left[own], flipped[own], len(own)

    padded = np.empty((batch_size, height + 2 * PADDING, width + 2 * PADDING, channels), np.uint8)
    padded[:] = np.full(padded.shape[1:], np.round(fill), np.uint8)  # whole images copy far faster than pixels
    padded[:, PADDING:-PADDING, PADDING:-PADDING] = examples.images[chosen]
    crops = sliding_window_view(padded, (1, height, width, channels))
    images = crops[np.arange(batch_size), top, left, 0, 0]
    images[flipped] = images[flipped].take(np.arange(width)[::-1], axis=2)
    return Examples(images, examples.labels[chosen])


def grouped(
    order: np.ndarray, groups: np.ndarray, batch_size: int, share: Share = WHOLE
) -> list[tuple[np.ndarray, int]]:
    """Batches that mix no groups: each one's indices, and how many are new. They are ordered as their first ones are.

    A group's last batch is topped up from its first, so that all of its batches have one shape.
    """
    batches = {}
    for group in np.unique(groups):
        places = np.flatnonzero(groups[order] == group)
        size = min(batch_size, len(places))
        for start in range(0, len(places), size):
            chosen = order[places.take(np.arange(start, start + size), mode="wrap")]
            batches[places[start]] = chosen[share.rows(size)], share.new(size, min(size, len(places) - start))
    return [batches[place] for place in sorted(batches)]


@functools.lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)
