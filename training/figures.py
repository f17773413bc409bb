"""The pictures that commands draw. Matplotlib takes too long to import for `zoo --help`, so `_figure` imports it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from training.errors import UserError

NOT_CURVES = {"epoch", "step", "seconds"}

_PANELS = 3  # side by side
_MAX_NAMED = 40  # with more classes, names and counts would be too small to read
_MAX_LETTERS = 24


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".eps"):
        raise UserError(f"--plot takes a file name that ends in .png, .svg or .pdf, not {path}.")


def _figure(width: float, height: float, dpi: int = 150) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=dpi, layout="constrained")


def curves(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    """A panel for each metric of the epochs, which its held-out counterpart shares."""
    metrics = [name for name in rows[0] if name not in NOT_CURVES and not name.startswith(("val_", "test_"))]
    lines, columns = math.ceil(len(metrics) / _PANELS), min(len(metrics), _PANELS)
    figure = _figure(4 * columns, 3.2 * lines, dpi=100)
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(lines, columns, place, xlabel="epoch", title=metric.replace("_", " "))
        for label, name in (("train", metric), ("validation", f"val_{metric}"), ("test", f"test_{metric}")):
            if name in rows[0]:
                axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], marker=".", label=label)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend()
    figure.savefig(path)


def memory_against_time(policies: Mapping[str, Any], budgets: Mapping[str, Any], title: str, path: Path) -> None:
    """Of the measured rows of `zoo compare`."""
    points, line = (
        {name: (row.peak_bytes / 2**20, row.step_seconds) for name, row in rows.items() if row.peak_bytes}
        for rows in (policies, budgets)
    )
    axes = _figure(7.2, 4.5).subplots()
    if line:
        axes.plot(*zip(*line.values(), strict=True), marker=".", color="0.55", label="budgets")
    for (name, point), marker in zip(points.items(), "osD^", strict=False):
        axes.plot(*point, marker, markersize=8, label=f"checkpoint {name}")
    right, top = 1.1 * np.max([*points.values(), *line.values()], axis=0)
    axes.set(xlabel="peak memory, MiB", ylabel="step time, s", xlim=(0, right), ylim=(0, top))
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(path)


def confusion(report: Mapping[str, Any], path: Path) -> None:
    """A cell's colour is its share of its row, so that a rare class shows as well as a common one."""
    counts = np.array(report["confusion"])
    shares, side = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), 4 + 0.3 * min(len(counts), _MAX_NAMED)
    figure = _figure(side + 1, side)
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    axes.set_title(f"{report['model']} on {counts.sum():,} examples ({report['split']})")
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
    if len(counts) <= _MAX_NAMED:
        names = [row["class"][:_MAX_LETTERS] + "…" * (len(row["class"]) > _MAX_LETTERS) for row in report["classes"]]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        for (true, predicted), count in np.ndenumerate(counts):
            colour = "white" if shares[true, predicted] > 0.5 else "black"
            axes.text(predicted, true, str(count), ha="center", va="center", color=colour, fontsize=8)
    with warnings.catch_warnings(action="ignore"):  # one for each letter that the font lacks
        figure.savefig(path)
