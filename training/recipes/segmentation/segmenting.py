"""`evaluate`, `predict` and `export` for a segmentation run. Each gives masks on the scans' own grids."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from training import figures, models
from training.cluster import capacity
from training.data.images import finding
from training.data.segmentation import cases, masks, scans, survey, volumes
from training.data.segmentation.cases import Case
from training.data.segmentation.legend import IGNORED, Legend
from training.data.segmentation.volumes import Scan
from training.data.tables import table
from training.errors import UserError
from training.output import console
from training.recipes.common.scores import Report
from training.recipes.segmentation import network, scores
from training.recipes.segmentation.preparation import Preparation
from training.run import Config, replacing
from training.settings import Segmentation

_SHOWN_SIDE = 600  # pixels of a case that are kept for the picture


class Segmenter:
    def __init__(self, config: Config, model_path: Path) -> None:
        self.preparation, self.legend = Preparation.of(config.resolved), Legend(**config.resolved["legend"])
        self.model = network.fit_for_a_cpu(models.of_run(model_path))  # on which an export may be served
        self.channels = cast(Segmentation, config.settings).channels
        axes, count = self.preparation.axes, len(self.preparation.intensities)
        self.signature = [tf.TensorSpec([*[None] * axes, count], name="image"), tf.TensorSpec([axes], name="spacing")]
        self.logits = functools.partial(self.preparation.logits, self.model)

        def numbers(image: Any, spacing: Any) -> Any:
            return tf.cast(tf.argmax(self.logits(image, spacing), -1, tf.int32), tf.uint8)

        self._numbers = tf.function(numbers, input_signature=self.signature, autograph=False)  # one trace for any size

    def __call__(self, paths: Sequence[Path]) -> tuple[Scan, np.ndarray]:
        """The scan in these files, and the number of each pixel's class."""
        preparation, path = self.preparation, paths[0]
        scan = scans.read(paths, preparation.axes, self.channels)
        if (count := scan.values.shape[-1]) != len(preparation.intensities):
            raise UserError(f"{path} has {count} channels, and the run's cases have {len(preparation.intensities)}.")
        if preparation.has_spacing and scan.spacing is None:
            console.print(f"Note: {path} has no spacing, so it is taken to have the run's.")
        spacing = np.array(preparation.own_spacing(scan.spacing), np.float32)
        size, most = preparation.size_of(scan.values.shape[:-1], spacing).numpy().tolist(), self.model.input_shape[1:-1]
        if np.prod(size, dtype=float) > volumes.MAX_VALUES or any(b and a > b for a, b in zip(size, most, strict=True)):
            raise UserError(f"{path} has the size {scans.times(size)} at the run's spacing, too large for its model.")
        with capacity.explaining_memory(f"{path} is too large for this device. Crop it, or leave it out."):
            return scan, self._numbers(np.float32(scan.values), spacing).numpy()


