"""`predict` and `export` for any run of an image classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from training import models
from training.cluster import capacity
from training.data.images import images
from training.errors import UserError
from training.recipes.common import classifier
from training.recipes.common.preprocessing import Preprocessing
from training.run import Run
from training.settings import Settings


def predict(run: Run, _settings: Settings, inputs: Sequence[str]) -> list[dict[str, Any]]:
    model, resolved = models.of_run(run), run.config().resolved
    preprocessing, class_names = Preprocessing.of(resolved), resolved["class_names"]
    # An image that is larger than every trained shape keeps its size. An open signature avoids a trace for each.
    signature = None if preprocessing.resize else [tf.TensorSpec([1, None, None, 3], tf.uint8)]
    logits, rows = classifier.logits_of(model, preprocessing.standardize), []
    infer = tf.function(logits, input_signature=signature, autograph=False)
    for path in images.find([Path(given).expanduser() for given in inputs]):
        row: dict[str, Any] = {"path": str(path), "label": None, "probability": None, "error": None}
        try:
            with capacity.explaining_memory(f"{path} is too large for this device. Crop it, or leave it out."):
                probabilities = tf.nn.softmax(infer(preprocessing.load(path)[None]))[0].numpy()
            row.update(label=class_names[probabilities.argmax()], probability=float(probabilities.max()))
        except UserError as error:  # one bad file must not cost the other results
            row["error"] = str(error)
        rows.append(row)
    return rows


def export(run: Run, _settings: Settings, target: Path) -> None:
    model, resolved = models.of_run(run), run.config().resolved
    preprocessing, class_names = Preprocessing.of(resolved), resolved["class_names"]

    def serve(images: Any) -> dict[str, Any]:
        logits = classifier.logits_of(model, preprocessing.standardize)(preprocessing.fit(images))
        return {"label": tf.gather(list(class_names), tf.argmax(logits, -1)), "probabilities": tf.nn.softmax(logits)}

    def serve_levels(levels: Any) -> dict[str, Any]:
        return serve(tf.ensure_shape(preprocessing.stretch(levels), [None, None, None, 3]))

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, [tf.TensorSpec([None, None, None, 3], tf.uint8, "images")])
    archive.add_endpoint("serve_levels", serve_levels, [tf.TensorSpec([None] * 4, tf.float32, "levels")])
    archive.write_out(str(target), verbose=False)
