"""Replays inside replays, as Rotor plans them (Beaumont et al. 2019, arXiv:1911.13214).

A move either runs a link in one of its own ways, or replays some links as one. Inside that replay they are run in the
best way for the memory that is left, which is the same search for a shorter chain.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.plan.chain import Chain
from zoo.plan.search import LeastWork, Move
from zoo.plan.segments import Keep, Replay, Segment, joined

SLOTS = 4000
MAX_LINKS = 48  # the table takes time with the cube of this
# No plan repeats more than this many forward passes, which keeps a step under twice the plain time.
MAX_EXTRA_PASSES = 2.0

_Way = Sequence[Segment] | None  # None stands for a replay


@dataclasses.dataclass(frozen=True)
class Link:
    """A range of the chain's steps, and the ways to run it."""

    ways: Sequence[Sequence[Segment]]

    @property
    def start(self) -> int:
        return self.ways[0][0].start

    @property
    def stop(self) -> int:
        return self.ways[0][-1].stop


def lowest_peak(chain: Chain, links: Sequence[Link], below: float) -> list[Segment] | None:
    """The plan with the lowest peak, if that is clearly under `below` bytes."""
    if not below:
        return None
    table = Table(chain, links, below, replays_all=True)
    if not (affordable := table.affordable()).size:
        return None
    segments = table.segments(min(SLOTS, math.ceil(affordable[0] * 1.02)))  # the last percent can cost much time
    return segments if chain.cost(segments).working < 0.98 * below else None


class Table:
    """The solutions for every amount of memory up to `capacity`.

    With `replays_all`, they keep nothing but the tensors between their segments from the forward to the backward pass.
    That suits a model that is called several times in one step, since each call holds its own.
    """

    def __init__(self, chain: Chain, links: Sequence[Link], capacity: float, replays_all: bool = False) -> None:
        self._chain, self.slot = chain, capacity / SLOTS
        self._links = links = coarsened(chain, list(links), MAX_LINKS)
        self._costs = [[chain.cost(way) for way in link.ways] for link in links]
        self._replayable = [chain.is_replayable(link.start, link.stop) for link in links]
        self._up_to: dict[int, LeastWork[_Way]] = {}
        for count in range(1, len(links) + 1):
            self._up_to[count] = self._search(count, False)
        self._whole = self._search(len(links), True) if replays_all else self._up_to[len(links)]
        self.extra = self._whole.extra[0]  # the least repeated work for each number of slots

    def affordable(self) -> np.ndarray:
        """The numbers of slots in which something fits without too much repeated work, from the least."""
        chain = self._chain
        most = MAX_EXTRA_PASSES * (chain.work(0, chain.count) + chain.repeated) - chain.repeated
        return np.flatnonzero(self.extra <= most + chain.streamed)

    def segments(self, slots: int) -> list[Segment]:
        return self._solution(self._whole, 0, slots)

    def _search(self, count: int, replays_all: bool) -> LeastWork[_Way]:
        return LeastWork(count, functools.partial(self._moves, count, replays_all), self.slot, SLOTS)

    def _moves(self, count: int, replays_all: bool, first: int) -> Iterator[Move[_Way]]:
        chain, link = self._chain, self._links[first]
        for way, cost in zip(link.ways, self._costs[first], strict=True):
            if not (replays_all and self._replayable[first] and any(isinstance(segment, Keep) for segment in way)):
                yield Move(way, first + 1, cost.held, cost.working, cost.extra)
        for rest in range(first + 1, count + replays_all):
            if not self._replayable[rest - 1]:
                break
            start, stop = link.start, self._links[rest - 1].stop
            again = chain.work(start, stop) - chain.pruned(stop)
            yield Move(None, rest, chain.held(start, stop), 0, again + self._up_to[rest].extra[first])

    def _solution(self, search: LeastWork[_Way], first: int, slots: int) -> list[Segment]:
        segments: list[Segment] = []
        for start, move, left in search.solution(first, slots):
            segments += move.what or [Replay(tuple(self._solution(self._up_to[move.rest], start, left)))]
        return joined(segments)


def coarsened(chain: Chain, links: list[Link], count: int) -> list[Link]:
    """At most `count` links, by merging the neighbours that hold the least."""

    def merged(left: Link, right: Link) -> Link:
        both = itertools.zip_longest(left.ways, right.ways)
        return Link([joined([*(a or left.ways[-1]), *(b or right.ways[-1])]) for a, b in both])

    held = [chain.cost(link.ways[0]).held for link in links]
    replayable = [chain.is_replayable(link.start, link.stop) for link in links]
    while len(links) > count:
        spoils = np.not_equal(replayable[:-1], replayable[1:])
        at = int(np.lexsort(np.array([np.add(held[:-1], held[1:]), spoils]))[0])
        pair = slice(at, at + 2)
        links[pair], held[pair], replayable[pair] = [merged(*links[pair])], [sum(held[pair])], [all(replayable[pair])]
    return links