def evaluate(config: Config, model_path: Path, chosen: list[Case], split: str) -> Report:
    segment, found, views = Segmenter(config, model_path), [], []
    legend, axes = segment.legend, segment.preparation.axes
    survey.require_known(survey.look_at(chosen, axes, segment.channels, trusts_values=True), legend)
    for case in chosen:
        (scan, predicted), truth = segment(case.images), legend.numbers(masks.read(case.mask, axes))
        found.append(scores.overlaps(truth, predicted, len(legend.names)))
        views.append(_view(scan, truth, predicted))
    report = scores.report(np.array(found), [case.source for case in chosen], legend.names, split)
    console.print(scores.ABSENT)
    dice = [1.0 if row["dice"] is None else row["dice"] for row in report["by_case"]]
    scored = [at for at, row in enumerate(report["by_case"]) if row["dice"] is not None] or [0]
    order = sorted(scored, key=lambda at: -dice[at])
    ranks = {order[len(order) // 2]: "middle", order[-1]: "worst", order[0]: "best"}
    shown = {f"{ranks[at]}: {chosen[at].path.name}, Dice {dice[at]:.3f}": views[at] for at in order if at in ranks}
    return report | {"overlays": figures.Overlays(shown, legend.names, _colours(legend))}


def _view(scan: Scan, truth: np.ndarray, predicted: np.ndarray) -> figures.View:
    """Of a volume, the slice in which most is marked. NIfTI's is axial, as seen from above."""
    parts, spacing = [scan.values, np.where(truth == IGNORED, 0, truth), predicted], scan.spacing or [1.0] * 3
    if truth.ndim == 3:
        order = (0, 1, 2) if scan.affine is None else (2, 1, 0)
        parts, spacing = [np.moveaxis(part, order, (0, 1, 2)) for part in parts], [spacing[axis] for axis in order]
        at = ((parts[1] > 0) | (parts[2] > 0)).sum(axis=(1, 2)).argmax()
        parts = [part[at] if scan.affine is None else part[at, ::-1] for part in parts]
    step = -(-max(parts[1].shape) // _SHOWN_SIDE)
    image, truth, predicted = (part[::step, ::step].copy() for part in parts)
    return figures.View(image if image.shape[-1] == 3 else image[..., 0], truth, predicted, spacing[1] / spacing[2])


def _colours(legend: Legend) -> np.ndarray:
    """Of each class: those of the study's masks, if they have colours."""
    if legend.are_colours:
        return np.array([*map(masks.rgb, legend.codes)])
    return figures.class_colours(len(legend.codes))


def predict(config: Config, model_path: Path, inputs: Sequence[str], out: Path | None) -> list[dict[str, Any]]:
    """Write a mask for each input, under its name. No file is replaced, since it might be a true mask."""
    folder = model_path.parent / "masks" if out is None else out
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder for the masks.")
    count, splits = config.resolved["files_per_case"], {row.sha256: row.split for row in config.examples}
    found = [each for given in inputs for each in _inputs(Path(given).expanduser(), config, count)]
    names = _names({each.files[0]: each.name for each in found if each.files})
    segment, rows = Segmenter(config, model_path), list[dict[str, Any]]()
    indices, palette = segment.legend.indices, np.zeros((256, 3))
    palette[indices.astype(np.uint8)] = _colours(segment.legend)

    def write(files: list[Path]) -> dict[str, Any]:
        if (target := folder / names[files[0]]).exists():
            raise UserError(f"{target} already exists. Remove it, or choose another --out.")
        _, numbers = segment(files)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            masks.write(indices[numbers], palette, files[0], partial)
        return {"mask": str(target), "run_split": splits.get(cases.digest(files))}

    for each in found:
        rows.append(row := {"path": each.given, "mask": None, "error": each.error, "run_split": None})
        try:
            row.update(write(each.files) if each.files else {})
        except UserError as error:  # one bad file must not cost the other results
            row["error"] = str(error)
    return rows


class _Input(NamedTuple):
    given: str
    files: list[Path]
    name: Path = Path()  # of its mask
    error: str | None = None


def _inputs(given: Path, config: Config, count: int) -> Iterator[_Input]:
    """The cases of a file, a folder or a table. `count` is the number of files of one that has several."""

    def found(source: str, path: Path, inside: Path = Path()) -> _Input:
        name, suffix = finding.parted(*cases.by_case([path], count))
        suffix = suffix if suffix.lower() in volumes.NIFTI | volumes.TIFF else ".png"
        return _Input(source, cases.files_of(path, count), inside / (name + suffix))

    if not (given.is_file() and table.is_named_so(given)):
        for path, *_ in cases.by_case(finding.find([given], scans.SUFFIXES), count).values():
            yield found(str(path), path, path.parent.relative_to(given) if given.is_dir() else Path())
        return
    settings, finder = cast(Segmentation, config.settings), finding.Finder(given.parent, scans.SUFFIXES)
    file, own = table.Table(given, settings.encoding), {"image": cases.IMAGE.called(settings.path_column)}
    for row in file.rows(own if file.has(own) else {"image": cases.IMAGE}):
        try:
            yield found(row.cells["image"], finder.find(row.cells["image"]))
        except UserError as error:
            yield _Input(row.cells["image"], [], error=str(error))


def _names(wanted: dict[Path, Path]) -> dict[Path, Path]:
    """Files of one name, such as each patient's scan.nii, keep the folders that tell them apart."""
    if len({*wanted.values()}) == len(wanted):
        return wanted
    root = os.path.commonpath([path.parent.resolve() for path in wanted])
    return {path: path.parent.resolve().relative_to(root) / name.name for path, name in wanted.items()}


def export(config: Config, model_path: Path, target: Path) -> None:
    segment = Segmenter(config, model_path)
    image, spacing = segment.signature
    images = tf.TensorSpec([None, *image.shape], name="images")

    def serve_spaced(images: Any, spacing: Any) -> dict[str, Any]:
        each = tf.TensorSpec([*image.shape[:-1], len(segment.legend.names)])
        logits = tf.map_fn(
            lambda own: segment.logits(own, spacing), images, fn_output_signature=each, parallel_iterations=1
        )
        mask = tf.gather(segment.legend.indices.astype(np.int32), tf.argmax(logits, -1))
        return {"mask": mask, "probabilities": tf.nn.softmax(logits)}

    archive = keras.export.ExportArchive()
    archive.track(segment.model)
    archive.add_endpoint("serve", lambda images: serve_spaced(images, segment.preparation.own_spacing(None)), [images])
    archive.add_endpoint("serve_spaced", serve_spaced, [images, spacing])
    archive.write_out(str(target), verbose=False)
