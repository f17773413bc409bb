"""The search for the largest size that fits in a given memory, from a function that gives each size's peak.

`probe` measures a few small batches, from which `Growth` predicts the answer. `largest` then tries sizes near it. Under
XLA every size is a compilation of its own, so the usual case takes two probes and at most four trials.

The peak is a straight line only once activations outweigh the rest. Below that it may come at the end of the backward
pass, when all gradients exist, and hardly grow; or it may grow too fast, with scratch space that soon stops growing.
So the batch is doubled until a doubling adds a good part of the peak.
"""

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

MARGIN = 0.06  # the share of the memory that a prediction leaves free, since identical runs differ by about this much
WITHIN = 1.05  # a search by real steps ends when it has seen a size fail that is at most this many times one that ran
AIM = 0.97  # the share of the memory that a trial aims at, so that one more trial is likely to end the search

_CLEAR_SHARE, _CLEAR_BYTES = 0.25, 32 * 2**20  # a doubling that adds this much to the peak shows the slope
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

    def largest_batch(self, memory: int, share: float = 1 - MARGIN) -> int:
        """The largest batch whose predicted peak is within this share of the memory; 0 if there is none."""
        usable = memory * share
        nearest = min(self.peaks, key=lambda size: abs(self.peaks[size] - usable))
        size = max(nearest + math.floor((usable - self.peaks[nearest]) / self.bytes_per_example), 0)
        # The line must not contradict a measurement.
        size = min([size, *(tried - 1 for tried, peak in self.peaks.items() if peak > usable)])
        return max([size, *(tried for tried, peak in self.peaks.items() if peak <= usable)])


def first_probe(held_bytes: int, bytes_per_example: float, memory: int) -> int:
    """A small batch whose activations are likely to outweigh the rest, by a rough figure for one example's."""
    activations = min(max(2 * held_bytes, 2 * _CLEAR_BYTES), (memory - held_bytes) / 4)
    return max(round(activations / max(bytes_per_example, 1)), 1)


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
        except MemoryError:
            return Growth(peaks)


def largest(
    peak_of: Callable[[int], int | None],
    memory: float,
    sizes: Sequence[int],
    start: float,
    *,
    known: Mapping[int, int] | None = None,
    power: float = 1,
    measured: bool = True,
    upward: bool = True,
    enough: float | None = None,
) -> int:
    """The largest of `sizes` that was tried and seen to fit, or 0. `peak_of` gives None if it runs out of memory.

    It tries `start` first. Each later guess lies on the line through the two peaks that are nearest to the limit.

    Args:
        known: Peaks that were measured before, by size.
        power: The peak grows about as this power of the size.
        measured: Real steps are slow, so the search ends `WITHIN` a size that fails. Predictions are searched to within
            a percent.
        upward: Without it, the first size that fits ends the search.
        enough: A size that fills this share of the memory ends it too, so that no larger one has to fail.

    >>> largest(lambda size: 100 + 3 * size, 400, range(1, 1000), start=1, measured=False)
    100
    """
    peaks, aim, within = dict(known or {}), memory * AIM if measured else memory, WITHIN if measured else 1.01
    aim = aim if enough is None else memory * (1 + enough) / 2
    fits, fails, guess, crashes = -1, len(sizes), start, 0  # `fits` and `fails` are places in `sizes`
    while fails - fits > 1:
        at = min(max(bisect.bisect_right(sizes, guess) - 1, fits + 1), fails - 1)
        size, peak = sizes[at], peak_of(sizes[at])
        if peak is None:  # which can happen below the limit, when the allocator's free space is in pieces
            fails, guess, crashes = at, math.ceil(size / within ** (3**crashes)), crashes + 1
        else:
            peaks[size] = peak
            guess = min(_on_line({each**power: peaks[each] for each in peaks}, aim), 16 * size**power) ** (1 / power)
            if peak <= memory:
                fits = at
            else:  # noise can tilt the line, so shrink at least in proportion
                fails, guess = at, min(guess, size * (aim / peak) ** (1 / power))
        if fits < 0:
            continue
        ran, failed = sizes[fits], sizes[fails] if fails < len(sizes) else math.inf
        if failed <= ran * within or not upward or (enough is not None and peaks[ran] >= enough * memory):
            break
        if crashes > 1 or (measured and guess >= failed):  # the line has misled us, so halve what is left
            guess = math.sqrt(ran * failed)
        elif guess <= ran and failed in peaks:  # near a card's limit, XLA's own recomputation keeps the peak level
            guess = min(failed * (aim / peaks[int(failed)]) ** (1 / power), failed / within)
        elif guess > failed / within:
            guess = math.ceil(failed / within)
        guess = max(guess, ran * (1.01 if enough is not None and guess > ran else within))
    return sizes[fits] if fits >= 0 else 0


def _on_line(peaks: Mapping[float, int], aim: float) -> float:
    """Where the line through the two peaks nearest to `aim` reaches it. A lone peak is joined to the origin."""
    (x, peak), (other_x, other), *_ = [*sorted(peaks.items(), key=lambda point: abs(point[1] - aim)), (0, 0)]
    return math.inf if other == peak else max(x + (other_x - x) / (other - peak) * (aim - peak), 0)
