"""What a run writes for people to read: steps.csv, metrics.csv, the curves, samples and TensorBoard."""

import importlib.util
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from training.errors import UserError
from training.run import Run, replacing, writing

Row = Mapping[str, float]

_NOT_CURVES = {"epoch", "step", "seconds"}
_PANELS = 3  # side by side


class History:
    """Writes the record from `step` on. Steps logged after that one will be trained again, and are dropped."""

    def __init__(self, run: Run, step: int, tensorboard: bool) -> None:
        if tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise UserError("--tensorboard needs TensorBoard: pip install 'recompute-zoo[tensorboard]'.")
        self._run = run
        self._board = tf.summary.create_file_writer(str(run.folder / "tensorboard")) if tensorboard else None
        if run.steps_path.exists():
            lines = run.steps_path.read_text().splitlines(keepends=True)
            with replacing(run.steps_path) as path:
                path.write_text("".join(lines[: step + 1]) if step else "")

    def add_step(self, row: Row) -> None:
        with writing(self._run.steps_path), self._run.steps_path.open("a") as file:
            file.write(_line(row) if file.tell() else _header(row) + _line(row))

    def add_samples(self, step: int, picture: np.ndarray) -> None:
        self._run.samples_folder.mkdir(exist_ok=True)
        with replacing(self._run.samples_folder / f"step-{step:07}.jpg") as path:
            Image.fromarray(picture).save(path, quality=92)

    def write_epochs(self, rows: Sequence[Row]) -> None:
        with replacing(self._run.metrics_path) as path:
            path.write_text(_header(rows[0]) + "".join(map(_line, rows)))
        with replacing(self._run.curves_path) as path:
            _curves(rows).savefig(path)
        if self._board is not None:
            with self._board.as_default(step=int(rows[-1]["step"])):
                for name, value in rows[-1].items():
                    if name not in _NOT_CURVES:
                        tf.summary.scalar(name, value)
            self._board.flush()


def _header(row: Row) -> str:
    return ",".join(row) + "\n"


def _line(row: Row) -> str:
    return ",".join(f"{value:.9g}" for value in row.values()) + "\n"  # nine digits identify a float32


def _curves(rows: Sequence[Row]) -> Figure:
    """A panel for each metric, which its test_ counterpart shares."""
    metrics = [name for name in rows[0] if name not in _NOT_CURVES and not name.startswith("test_")]
    lines = math.ceil(len(metrics) / _PANELS)
    figure = Figure(figsize=(4 * min(len(metrics), _PANELS), 3.2 * lines), layout="constrained")
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(lines, min(len(metrics), _PANELS), place)
        for label, name in (("train", metric), ("test", f"test_{metric}")):
            if name in rows[0]:
                axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], marker=".", label=label)
        axes.set(xlabel="epoch", title=metric.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    return figure
