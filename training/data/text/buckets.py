"""Batches of tokens in a few lengths, so that little is padding and few shapes are compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import zoo
from training.data.sampler import WHOLE, Sampler, Share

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
        labels: Sequence[int] | np.ndarray,
        lengths: Sequence[int],
        batch_size: int,
        share: Share = WHOLE,
    ) -> None:
        self._tokenizer, self._encodings, self._labels = tokenizer, encodings, np.array(labels, np.int32)
        self.lengths = np.take(lengths, np.searchsorted(lengths, [len(each) for each in encodings]))
        self.sampler = Sampler(self.lengths, batch_size, share)

    def in_order(self) -> Iterator[Batch]:
        """Every example once. Those that top a batch up come last in it, and have no label."""
        return (self._batch(chosen, new) for chosen, new in self.sampler.in_order())

    def from_step(self, seed: int, first: int) -> Iterator[Batch]:
        return (self._batch(chosen, len(chosen)) for _, chosen in self.sampler.from_step(seed, first))

    def _batch(self, chosen: np.ndarray, labelled: int) -> Batch:
        inputs = self._tokenizer.padded([self._encodings[index] for index in chosen], int(self.lengths[chosen[0]]))
        return inputs, self._labels[chosen[:labelled]]
