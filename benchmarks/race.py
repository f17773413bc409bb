"""Times of steps that took turns in one run."""

import statistics
from collections.abc import Sequence


def ratio(seconds: Sequence[float], against: Sequence[float]) -> str:
    """The median over the rounds, with its range."""
    ratios = [a / b for a, b in zip(seconds, against, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if min(ratios) < max(ratios) else ""
    return f"{statistics.median(ratios):.2f}×{spread}"
