"""The rule that brings images of more than 8 bits to 0-255."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A linear stretch. A 16-bit file seldom uses its type's range: cameras store 12 bits, on top of an offset."""

    levels: list[float] | Literal["each"] | None = None
    """The stored values that become black and white: one pair, or a pair for each channel. Without them, each image's
    own are taken, and with "each", those of each of its channels."""
    clipped: float = 0.0001
    """The share of the values that may fall beyond each end, so that a hot pixel does not set the range."""
    rounded: bool = True
    """Whether the results are bytes. Otherwise they are float32, and a dim image keeps all of its gray levels."""

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """`values` has its channels last."""
        count = values.shape[-1]
        if isinstance(self.levels, list):
            levels = self.levels
        else:
            levels = self.range_of([tails(values if self.levels else values.reshape(-1, 1))])
        if count > 1 and len(levels) not in (2, 2 * count):
            raise ValueError(f"it has {count} channels, and --levels has {len(levels) // 2} pairs")
        black, white = np.array(levels, np.result_type(values, np.float32)).reshape(-1, 2).T
        scaled = values - black
        scaled /= white - black
        np.nan_to_num(scaled, copy=False).clip(0, 1, out=scaled)
        scaled *= 255
        return np.rint(scaled, out=scaled).astype(np.uint8) if self.rounded else scaled.astype(np.float32, copy=False)

    def range_of(self, images: Sequence[list[np.ndarray]]) -> list[float]:
        """Black and white for each channel of these images together, from their `tails`. A gray one counts for all."""
        levels = []
        for at in range(max(map(len, images))):
            lows, highs, counts = np.hstack([channels[min(at, len(channels) - 1)] for channels in images])
            if not counts.size:
                levels += [0.0, 1.0]
                continue
            beyond = counts.sum() * self.clipped
            black, white = (
                ends[order][np.searchsorted(counts[order].cumsum(), beyond, "right")]
                for ends, order in ((lows, lows.argsort()), (highs, highs.argsort()[::-1]))
            )
            if black >= white:  # clipping has removed the few pixels that differ from the background
                black, white = lows.min(), highs.max()
            levels += [float(black), float(white if white > black else black + max(abs(black), 1))]
        return levels


def tails(values: np.ndarray) -> list[np.ndarray]:
    """A summary of each channel's finite values: some from the lowest up, some from the highest down, and for how
    many values each stands. It is exact at the ranks that it keeps, of which the image's own range needs one."""
    channels = []
    for channel in values.reshape(-1, values.shape[-1]).T:
        ordered = np.sort(channel[np.isfinite(channel)])
        ranks = np.unique([0, int(ordered.size * Contrast.clipped), *2 ** np.arange(32)])
        ranks = ranks[ranks < ordered.size]
        channels.append(np.array([ordered[ranks], ordered[-1 - ranks], np.diff([*ranks, ordered.size])], np.float64))
    return channels
