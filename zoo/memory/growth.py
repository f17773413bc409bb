"""How a step's peak grows with the batch, from a few small steps.

The peak is a straight line only once activations outweigh the rest. Below that it may come at the end of the backward
pass, when all gradients exist, and hardly grow; or it may grow too fast, with scratch space that soon stops growing.
So the batch is doubled until a doubling adds a good part of the peak.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

from zoo.memory.step import OUT_OF_MEMORY

MARGIN = 0.06  # of the memory is left free: identical runs differ by about this much
TRIAL_SHARE = 1 - MARGIN / 2  # a step that only just fitted may not fit the next time, so a trial gets only this

_TELLING_SHARE, _TELLING_BYTES = 0.25, 32 * 2**20
_LARGEST_PROBE = 2**24


@dataclasses.dataclass(frozen=True)
class Growth:
    """The peaks that were measured, by batch size.

    >>> growth = Growth({8: 1800, 16: 2600})
    >>> growth.bytes_per_example, growth.largest_batch(10_000)
    (100.0, 84)
    """

    peaks: Mapping[int, int]

    @property
    def bytes_per_example(self) -> float:
        """The slope between the largest batch and the next that is clearly smaller; with no such batch, a bound."""
        large = max(self.peaks)
        small = max((size for size in self.peaks if size <= large / 2), default=None)
        if small is None:
            return self.peaks[large] / large
        return max((self.peaks[large] - self.peaks[small]) / (large - small), 1.0)

    def peak(self, batch_size: int) -> int:
        nearest = self._nearest(lambda size: abs(size - batch_size))
        return round(self.peaks[nearest] + (batch_size - nearest) * self.bytes_per_example)

    def largest_batch(self, memory: int) -> int:
        """The largest batch whose predicted peak leaves the margin free; 0 if there is none."""
        usable = memory * (1 - MARGIN)
        nearest = self._nearest(lambda size: abs(self.peaks[size] - usable))
        size = max(nearest + math.floor((usable - self.peaks[nearest]) / self.bytes_per_example), 0)
        # The line must not contradict a measurement.
        size = min([size, *(tried - 1 for tried, peak in self.peaks.items() if peak > usable)])
        return max([size, *(tried for tried, peak in self.peaks.items() if peak <= usable)])

    def _nearest(self, distance: Callable[[int], float]) -> int:
        return min(self.peaks, key=distance)


def probe(peak_of: Callable[[int], int], memory: int, known: Mapping[int, int] | None = None) -> Growth:
    """Add to the `known` peaks until they show the slope, or until a larger batch would not fit in `memory`."""
    peaks = dict(known or {1: peak_of(1)})
    size = max(peaks)
    while True:
        if size > 1 and size // 2 not in peaks:
            peaks[size // 2] = peak_of(size // 2)
        rise = peaks[size] - peaks.get(size // 2, peaks[size])
        telling = rise >= max(_TELLING_SHARE * peaks[size], min(_TELLING_BYTES, memory / 8))
        if telling or peaks[size] + 2 * max(rise, 0) > memory or size >= _LARGEST_PROBE:
            return Growth(peaks)
        size *= 2
        try:
            peaks[size] = peak_of(size)
        except OUT_OF_MEMORY:
            return Growth(peaks)
