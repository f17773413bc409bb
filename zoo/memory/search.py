"""The search for the largest size that fits in a given memory, from a function that gives each size's peak.

`probe` measures a few small batches, from which `Growth` predicts the answer. `largest` then tries sizes near it.

The peak is a straight line only once activations outweigh the rest. Below that it may come at the end of the backward
pass, when all gradients exist, and hardly grow; or it may grow too fast, with scratch space that soon stops growing.
So the batch is doubled until a doubling adds a good part of the peak.
"""

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping

from zoo.backend import OUT_OF_MEMORY

MARGIN = 0.06  # the share of the memory that is left free, since identical runs differ by about this much

_CLEAR_SHARE, _CLEAR_BYTES = 0.25, 32 * 2**20  # a doubling that adds this much to the peak shows the slope
_WORTH_A_TRIAL = 1.1  # after a size has run, try again only if one this many times larger should fit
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
        nearest = min(self.peaks, key=lambda size: abs(size - batch_size))
        return round(self.peaks[nearest] + (batch_size - nearest) * self.bytes_per_example)

    def largest_batch(self, memory: int) -> int:
        """The largest batch whose predicted peak leaves the margin free; 0 if there is none."""
        usable = memory * (1 - MARGIN)
        nearest = min(self.peaks, key=lambda size: abs(self.peaks[size] - usable))
        size = max(nearest + math.floor((usable - self.peaks[nearest]) / self.bytes_per_example), 0)
        # The line must not contradict a measurement.
        size = min([size, *(tried - 1 for tried, peak in self.peaks.items() if peak > usable)])
        return max([size, *(tried for tried, peak in self.peaks.items() if peak <= usable)])


def probe(peak_of: Callable[[int], int], memory: int, known: Mapping[int, int] | None = None) -> Growth:
    """Add to the `known` peaks until they show the slope, or until a larger batch would not fit in `memory`."""
    peaks = dict(known or {1: peak_of(1)})
    size = max(peaks)
    while True:
        if size > 1 and size // 2 not in peaks:
            peaks[size // 2] = peak_of(size // 2)
        rise = peaks[size] - peaks.get(size // 2, peaks[size])
        is_clear = rise >= max(_CLEAR_SHARE * peaks[size], min(_CLEAR_BYTES, memory / 8))
        if is_clear or peaks[size] + 2 * max(rise, 0) > memory or size >= _LARGEST_PROBE:
            return Growth(peaks)
        size *= 2
        try:
            peaks[size] = peak_of(size)
        except OUT_OF_MEMORY:
            return Growth(peaks)


def trial_cap(size: int, memory: float) -> int:
    """What a trial may use. A step that only just fits may fail the next time, but size 1 has no smaller one to try."""
    return int(memory if size == 1 else memory * (1 - MARGIN / 2))


def largest(
    peak_of: Callable[[int], int | None],
    memory: float,
    sizes: range,
    start: float,
    *,
    known: Mapping[int, int] | None = None,
    power: float = 1,
    measured: bool = True,
) -> int:
    """The largest of `sizes` that was tried and seen to fit, or 0. `peak_of` gives None if it runs out of memory.

    It tries `start` first. Each later guess lies on the line through the two peaks that are nearest to the limit.

    Args:
        known: Peaks that were measured before, by size.
        power: The peak grows about as this power of the size.
        measured: Real steps are slow and their peaks vary, so the search leaves a margin and stops within a tenth of
            the answer. Predictions get no margin, and are searched to within a percent.

    >>> largest(lambda size: 100 + 3 * size, 400, range(1, 1000), start=1, measured=False)
    100
    """
    peaks, aim = dict(known or {}), memory * (1 - MARGIN) if measured else memory
    fits, fails, guess, retreat = -1, len(sizes), start, 0.9  # `fits` and `fails` are places in `sizes`
    while fails - fits > (stride := max(fits // 100, 1)):
        at = min(max(bisect.bisect_right(sizes, guess) - 1, fits + stride), fails - 1)
        size, peak = sizes[at], peak_of(sizes[at])
        if peak is None:  # which can happen below the limit, when the allocator's free space is in pieces
            fails, guess, retreat = at, size * retreat, retreat**2
        else:
            peaks[size] = peak
            guess = min(_on_line({each**power: peaks[each] for each in peaks}, aim), 16 * size**power) ** (1 / power)
            if peak <= (trial_cap(size, memory) if measured else memory):
                fits = at
            else:  # noise can tilt the line, so shrink at least in proportion
                fails, guess = at, min(guess, size * (aim / peak) ** (1 / power))
        if measured and fits >= 0:
            guess = guess if fails == len(sizes) else min(guess, (sizes[fits] + sizes[fails]) / 2)
            if guess < sizes[fits] * _WORTH_A_TRIAL:
                break
    return sizes[fits] if fits >= 0 else 0


def _on_line(peaks: Mapping[float, int], aim: float) -> float:
    """Where the line through the two peaks nearest to `aim` reaches it. A lone peak is joined to the origin."""
    (x, peak), (other_x, other), *_ = [*sorted(peaks.items(), key=lambda point: abs(point[1] - aim)), (0, 0)]
    return math.inf if other == peak else max(x + (other_x - x) / (other - peak) * (aim - peak), 0)
