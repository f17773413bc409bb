"""Batches from image files, of which only a few are in memory at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from training.data import threads
from training.data.batches import AUGMENTATION, FLIP_AXES, WHOLE, Examples, Share, grouped, shuffled
from training.flags import Flip

_PIXELS_AHEAD = 2**24  # a batch of small images, or one large image


class Feed:
    """`load` makes the file paths[i] an array of shapes[i]. Images of one shape are batched together.

    A shape's last batch is topped up from its first, so that each shape is traced once.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        labels: np.ndarray,
        shapes: np.ndarray,
        load: Callable[[Path], np.ndarray],
        batch_size: int,
        share: Share = WHOLE,
    ) -> None:
        self._paths, self.labels, self._load, self._batch_size = paths, labels, load, batch_size
        self._share, self._pixels = share, shapes.prod(axis=1)
        self._groups = np.unique(shapes, axis=0, return_inverse=True)[1].ravel()
        self._ahead = int(np.clip(_PIXELS_AHEAD // self._pixels.max(), 1, max(batch_size, threads.WORKERS)))
        self.batch_count = sum(math.ceil(count / batch_size) for count in np.bincount(self._groups))

    def in_order(self) -> Iterator[Examples]:
        """Every image once. Those that top a batch up come last in it, and have no label."""
        batches = grouped(np.arange(len(self.labels)), self._groups, self._batch_size, self._share)
        loaded = self._loaded([chosen for chosen, _ in batches], lambda index: self._load(self._paths[index]))
        for (_, new), batch in zip(batches, loaded, strict=True):
            yield Examples(batch.images, batch.labels[:new])

    def heaviest(self, seed: int) -> int:
        """The position of the first epoch's batch with the most pixels."""
        batches = grouped(shuffled(len(self.labels), seed, 0), self._groups, self._batch_size)
        return int(np.argmax([self._pixels[chosen].sum() for chosen, _ in batches]))

    def augmented(self, seed: int, epoch: int, positions: range, flip: Flip) -> Iterator[Examples]:
        """These batches of the epoch, which wraps around. They depend on the arguments alone."""
        batches = grouped(shuffled(len(self.labels), seed, epoch), self._groups, self._batch_size, self._share)
        coins = np.random.default_rng([seed, AUGMENTATION, epoch]).random((len(self.labels), 2)) < 0.5

        def load(index: int) -> np.ndarray:
            return np.flip(
                self._load(self._paths[index]), tuple(axis for axis in FLIP_AXES[flip] if coins[index, axis])
            )

        return self._loaded([batches[position % len(batches)][0] for position in positions], load)

    def _loaded(self, batches: list[np.ndarray], load: Callable[[int], np.ndarray]) -> Iterator[Examples]:
        images = threads.map_ahead(load, itertools.chain.from_iterable(batches), self._ahead)
        for chosen in batches:
            yield Examples(np.stack(list(itertools.islice(images, len(chosen)))), self.labels[chosen])
