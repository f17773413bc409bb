"""CIFAR-10 and CIFAR-100 by the recipe of Huang et al., "Densely Connected Convolutional Networks" (2017)."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import zoo
from training import runtime
from training.data import cifar, images
from training.data.batches import augmented_batch, in_order
from training.errors import UserError
from training.output import console
from training.recipes import classifier
from training.recipes.schedule import StepSchedule
from training.run import Run
from training.settings import Settings

WEIGHT_DECAY, MOMENTUM, NORM_MOMENTUM = 1e-4, 0.9, 0.9

_MAX_TEST_BATCH = 500  # a larger one is no faster
_CHANNEL_MOMENTS = {  # of the official training sets
    "cifar10": {"mean": [125.3, 123.0, 113.9], "std": [63.0, 62.1, 66.7]},
    "cifar100": {"mean": [129.3, 124.1, 112.4], "std": [68.2, 65.4, 70.4]},
}
_SMALLER_STEP = "Try --checkpoint memory, or start a run with a smaller --batch-size (max finds the largest that fits)."
_FREE_THE_DEVICE = "Stop other work on the device, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."


class Trainer:
    def __init__(self, settings: Settings, resolved: dict[str, Any] | None) -> None:
        self._seed = settings.seed
        self._data = data = cifar.load(settings.recipe, settings.data)
        if resolved is not None and resolved["data_sha256"] != data.digest():
            raise UserError("These are not the images that the run was started on. Give --data the original ones.")
        xla = runtime.uses_xla(settings.xla)
        self.resolved = resolved or {
            "batch_size": _batch_size(settings, data, xla),
            "class_names": data.class_names,
            **_CHANNEL_MOMENTS[settings.recipe],
            "data_sha256": data.digest(),
        }
        batch_size = self.resolved["batch_size"]
        self.steps_per_epoch = math.ceil(len(data.train.labels) / batch_size)
        self._schedule = StepSchedule.scaled(batch_size, settings.epochs, self.steps_per_epoch, settings.learning_rate)

        standardize = functools.partial(_standardize, self.resolved)
        with runtime.explaining_memory(_FREE_THE_DEVICE):
            self.model, optimizer = _model_and_optimizer(settings, data)
            self._update = classifier.training_step(self.model, standardize, optimizer, WEIGHT_DECAY, xla)
        self._evaluate = classifier.evaluation(self.model, standardize, xla)
        self.variables: Sequence[Any] = [*self.model.variables, *optimizer.variables]  # `weights` lacks dropout's seeds
        console.print(
            f"Training {settings.model} on {len(data.train.labels):,} images of {settings.recipe}: "
            f"batch {batch_size}, {self.steps_per_epoch} steps an epoch, checkpoint {settings.checkpoint}, "
            f"{settings.precision}, XLA {'on' if xla else 'off'}.\n{self._schedule}"
        )

    def train_step(self, step: int) -> dict[str, float]:
        with runtime.explaining_memory(_SMALLER_STEP):
            batch = augmented_batch(
                self._data.train, self.resolved["batch_size"], self._seed, step, fill=self.resolved["mean"]
            )
            return self._update(*batch, self._schedule(step))

    def evaluate(self) -> dict[str, float]:
        with runtime.explaining_memory(_SMALLER_STEP):
            return self._evaluate(in_order(self._data.test, min(self.resolved["batch_size"], _MAX_TEST_BATCH)))


def evaluate(run: Run, data: str | None) -> dict[str, float]:
    config = run.config()
    test = cifar.load(config.settings.recipe, data).test
    with runtime.explaining_memory(_FREE_THE_DEVICE):
        standardize = functools.partial(_standardize, config.resolved)
        score = classifier.evaluation(runtime.load_model(run), standardize, xla=False)
        metrics = score(in_order(test, min(config.resolved["batch_size"], _MAX_TEST_BATCH)))
    return {**metrics, "images": len(test.labels)}


def predict(run: Run, inputs: Sequence[Path]) -> list[dict[str, Any]]:
    paths, rows = images.find(inputs), []
    with runtime.explaining_memory(_FREE_THE_DEVICE):
        serve = _serving(runtime.load_model(run), run.config().resolved)
        for path in paths:
            row: dict[str, Any] = {"path": str(path), "label": None, "probability": None, "error": None}
            try:
                result = serve(images.read(path)[None])
                row["label"] = result["label"].numpy()[0].decode()
                row["probability"] = float(result["probabilities"].numpy().max())
            except UserError as error:  # one bad file must not cost the other results
                row["error"] = str(error)
            rows.append(row)
    return rows


def export(run: Run, target: Path) -> None:
    model = runtime.load_model(run)
    serve = _serving(model, run.config().resolved)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve.python_function, serve.input_signature)
    archive.write_out(str(target), verbose=False)


def _model_and_optimizer(settings: Settings, data: cifar.Cifar) -> tuple[keras.Model, keras.Optimizer]:
    keras.utils.set_random_seed(settings.seed)
    model = runtime.create_model(
        settings.model,
        settings.precision,
        input_shape=cifar.SHAPE,
        classes=len(data.class_names),
        classifier_activation=None,
        norm_momentum=NORM_MOMENTUM,
        checkpoint=settings.checkpoint,
        **settings.model_options(),
    )
    optimizer = keras.optimizers.SGD(momentum=MOMENTUM, nesterov=True)
    return model, runtime.with_loss_scaling(optimizer, settings.precision)


def _batch_size(settings: Settings, data: cifar.Cifar, xla: bool) -> int:
    size = settings.batch_size
    if size == "max":
        console.print("Searching for the largest batch that fits.")
        model, optimizer = _model_and_optimizer(settings, data)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        report = zoo.max_batch_size(model, optimizer=optimizer, loss=loss, xla=xla)
        if not report.batch_size:
            raise UserError(str(report))
        size = report.batch_size
    if size > len(data.train.labels):
        console.print(f"A batch of {size} exceeds the training set, so the batch is the whole set.")
    return min(size, len(data.train.labels))


def _standardize(resolved: dict[str, Any], pixels: Any) -> Any:
    return (tf.cast(pixels, tf.float32) - resolved["mean"]) / resolved["std"]


def _serving(model: keras.Model, resolved: dict[str, Any]) -> Any:
    """Raw RGB images of any size to class names and probabilities, for both `predict` and `export`."""

    @tf.function(input_signature=[tf.TensorSpec([None, None, None, 3], tf.uint8, "images")], autograph=False)
    def serve(images: Any) -> dict[str, Any]:
        resized = tf.image.resize(images, cifar.SHAPE[:2], antialias=True)
        logits = model(_standardize(resolved, resized), training=False)
        label = tf.gather(resolved["class_names"], tf.argmax(logits, axis=-1))
        return {"label": label, "probabilities": tf.nn.softmax(logits)}

    return serve
