"""What a run writes for people to read: steps.csv, metrics.csv, the curves, samples and TensorBoard."""

import importlib.util
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from training import figures
from training.errors import UserError
from training.output import print_csv
from training.run import Run, replacing, write_csv, writing

Row = Mapping[str, float]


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
            print_csv([row], file, header=not file.tell())

    def add_samples(self, step: int, picture: np.ndarray) -> None:
        self._run.samples_folder.mkdir(exist_ok=True)
        with replacing(self._run.samples_folder / f"step-{step:07}.jpg") as path:
            Image.fromarray(picture).save(path, quality=92)

    def write_epochs(self, rows: Sequence[Row]) -> None:
        write_csv(rows, self._run.metrics_path, "utf-8")
        with replacing(self._run.curves_path) as path:
            figures.curves(rows, path)
        if self._board is not None:
            with self._board.as_default(step=int(rows[-1]["step"])):
                for name in rows[-1].keys() - figures.NOT_CURVES:
                    tf.summary.scalar(name, rows[-1][name])
            self._board.flush()
