"""Which attention matrices and logits are worth tiles, and how many of their rows a tile has."""

import math
from collections.abc import Callable, Sequence

from zoo.backend.interface import Size

ATTENTION_ROWS = 128  # of each head in a tile, at least. That is about as large as the queries
LEAST_VOCABULARY = 1024
LOGITS_IN_TILE = 2**23  # values, at least. A tile of attention has half as many, since smaller products are slow
# Each tile reads the whole kernel, so it has at least a quarter as many values as that.
_SHARE_OF_KERNEL = 4
# Each also adds to a trained kernel's gradient. With fewer rows than this, moving the kernel takes as long as a
# product with it. The gradient and a tile's share of it are two kernels' worth, and no tile is made larger than those.
_ROWS_IF_TRAINED = 256


def rows_in_tile(
    columns: Size, across: Size, depth: int | None, most: Callable[[Size, Size], Size] = max, is_trained: bool = False
) -> Size:
    """`across` counts the examples and heads. `depth` is the width that logits are made from, or None for attention."""
    if depth is None:
        return most(LOGITS_IN_TILE // 2 // across // most(columns, 1), ATTENTION_ROWS)
    least = max(depth // _SHARE_OF_KERNEL, min(_ROWS_IF_TRAINED, 2 * depth) * is_trained)
    return most(most(LOGITS_IN_TILE // columns, least) // across, 1)


def values_in_tile(shape: Sequence[int], length: int, depth: int | None) -> float:
    """Roughly, for a matrix of this shape with `length` rows. A head counts as trained."""
    if depth is None:
        return min(max(math.prod(shape) / length * ATTENTION_ROWS, LOGITS_IN_TILE / 2), math.prod(shape))
    return min(rows_in_tile(max(shape[-1], 1), 1, depth, is_trained=True) * shape[-1], math.prod(shape))
