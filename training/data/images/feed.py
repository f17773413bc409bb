"""Batches of images: from arrays in memory, or from files of which only a few are read at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from training.data import threads
from training.data.sampler import AUGMENTATION, WHOLE, Sampler, Share
from training.flags import Flip

FLIP_AXES = {"none": (), "horizontal": (1,), "both": (0, 1)}
PADDING = 4
Augment = Callable[[np.ndarray, list[int]], np.ndarray]  # of an image, and the numbers that seed its changes

_PIXELS_AHEAD = 2**24  # a batch of small images, or one large image


class Examples(NamedTuple):
    images: np.ndarray  # (count, height, width, channels) from 0 to 255
    labels: np.ndarray  # (count,) int32


def padded_crops(examples: Examples, sampler: Sampler, seed: int, first: int, fill: Any) -> Iterator[Examples]:
    """The batches of images in memory from step `first` on: padded with the colour `fill`, cropped and flipped."""
    (height, width, channels), size = examples.images.shape[1:], sampler.batch_size
    own = sampler.share.rows(size)
    for step, (_, chosen) in enumerate(sampler.from_step(seed, first), first):
        random = np.random.default_rng([seed, AUGMENTATION, step])
        top, left = random.integers(2 * PADDING + 1, size=(2, size))[:, own]
        flipped = random.random(size)[own] < 0.5
        padded = np.empty((len(own), height + 2 * PADDING, width + 2 * PADDING, channels), np.uint8)
        padded[:] = np.full(padded.shape[1:], np.round(fill), np.uint8)  # whole images copy far faster than pixels
        padded[:, PADDING:-PADDING, PADDING:-PADDING] = examples.images[chosen]
        images = sliding_window_view(padded, (1, height, width, channels))[np.arange(len(own)), top, left, 0, 0]
        images[flipped] = images[flipped].take(np.arange(width)[::-1], axis=2)
        yield Examples(images, examples.labels[chosen])


class FileFeed:
    """`load` makes the file paths[i] an array of shapes[i]. Images of one shape are batched together."""

    def __init__(
        self,
        paths: Sequence[Path],
        labels: np.ndarray,
        shapes: np.ndarray,
        load: Callable[[Path], np.ndarray],
        batch_size: int,
        share: Share = WHOLE,
    ) -> None:
        self._paths, self._labels, self._load, self.pixels = paths, labels, load, shapes.prod(axis=1)
        self.sampler = Sampler(np.unique(shapes, axis=0, return_inverse=True)[1].ravel(), batch_size, share)
        self._ahead = int(np.clip(_PIXELS_AHEAD // self.pixels.max(), 1, max(batch_size, threads.WORKERS)))

    def in_order(self) -> Iterator[Examples]:
        """Every image once. Those that top a batch up come last in it, and have no label."""
        batches = self.sampler.in_order()
        paths = (self._paths[index] for chosen, _ in batches for index in chosen)
        images = threads.map_ahead(self._load, paths, self._ahead)
        for chosen, new in batches:
            yield Examples(np.stack([next(images) for _ in chosen]), self._labels[chosen[:new]])

    def from_step(
        self, seed: int, first: int, flip: Flip, accumulate: int = 1, augment: Augment = lambda image, _: image
    ) -> Iterator[Examples]:
        """The batches from step `first` on, flipped at random and then augmented."""

        @functools.lru_cache(maxsize=2)
        def coins(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, AUGMENTATION, epoch]).random((len(self._labels), 2)) < 0.5

        def load(place: tuple[int, int]) -> np.ndarray:
            epoch, index = place
            axes = tuple(axis for axis in FLIP_AXES[flip] if coins(epoch)[index, axis])
            return augment(np.flip(self._load(self._paths[index]), axes), [seed, AUGMENTATION, epoch, index, 1])

        batches, coming = itertools.tee(self.sampler.from_step(seed, first, accumulate))
        images = threads.map_ahead(load, ((epoch, index) for epoch, chosen in coming for index in chosen), self._ahead)
        for _, chosen in batches:
            yield Examples(np.stack([next(images) for _ in chosen]), self._labels[chosen])
