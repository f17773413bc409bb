"""The confusion matrix of `zoo evaluate` as a picture."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

SUFFIXES = (".png", ".pdf", ".svg")

_MAX_NAMED = 40  # with more classes, names and counts would be too small to read
_MAX_LETTERS = 24


def draw(report: Mapping[str, Any], path: Path) -> None:
    """A cell's colour is its share of its row, so that a rare class shows as well as a common one."""
    from matplotlib.figure import Figure  # which takes too long to import for `zoo --help`

    counts = np.array(report["confusion"])
    shares, side = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), 4 + 0.3 * min(len(counts), _MAX_NAMED)
    figure = Figure(figsize=(side + 1, side), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    axes.set_title(f"{report['model']} on {counts.sum():,} examples ({report['split']})")
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
    if len(counts) <= _MAX_NAMED:
        names = [
            name if len(name := row["class"]) <= _MAX_LETTERS else f"{name[:_MAX_LETTERS]}…"
            for row in report["classes"]
        ]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        for (true, predicted), count in np.ndenumerate(counts):
            colour = "white" if shares[true, predicted] > 0.5 else "black"
            axes.text(predicted, true, str(count), ha="center", va="center", color=colour, fontsize=8)
    with warnings.catch_warnings(action="ignore"):  # one for each letter that the font lacks
        figure.savefig(path)
