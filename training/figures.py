"""The pictures that commands draw. Matplotlib takes too long to import for `zoo --help`, so `_figure` imports it."""

import colorsys
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from training.errors import UserError

NOT_CURVES = {"epoch", "step", "seconds"}

_PANELS = 3  # side by side
_MAX_NAMED = 40  # with more classes, names and counts would be too small to read
_MAX_LETTERS = 24


class View(NamedTuple):
    """A segmented image, or a slice of a volume."""

    image: np.ndarray  # gray or RGB, in any units
    truth: np.ndarray  # the numbers of the classes
    predicted: np.ndarray
    aspect: float  # a pixel's height over its width


class Overlays(NamedTuple):
    views: Mapping[str, View]  # by their titles
    names: Sequence[str]
    colours: np.ndarray  # (classes, 3) from 0 to 255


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
    _save(figure, path)


def class_colours(count: int) -> np.ndarray:
    """Black for the background, and then hues that lie far from each other."""
    hues = (colorsys.hsv_to_rgb(number * 0.382 % 1, 0.85, 255) for number in range(count - 1))
    return np.array([(0, 0, 0), *hues]).round()


def overlays(shown: Overlays, path: Path) -> None:
    """A column for each case: its image, and its true and its predicted mask over that."""
    figure = _figure(3.6 * len(shown.views) + 1.5, 10.5, dpi=100)
    grid = figure.subplots(3, len(shown.views), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    paint = np.column_stack([shown.colours / 255, [0] + [0.55] * (len(shown.names) - 1)])
    for column, (title, view) in zip(grid.T, shown.views.items(), strict=True):
        black, white = np.percentile(view.image.astype(float), [0.5, 99.5])
        image = np.clip((view.image - black) / (white - black or 1), 0, 1)
        column[0].set_title(title, fontsize="small", parse_math=False)
        column[0].imshow(image, cmap="gray", vmin=0, vmax=1, aspect=view.aspect)
        for axes, numbers in zip(column[1:], (view.truth, view.predicted), strict=True):
            axes.imshow(np.atleast_3d(image).mean(axis=-1), cmap="gray", vmin=0, vmax=1.25)  # so that white paint shows
            axes.imshow(paint[numbers], aspect=view.aspect, interpolation="nearest")
    for axes, label in zip(grid[:, 0], ("image", "true mask", "predicted mask"), strict=True):
        axes.set_ylabel(label)
    marks = [
        grid[0, 0].scatter([], [], marker="s", color=colour[:3], edgecolor="black") for colour in paint[1:_MAX_NAMED]
    ]
    names = [name[:_MAX_LETTERS] for name in shown.names[1:_MAX_NAMED]]
    for text in figure.legend(marks, names, loc="outside right upper").get_texts():
        text.set_parse_math(False)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # one for each letter that the font lacks
        figure.savefig(path)
