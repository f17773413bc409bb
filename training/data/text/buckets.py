"""Batches of tokens in a few lengths, so that little is padding and few shapes are compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import zoo
from training.data.batches import WHOLE, Share, grouped, shuffled

MAX_BUCKETS, _MULTIPLE = 4, 8

Batch = tuple[dict[str, np.ndarray], np.ndarray]  # inputs and labels


def lengths_for(longest: int, limit: int) -> list[int]:
    """The longest length, halved again and again, and rounded to what GPUs are fast at."""
    halves = [longest / 2**times for times in range(MAX_BUCKETS)]
    return sorted({min(int(np.ceil(max(half, 16) / _MULTIPLE)) * _MULTIPLE, limit) for half in halves})


class Buckets:
    """Each example is padded to the shortest of `lengths` that holds it."""

    def __init__(
        self,
        tokenizer: zoo.Tokenizer,
        encodings: Sequence[Any],
        labels: Sequence[int],
        lengths: Sequence[int],
        batch_size: int,
        share: Share = WHOLE,
    ) -> None:
        self._tokenizer, self._encodings, self._labels = tokenizer, encodings, np.array(labels, np.int32)
        self._lengths = np.take(lengths, np.searchsorted(lengths, [len(each) for each in encodings]))
        self._batch_size, self._share = batch_size, share
        self._sorted = grouped(np.arange(len(encodings)), self._lengths, batch_size, share)
        self._epoch: tuple[int, list[tuple[np.ndarray, int]]] = (-1, [])
        self.batch_count = len(self._sorted)

    def in_order(self) -> Iterator[Batch]:
        """Every example once. Those that top a batch up come last in it, and have no label."""
        return (self._batch(chosen, new) for chosen, new in self._sorted)

    def at(self, seed: int, step: int) -> Batch:
        """It depends on the arguments alone."""
        epoch, position = divmod(step, self.batch_count)
        if self._epoch[0] != epoch:
            self._epoch = epoch, self._shuffled(seed, epoch, self._share)
        chosen, _ = self._epoch[1][position]
        return self._batch(chosen, len(chosen))

    def heaviest(self, seed: int) -> int:
        """The step of the first epoch with the most tokens."""
        return int(np.argmax([self._lengths[chosen].sum() for chosen, _ in self._shuffled(seed, 0, WHOLE)]))

    def _shuffled(self, seed: int, epoch: int, share: Share) -> list[tuple[np.ndarray, int]]:
        return grouped(shuffled(len(self._labels), seed, epoch), self._lengths, self._batch_size, share)

    def _batch(self, chosen: np.ndarray, labelled: int) -> Batch:
        inputs = self._tokenizer.padded([self._encodings[index] for index in chosen], int(self._lengths[chosen[0]]))
        return inputs, self._labels[chosen[:labelled]]
