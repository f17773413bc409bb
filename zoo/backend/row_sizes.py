"""Which attention matrices and logits are worth tiles, and how many of their rows a tile has."""

import math
from collections.abc import Callable, Sequence

from zoo.backend.interface import Size

ATTENTION_ROWS = 128  # of each head in a tile, at least. That is about as large as the queries
LEAST_VOCABULARY = 1024
# A tile of logits has this many values, or an eighth as many as the projection if that is more. Each tile adds to the
# projection's gradient, so with fewer rows that sum would take longer than the products.
LOGITS_IN_TILE = 2**23  # a tile of attention has at least half as many, since smaller products are slow
_SHARE_OF_PROJECTION = 8


def rows_in_tile(columns: Size, across: Size, depth: int | None, most: Callable[[Size, Size], Size] = max) -> Size:
    """`across` counts the examples and heads. `depth` is the width that logits are made from, or None for attention."""
    if depth is None:
        return most(LOGITS_IN_TILE // 2 // across // most(columns, 1), ATTENTION_ROWS)
    return most(most(LOGITS_IN_TILE // columns, depth // _SHARE_OF_PROJECTION) // across, 1)


def values_in_tile(shape: Sequence[int], length: int, is_logits: bool) -> float:
    """Roughly, for a matrix of this shape with `length` rows."""
    of_attention = max(math.prod(shape) / length * ATTENTION_ROWS, LOGITS_IN_TILE / 2)
    return min(LOGITS_IN_TILE if is_logits else of_attention, math.prod(shape))
