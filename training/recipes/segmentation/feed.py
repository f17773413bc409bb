"""Batches of whole cases. Those of one padded shape go together."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from training.data import threads
from training.data.images.shapes import padded
from training.data.sampler import AUGMENTATION, Sampler, Share
from training.data.segmentation import masks, scans
from training.data.segmentation.cases import Case
from training.data.segmentation.legend import Legend
from training.data.segmentation.survey import Look
from training.flags import Channels
from training.recipes.segmentation.augmentation import augmented
from training.recipes.segmentation.preparation import Preparation, nearest

Pair = tuple[np.ndarray, np.ndarray]  # normalised values, and the numbers of their classes

_KEPT_BYTES = 2**30  # a split that is no larger is read only once
_PIXELS_AHEAD = 2**26


def sizes(looks: Sequence[Look], preparation: Preparation) -> np.ndarray:
    """At the run's spacing."""
    spacings = [preparation.own_spacing(look.spacing) for look in looks]
    return preparation.size_of([look.size for look in looks], spacings).numpy()


class Feed:
    def __init__(
        self,
        cases: Sequence[Case],
        looks: Mapping[Case, Look],
        preparation: Preparation,
        legend: Legend,
        channels: Channels,
        batch_size: int,
        share: Share,
    ) -> None:
        self._cases, self._preparation, self._legend, self._channels = cases, preparation, legend, channels
        self._shapes = padded(sizes([looks[case] for case in cases], preparation), preparation.shapes)
        self.pixels = self._shapes.prod(axis=1)
        self.sampler = Sampler(np.unique(self._shapes, axis=0, return_inverse=True)[1].ravel(), batch_size, share)
        self._ahead = int(np.clip(_PIXELS_AHEAD // self.pixels.max(), 1, max(batch_size, threads.WORKERS)))
        is_small = self.pixels.sum() * (4 * len(preparation.intensities) + 1) <= _KEPT_BYTES
        self._prepared = functools.cache(self._read) if is_small else self._read

    def in_order(self) -> Iterator[tuple[Pair, int]]:
        """Every case once: each batch, and how many of its cases come before those that only top it up."""
        batches = self.sampler.in_order()
        places = ((0, index) for chosen, _ in batches for index in chosen)
        pairs = threads.map_ahead(functools.partial(self._example, 0, ()), places, self._ahead)
        return ((_stacked(pairs, len(chosen)), new) for chosen, new in batches)

    def from_step(self, seed: int, first: int, accumulate: int, augment: Sequence[str]) -> Iterator[Pair]:
        batches, coming = itertools.tee(self.sampler.from_step(seed, first, accumulate))
        places = ((epoch, index) for epoch, chosen in coming for index in chosen)
        pairs = threads.map_ahead(functools.partial(self._example, seed, augment), places, self._ahead)
        return (_stacked(pairs, len(chosen)) for _, chosen in batches)

    def _example(self, seed: int, augment: Sequence[str], place: tuple[int, int]) -> Pair:
        (_, index), random = place, np.random.default_rng([seed, AUGMENTATION, *place])
        return augmented(*self._prepared(index), self._shapes[index], self._preparation.spacing, augment, random)

    def _read(self, index: int) -> Pair:
        case, preparation = self._cases[index], self._preparation
        scan = scans.read(case.images, preparation.axes, self._channels)
        with tf.device("CPU"):  # the GPU's memory is the step's
            inputs = preparation.inputs(np.float32(scan.values), preparation.own_spacing(scan.spacing))
        labels = self._legend.numbers(masks.read(case.mask, preparation.axes))
        return inputs.numpy(), nearest(labels, inputs.shape[:-1])


def _stacked(pairs: Iterator[Pair], count: int) -> Pair:
    inputs, labels = zip(*itertools.islice(pairs, count), strict=True)
    return np.stack(inputs), np.stack(labels)
