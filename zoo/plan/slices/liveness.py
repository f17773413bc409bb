"""The memory that a sequence of operations takes, if each buffer is freed after its last use."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Access(NamedTuple):
    reads: Collection[int]
    makes: Mapping[int, float]  # the bytes of each new buffer
    in_place: bool = False  # it can overwrite a buffer of the same size that nothing else needs


def during(accesses: Sequence[Access], kept: Collection[int] = ()) -> np.ndarray:
    """The bytes of the buffers that these make, at the time of each. Those in `kept` are never freed."""
    last = {buffer: at for at, each in enumerate(accesses) for buffer in (*each.makes, *each.reads)}
    sizes, total, found = dict[int, float](), 0.0, np.zeros(len(accesses))
    for at, (reads, makes, in_place) in enumerate(accesses):
        sizes.update(makes)
        made = sum(makes.values())
        ending = [b for b in {*reads, *makes} if last[b] == at and b in sizes and b not in kept]
        is_reused = in_place and any(sizes[buffer] == made and buffer not in makes for buffer in ending)
        found[at] = total + (0 if is_reused else made)
        total += made - sum(sizes[buffer] for buffer in ending)
    return found
