"""The fastest way through a chain for each amount of memory, with replays inside replays.

This is the dynamic programme of Rotor (Beaumont et al. 2019, arXiv:1911.13214). For links `first` to `last`, whose
input is already held, and `m` bytes to spare, the least repeated work is the better of two moves:

    run link `first` in one of its own ways:    extra(way) + best[first + 1, last](m - held(way))
    replay links `first` to `split` as one:     work + best[first, split](m) + best[split + 1, last](m - boundary)

Memory is counted in slots, and each table entry is a vector over all amounts at once.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.recompute.engine.plan import Keep, Replay, Segment
from zoo.recompute.planning.estimate import Estimator

SLOTS = 4000
MAX_LINKS = 48  # the table takes time with the cube of this
# No plan repeats more than this many forward passes, which keeps a step under twice the plain time.
MAX_EXTRA_PASSES = 2.0


@dataclasses.dataclass(frozen=True)
class Link:
    """A range of the graph's nodes, and the ways to run it."""

    ways: Sequence[Sequence[Segment]]
    replayable: bool

    @property
    def start(self) -> int:
        return self.ways[0][0].start

    @property
    def stop(self) -> int:
        return self.ways[0][-1].stop


def lowest_peak(estimator: Estimator, links: Sequence[Link], below: float) -> list[Segment] | None:
    """The plan with the lowest peak, if that is clearly under `below` bytes."""
    if not below:
        return None
    table = Table(estimator, links, below)
    affordable = table.affordable(outermost=True)
    if not affordable.size:
        return None
    slots = min(SLOTS, math.ceil(affordable[0] * 1.02))  # the last percent of memory can cost a great deal of time
    segments = table.segments(slots, outermost=True)
    return segments if estimator.cost(segments).working < 0.98 * below else None


class Table:
    """The solutions for every amount of memory up to `capacity`.

    An `outermost` solution keeps nothing but the tensors between its segments from the forward to the backward pass.
    That suits a model that is called several times in one step, since each call holds its own.
    """

    def __init__(self, estimator: Estimator, links: Sequence[Link], capacity: float) -> None:
        self._estimator, self.slot = estimator, capacity / SLOTS
        self._links = links = coarsened(estimator, list(links), MAX_LINKS)
        self._costs = [[estimator.cost(way) for way in link.ways] for link in links]
        self._best: dict[tuple[int, int, bool], np.ndarray] = {}
        self._end = len(links) - 1
        for first in reversed(range(len(links))):
            for last, outermost in [*((last, False) for last in range(first, len(links))), (self._end, True)]:
                moves = [extra for extra, _ in self._moves(first, last, outermost)]
                self._best[first, last, outermost] = np.minimum.reduce(moves)

    def extra(self, outermost: bool) -> np.ndarray:
        """The least repeated work for each number of slots; infinite where nothing fits."""
        return self._best[0, self._end, outermost]

    def affordable(self, outermost: bool) -> np.ndarray:
        """The numbers of slots in which something fits without too much repeated work, from the least."""
        tiles = self._estimator.repeated
        most = MAX_EXTRA_PASSES * (self._estimator.work(0, self._links[-1].stop) + tiles) - tiles
        return np.flatnonzero(self.extra(outermost) <= most + self._estimator.streamed)

    def segments(self, slots: int, outermost: bool) -> list[Segment]:
        return self._solution(0, self._end, slots, outermost)

    def _moves(self, first: int, last: int, outermost: bool) -> Iterator[tuple[np.ndarray, tuple[int, int | None]]]:
        """Each move's repeated work, with (the last link that it takes, its way if it is not a replay)."""
        link = self._links[first]
        for index, (way, cost) in enumerate(zip(link.ways, self._costs[first], strict=True)):
            if not (outermost and link.replayable and any(isinstance(segment, Keep) for segment in way)):
                extra = cost.extra + self._rest(first, last, outermost, cost.held)
                extra[: self._slots(cost.working)] = np.inf
                yield extra, (first, index)
        for split in range(first, last + 1 if outermost else last):
            if not self._links[split].replayable:
                break
            span = link.start, self._links[split].stop
            rest = self._rest(split, last, outermost, self._estimator.held(*span))
            again = self._estimator.work(*span) - self._estimator.pruned(span[1])
            yield again + self._best[first, split, False] + rest, (split, None)

    def _rest(self, done: int, last: int, outermost: bool, held: float) -> np.ndarray:
        if done == last:
            return np.zeros(SLOTS + 1)
        shift = min(self._slots(held), SLOTS + 1)
        return np.concatenate([np.full(shift, np.inf), self._best[done + 1, last, outermost][: SLOTS + 1 - shift]])

    def _slots(self, size: float) -> int:
        return math.ceil(size / self.slot)

    def _solution(self, first: int, last: int, slots: int, outermost: bool) -> list[Segment]:
        segments: list[Segment] = []
        while first <= last:
            _, (split, way) = min(self._moves(first, last, outermost), key=lambda move: move[0][slots])
            if way is None:
                taken: Sequence[Segment] = [Replay(tuple(self._solution(first, split, slots, False)))]
            else:
                taken = self._links[first].ways[way]
            segments.extend(taken)
            first, slots = split + 1, slots - self._slots(self._estimator.cost(taken).held)
        return joined(segments)


def joined(segments: Sequence[Segment]) -> list[Segment]:
    """The same plan with neighbouring kept segments as one."""
    result: list[Segment] = []
    for segment in segments:
        if isinstance(segment, Keep) and result and isinstance(result[-1], Keep):
            segment = Keep(result.pop().start, segment.stop)
        result.append(segment)
    return result


def coarsened(estimator: Estimator, links: list[Link], count: int) -> list[Link]:
    """At most `count` links, by merging the neighbours that hold the least."""

    def merged(left: Link, right: Link) -> Link:
        both = itertools.zip_longest(left.ways, right.ways)
        ways = [joined([*(a or left.ways[-1]), *(b or right.ways[-1])]) for a, b in both]
        return Link(ways, left.replayable and right.replayable)

    held = [estimator.cost(link.ways[0]).held for link in links]
    while len(links) > count:
        spoils = [left.replayable != right.replayable for left, right in itertools.pairwise(links)]
        at = int(np.lexsort(np.array([np.add(held[:-1], held[1:]), spoils]))[0])
        links[at : at + 2], held[at : at + 2] = [merged(*links[at : at + 2])], [held[at] + held[at + 1]]
    return links
