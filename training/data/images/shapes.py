"""A few shapes that hold images of many sizes, so that a training step is traced only a few times."""

import math
from collections.abc import Sequence

import numpy as np

MAX_SHAPES = 4


def covering(sizes: np.ndarray) -> list[list[int]]:
    """Up to MAX_SHAPES shapes, smallest first, to which `sizes` can be padded with few added pixels.

    Starting from one shape for all, it keeps making the cut that saves most. A few sizes thus each get their own.
    """
    distinct, counts = np.unique(sizes, axis=0, return_counts=True)
    groups = [np.column_stack([distinct, counts]).astype(np.int64)]
    axes = range(sizes.shape[1])
    while len(groups) < min(MAX_SHAPES, len(distinct)):
        cuts = [(*_best_cut(g, axis), at) for at, g in enumerate(groups) if len(g) > 1 for axis in axes]
        _, parts, at = max(cuts, key=lambda cut: cut[0])
        groups[at : at + 1] = parts
    shapes = {tuple(group[:, :-1].max(axis=0).tolist()) for group in groups}
    return [list(shape) for shape in sorted(shapes, key=lambda shape: (math.prod(shape), shape))]


def padded(sizes: np.ndarray, shapes: Sequence[Sequence[int]]) -> np.ndarray:
    """For each size, the first shape that holds it, or the size itself if none does."""
    holds = (sizes[:, None] <= np.asarray(shapes)).all(axis=-1)
    return np.where(holds.any(axis=-1, keepdims=True), np.asarray(shapes)[holds.argmax(axis=-1)], sizes)


def _best_cut(group: np.ndarray, axis: int) -> tuple[int, list[np.ndarray]]:
    """The pixels saved by the best cut of rows of (*sides, count) along `axis`, and its two parts."""
    group = group[np.lexsort((*group[:, :-1].T, group[:, axis]))]
    first, last = _padded_pixels(group), _padded_pixels(group[::-1])[::-1]
    savings = first[-1] - first[:-1] - last[1:]
    return int(savings.max()), np.split(group, [savings.argmax() + 1])


def _padded_pixels(group: np.ndarray) -> np.ndarray:
    """For each n, the pixels in the first n rows' images once they all have one shape."""
    return np.maximum.accumulate(group[:, :-1]).prod(axis=1) * group[:, -1].cumsum()
