"""The two searches through a chain: for the lowest peak, and for the least repeated work in each amount of memory.

Both go through the links from the last to the first. A *move* runs some links in one way, and leaves the rest:

    peak[first]    = min over moves of max(working(move), held(move) + peak[rest])
    best[first](m) = min over moves that fit in m of extra(move) + best[rest](m - held(move))
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

_T = TypeVar("_T")


def lowest_peak(
    count: int,
    moves: Callable[[int], tuple[np.ndarray, np.ndarray]],
    pick: Callable[[np.ndarray, np.ndarray], int],
) -> list[int]:
    """The links at which its moves start, and then `count`.

    `moves(first)` has the working and the held bytes of those that take one link, two links, and so on. `pick` chooses
    one from their peaks and their held bytes.
    """
    peak, rest = np.zeros(count + 1), np.zeros(count, int)
    for first in reversed(range(count)):
        working, held = moves(first)
        peaks = np.maximum(working, held + peak[first + 1 : first + 1 + len(held)])
        choice = pick(peaks, held)
        peak[first], rest[first] = peaks[choice], first + 1 + choice
    starts = [0]
    while starts[-1] < count:
        starts.append(int(rest[starts[-1]]))
    return starts


class Move(NamedTuple, Generic[_T]):
    what: _T
    rest: int  # the first link that it leaves
    held: float
    working: float
    extra: float | np.ndarray  # with replays inside it, this depends on the number of slots


class LeastWork(Generic[_T]):
    """The best moves through `count` links. Memory is counted in slots of `slot` bytes, for all amounts at once."""

    def __init__(self, count: int, moves: Callable[[int], Iterable[Move[_T]]], slot: float, slots: int) -> None:
        self._count, self._moves, self._slot = count, moves, slot
        self.extra = np.zeros((count + 1, slots + 1))  # by the first link and the slots; infinite where nothing fits
        for first in reversed(range(count)):
            self.extra[first] = np.minimum.reduce([self._through(move) for move in moves(first)])

    def solution(self, first: int, slots: int) -> Iterator[tuple[int, Move[_T], int]]:
        """Each move, between its first link and the slots that are left for it."""
        while first < self._count:
            move = min(self._moves(first), key=lambda move: self._through(move)[slots])
            yield first, move, slots
            first, slots = move.rest, slots - self._slots(move.held)

    def _through(self, move: Move[_T]) -> np.ndarray:
        rest = self.extra[move.rest]
        shift = 0 if move.rest == self._count else min(self._slots(move.held), len(rest))
        extra = move.extra + np.concatenate([np.full(shift, np.inf), rest[: len(rest) - shift]])
        extra[: self._slots(move.working)] = np.inf
        return extra

    def _slots(self, size: float) -> int:
        return math.ceil(size / self._slot)
