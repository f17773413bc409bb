"""Memory against time, for `zoo compare --plot`."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from training.errors import UserError
from zoo.memory import Row


def check_path(path: Path) -> None:
    """Fail before the measurements, not after them."""
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"--plot takes a file name that ends in .png, .svg or .pdf, not {path}.")
    if not path.parent.is_dir():
        raise UserError(f"There is no folder {path.parent} to write the plot in.")


def draw(policies: Mapping[str, Row], budgets: Mapping[str, Row], title: str) -> Figure:
    figure = Figure(figsize=(7.2, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    if line := _points(budgets):
        axes.plot(*zip(*line.values(), strict=True), marker=".", color="0.55", label="budgets")
    for (name, point), marker in zip(_points(policies).items(), "osD^", strict=False):
        axes.plot(*point, marker, markersize=8, label=f"checkpoint {name}")
    axes.margins(0.1)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set(xlabel="peak memory, MiB", ylabel="step time, s", xlim=(0, None), ylim=(0, None))
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _points(rows: Mapping[str, Row]) -> dict[str, tuple[float, float]]:
    return {name: (r.peak_bytes / 2**20, r.step_seconds) for name, r in rows.items() if r.peak_bytes and r.step_seconds}
