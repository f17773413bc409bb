"""The rule that brings images of more than 8 bits to 0-255."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A linear stretch, the same for all of an image's channels.

    A 16-bit file seldom uses its type's range: cameras store 12 bits in it, often on top of an offset.
    """

    levels: list[float] | None = None
    """The stored values that become black and white. Without them, each image's own are taken."""
    clipped: float = 0.0001
    """The share of an image's values that may fall beyond each end, so that a hot pixel does not set the range."""

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        black, white = self.levels or self._ends(values)
        scaled = np.subtract(values, black, dtype=np.result_type(values, np.float32))
        scaled /= (white - black) or 1
        np.nan_to_num(scaled, copy=False).clip(0, 1, out=scaled)
        scaled *= 255
        return np.rint(scaled, out=scaled).astype(np.uint8)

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
