"""The rule that brings images of more than 8 bits to 0-255."""

import dataclasses
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A linear stretch. Unless `levels` says otherwise, it is the same for all of an image's channels.

    A 16-bit file seldom uses its type's range: cameras store 12 bits in it, often on top of an offset.
    """

    levels: list[float] | Literal["each"] | None = None
    """The stored values that become black and white: one pair, or a pair for each channel. Without them, each image's
    own are taken, and with "each", those of each of its channels."""
    clipped: float = 0.0001
    """The share of an image's values that may fall beyond each end, so that a hot pixel does not set the range."""

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        if self.levels == "each" or len(self.levels or ()) > 2:
            return np.dstack([own.to_bytes(values[..., at]) for at, own in enumerate(self._by_channel(values))])
        black, white = self.levels or self._ends(values)
        scaled = np.subtract(values, black, dtype=np.result_type(values, np.float32))
        scaled /= (white - black) or 1
        np.nan_to_num(scaled, copy=False).clip(0, 1, out=scaled)
        scaled *= 255
        return np.rint(scaled, out=scaled).astype(np.uint8)

    def describe(self) -> str:
        if isinstance(self.levels, list):
            return f"by the levels {','.join(format(level, 'g') for level in self.levels)}"
        return "by each channel's own range" if self.levels else "each by its own range (see --levels)"

    def _by_channel(self, values: np.ndarray) -> list["Contrast"]:
        count = values.shape[-1]
        if not isinstance(self.levels, list):
            return [Contrast(None, self.clipped)] * count
        if len(self.levels) != 2 * count:
            raise ValueError(f"it has {count} channels, and --levels has {len(self.levels) // 2} pairs")
        return [Contrast(self.levels[2 * at : 2 * at + 2]) for at in range(count)]

    def _ends(self, values: np.ndarray) -> tuple[float, float]:
        finite = values[np.isfinite(values)]
        if not finite.size:
            return 0.0, 1.0
        beyond = int(finite.size * self.clipped)
        finite.partition([beyond, -1 - beyond])
        black, white = finite[beyond], finite[-1 - beyond]
        if black == white:  # clipping has removed the few pixels that differ from the background
            black, white = finite.min(), finite.max()
        return float(black), float(white)
