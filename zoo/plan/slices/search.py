"""Which ranges of a step run in slices, and how many examples a slice has.

The whole step is one range wherever that repeats little. With live batch norm it would repeat very much, since each
norm's loops start from the range's inputs. Then each peak that is too high gets the shortest range that removes it.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from zoo.plan.slices import loops
from zoo.plan.slices.loops import Flow, Loop, Sliced
from zoo.plan.slices.step import Split, Step

_CHEAP = 0.5  # of a step's work. A loss that compares examples repeats a third
_MOST_SLICES = 64  # a longer range is better than more slices than this
_LOWER = 0.04  # of the memory, by which a farther cut must beat a nearer one to be tried
_MOST_TRIED = 6  # ranges for one peak
_EVEN = 0.6  # of the largest slice that fits, down to which one that divides the batch is preferred
_SLACK = 1.12  # between its loops, a step does not run quite in order, and XLA does not always work in place
_PRECISION = 50  # the least memory is found to one part in this many


@dataclasses.dataclass(frozen=True)
class Slicing:
    ranges: Sequence[tuple[Sliced, int]]  # each with the examples in a slice
    splits: Sequence[Split | None]
    working: float  # bytes at the peak
    extra: float  # the work that it repeats, as a share of the step's
    is_whole_step: bool = False


class Search:
    def __init__(self, step: Step) -> None:
        self._flow = flow = Flow(step)
        self.obstacle = step.obstacle
        self._size, self._sliced = step.batch_size, functools.cache(functools.partial(loops.sliced, flow))
        self._cuts = [at for at, each in enumerate(step.instructions) if each.barrier in (None, at)]
        self._cuts.append(len(step.instructions))
        # What follows the last use of the batch is the optimizer's, for which a budget has a figure of its own.
        used = [index for index, split in enumerate(flow.splits) if split] or [0]
        self._first = self._cuts[bisect.bisect_right(self._cuts, used[0]) - 1]
        self._end = self._cuts[bisect.bisect_right(self._cuts, used[-1])]
        readers = (at for at, op in enumerate(flow.operations) if any(self._size in x.shape for x in op.inputs))
        self.least = functools.cache(self._least)
        self._working = flow.working[: max(self._end, max(readers, default=0) + 1)]

    @property
    def is_cheap(self) -> bool:
        """Whether the whole step can be one range, and repeat little."""
        whole = self._sliced(self._first, self._end)
        return whole is not None and whole.extra <= _CHEAP * sum(self._flow.work)

    @property
    def one_example(self) -> float:
        """The bytes that each example of a slice then takes."""
        whole = self._sliced(self._first, self._end)
        return float(np.max(whole.per_example, initial=0)) if whole else math.inf

    @property
    def mixes(self) -> bool:
        """Whether much of the least memory is for tensors that hold all examples at once."""
        whole = self._sliced(self._first, self._end)
        if whole is None or self.least() < whole.working(1):
            return True
        results = (y for part in whole.parts if isinstance(part, Loop) for y in part.results)
        return sum(y.bytes for y in results if y.number in whole.axes) > self.least() / 10

    def within(self, room: float) -> Slicing | None:
        """The slices that fit in so many bytes and repeat the least."""
        if self.obstacle or not room:
            return None
        if unsliced := self._working.max() <= room / _SLACK and self._around_peaks(room, 1):
            return unsliced
        whole = self._slicing([self._sliced(self._first, self._end)], room)
        if self.is_cheap:
            return whole
        local = self._around_peaks(room, math.ceil(self._size / _MOST_SLICES)) or self._around_peaks(room, 1)
        return min(filter(None, (whole, local)), key=lambda each: each.extra, default=None)

    def in_three(self) -> Slicing | None:
        """The whole step in three slices, whatever memory that takes."""
        whole = None if self.obstacle else self._sliced(self._first, self._end)
        return Slicing([(whole, math.ceil(self._size / 3))], self._flow.splits, 0, 0) if whole else None

    def _least(self) -> float:
        """The least bytes in which `within` finds slices."""
        if self.obstacle:
            return math.inf
        most = float(self._working.max()) * _SLACK + 1
        if (whole := self._sliced(self._first, self._end)) and self.is_cheap:
            return min(max(whole.working(1), self._outside([whole])) + 1, most)
        low, high = 0.0, most
        while high - low > high / _PRECISION + 1:
            middle = (low + high) / 2
            low, high = (
                (low, middle) if self._slicing([whole], middle) or self._around_peaks(middle, 1) else (middle, high)
            )
        return high

    def _around_peaks(self, room: float, least_rows: int) -> Slicing | None:
        chosen, room = list[Sliced](), room / _SLACK
        for peak in np.flatnonzero(self._working > room):
            if chosen and peak < chosen[-1].stop:
                continue
            at = bisect.bisect_right(self._cuts, peak)
            starts = {
                next((each.start for each in chosen if each.start <= cut < each.stop), cut)
                for cut in self._ever_lower(self._cuts[at - 1 :: -1], room)
            }
            spans = self._ever_leaner(itertools.product(starts, self._ever_lower(self._cuts[at:], room)), room)
            ranges = itertools.starmap(self._sliced, itertools.islice(spans, _MOST_TRIED))
            found = next((each for each in ranges if each and each.most_rows(room) >= least_rows), None)
            if found is None:
                return None
            chosen = [*(each for each in chosen if each.stop <= found.start), found]
        slicing = self._slicing(chosen, room)
        return dataclasses.replace(slicing, working=slicing.working * _SLACK) if slicing else None

    def _ever_lower(self, cuts: Sequence[int], room: float) -> list[int]:
        found, limit = [], room
        for cut in cuts:
            if self._flow.crossing[cut] < limit:
                found.append(cut)
                limit = self._flow.crossing[cut] - _LOWER * room
        return found

    def _ever_leaner(self, spans: Iterable[tuple[int, int]], room: float) -> Iterator[tuple[int, int]]:
        """From the shortest. What enters a range and what leaves it are whole at the same time."""
        for start, stop in sorted(spans, key=lambda span: span[1] - span[0]):
            if (ends := self._flow.at_both(start, stop)) < room:
                yield start, stop
                room = (1 - _LOWER) * ends

    def _outside(self, ranges: Sequence[Sliced]) -> float:
        working = self._working.copy()
        for each in ranges:
            working[each.start : each.stop] = 0
        return float(working.max())

    def _slicing(self, ranges: Sequence[Sliced | None], room: float) -> Slicing | None:
        found = [each for each in ranges if each and each.most_rows(room)]
        if len(found) < len(ranges) or self._outside(found) > room:
            return None
        pairs = [(each, self._even(each.most_rows(room))) for each in found]
        working = max([self._outside(found), *(each.working(rows) for each, rows in pairs)])
        extra = sum(each.extra for each in found) / (sum(self._flow.work) or 1)
        is_whole = [(each.start, each.stop) for each in found] == [(self._first, self._end)]
        return Slicing(pairs, self._flow.splits, working, extra, is_whole)

    def _even(self, most: int) -> int:
        """Slices of two sizes take two copies of each loop."""
        fewest = math.ceil(self._size / most)
        counts = range(fewest, math.floor(fewest / _EVEN) + 1)
        return math.ceil(self._size / next((count for count in counts if self._size % count == 0), fewest))
