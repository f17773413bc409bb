"""Which examples go into each batch. A loader for each kind of data turns the indices into arrays."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

ORDER, AUGMENTATION, SPLIT = range(3)  # independent random streams from one seed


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
        """How many of its rows hold one of the batch's first `new` examples. The others only fill the batch up."""
        each = math.ceil(count / self.replicas)
        return min(max(new - self.first * each, 0), self.local * each)


WHOLE = Share()


class Sampler:
    """Batches of indices. `groups` has a number for each example, and a batch never mixes groups.

    A group's last batch is topped up from its first, so that all of its batches have one shape and are traced once.
    """

    def __init__(self, groups: np.ndarray, batch_size: int, share: Share = WHOLE) -> None:
        self._groups, self.batch_size, self.share = groups, batch_size, share
        self.batch_count = sum(math.ceil(count / batch_size) for count in np.unique(groups, return_counts=True)[1])

    def in_order(self) -> list[tuple[np.ndarray, int]]:
        """Every example once: each batch's indices, and how many of them come before those that only top it up."""
        return self._grouped(np.arange(len(self._groups)), self.share)

    def from_step(self, seed: int, step: int, accumulate: int = 1) -> Iterator[tuple[int, np.ndarray]]:
        """The epoch and the indices of each batch from `step` on. An epoch's last step wraps around to its start."""
        steps = math.ceil(self.batch_count / accumulate)
        for epoch in itertools.count(step // steps):
            batches = self._grouped(shuffled(len(self._groups), seed, epoch), self.share)
            for position in range(max(step - epoch * steps, 0) * accumulate, steps * accumulate):
                yield epoch, batches[position % len(batches)][0]

    def heaviest(self, seed: int, costs: np.ndarray) -> int:
        """The position of the first epoch's batch whose examples have the highest total cost."""
        batches = self._grouped(shuffled(len(self._groups), seed, 0), WHOLE)
        return int(np.argmax([costs[chosen].sum() for chosen, _ in batches]))

    def _grouped(self, order: np.ndarray, share: Share) -> list[tuple[np.ndarray, int]]:
        """The batches come in the order of their first examples."""
        batches = {}
        for group in np.unique(self._groups):
            places = np.flatnonzero(self._groups[order] == group)
            size = min(self.batch_size, len(places))
            for start in range(0, len(places), size):
                chosen = order[places.take(np.arange(start, start + size), mode="wrap")]
                batches[places[start]] = chosen[share.rows(size)], share.new(size, min(size, len(places) - start))
        return [batches[place] for place in sorted(batches)]


@functools.lru_cache(maxsize=4)
def shuffled(count: int, seed: int, *keys: int) -> np.ndarray:
    """A permutation of its own for each seed and keys, such as the epoch."""
    return np.random.default_rng([seed, ORDER, *keys]).permutation(count)
