"""`predict` and `export` for any run of an image classifier."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from training import models
from training.cluster import capacity
from training.data.images import finding, inspection, labelled
from training.data.reading import Reading
from training.data.tables import table
from training.errors import UserError
from training.recipes.common import classifier, study
from training.recipes.common.preprocessing import Preprocessing, stretch
from training.run import Config


def predict(config: Config, model_path: Path, inputs: Sequence[str]) -> list[dict[str, Any]]:
    resolved, splits = config.resolved, {row.sha256: row.split for row in config.examples}
    wanted = [each for given in inputs for each in _images(Path(given).expanduser(), study.reading(config.settings))]
    preprocessing, rows, remarks = Preprocessing.of(resolved), [], dict[Path, set[str]]()
    # An image that is larger than every trained shape keeps its size. An open signature avoids a trace for each.
    any_size = [tf.TensorSpec([1, None, None, preprocessing.channel_count], preprocessing.dtype)]
    logits_of = classifier.logits_of(models.of_run(model_path), preprocessing.standardize)
    infer = tf.function(logits_of, input_signature=None if preprocessing.resize else any_size, autograph=False)
    for name, find, others in wanted:
        logits, error, split = None, None, None
        try:
            if name:
                path = find()
                pixels, remarks[path] = preprocessing.read(path)
                split = splits.get(labelled.Item("", path).sha256)
                with capacity.explaining_memory(f"{path} is too large for this device. Crop it, or leave it out."):
                    logits = infer(preprocessing.sized(pixels)[None])[0]
        except UserError as refusal:  # one bad file must not cost the other results
            error = str(refusal)
        rows.append(classifier.prediction({"path": name}, logits, error, resolved["class_names"], split, others))
    inspection.tell(remarks, preprocessing.contrast)
    return rows


def _images(given: Path, reading: Reading) -> list[tuple[str, Callable[[], Path], dict[str, str]]]:
    """For each image of a file, folder or table: its name, a way to find it, and the rest of its row."""
    if not (given.is_file() and (table.is_named_so(given) or given.suffix.lower() == ".txt")):
        return [(str(path), functools.partial(Path, path), {}) for path in finding.find([given])]
    file, finder = table.Table(given, reading.encoding), finding.Finder(given.parent)
    own = {"path": labelled.PATH.called(reading.path)}
    usual = {"path": dataclasses.replace(labelled.PATH, flag=None)}
    rows = file.rows(own if file.has(own) else usual, keep_empty=True)
    return [(row.cells["path"], functools.partial(finder.find, row.cells["path"]), row.others) for row in rows]


def export(config: Config, model_path: Path, target: Path) -> None:
    model, preprocessing = models.of_run(model_path), Preprocessing.of(config.resolved)
    shape = [None, None, None, preprocessing.channel_count]

    def serve(images: Any) -> dict[str, Any]:
        pixels = preprocessing.fit(tf.cast(images, preprocessing.dtype))
        logits = classifier.logits_of(model, preprocessing.standardize)(pixels)
        return classifier.served(logits, config.resolved["class_names"])

    def serve_levels(levels: Any) -> dict[str, Any]:
        return serve(stretch(levels, preprocessing.contrast, preprocessing.channel_count))

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, [tf.TensorSpec(shape, tf.uint8, "images")])
    archive.add_endpoint("serve_levels", serve_levels, [tf.TensorSpec([None] * 4, tf.float32, "levels")])
    archive.write_out(str(target), verbose=False)
