"""CIFAR-10 and CIFAR-100 by the recipe of Huang et al., "Densely Connected Convolutional Networks" (2017)."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

import zoo
from training import models
from training.cluster import ALONE, Cluster
from training.data.batches import augmented_batch, in_order
from training.data.images import cifar
from training.errors import UserError
from training.output import console
from training.recipes.common import classifier, runtime, serving
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.schedule import StepSchedule
from training.run import Run
from training.settings import Cifar10, Settings

WEIGHT_DECAY, MOMENTUM, NORM_MOMENTUM = 1e-4, 0.9, 0.9

_MAX_TEST_BATCH = 500  # a larger one is no faster
_CHANNEL_MOMENTS = {  # of the official training sets
    "cifar10": {"mean": [125.3, 123.0, 113.9], "std": [63.0, 62.1, 66.7]},
    "cifar100": {"mean": [129.3, 124.1, 112.4], "std": [68.2, 65.4, 70.4]},
}
_SMALLER_STEP = "Try --checkpoint memory, or start a run with a smaller --batch-size (max finds the largest that fits)."


class Trainer:
    def __init__(self, settings: Settings, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        assert isinstance(settings, Cifar10)
        self._seed, self._cluster = settings.seed, cluster
        self._data = data = cifar.load(settings.recipe, settings.data)
        runtime.require_same_data(resolved, data, "images")
        xla = runtime.trains_with_xla(settings, cluster)

        with runtime.explaining_memory(runtime.FREE_THE_DEVICE):
            plain, step = _model(settings, data), runtime.Step(cifar.SHAPE, _optimizer(settings), xla, cluster)
            runtime.synchronize(plain, settings, cluster)
            self.resolved = resolved or {
                "batch_size": runtime.batch_size(
                    settings.batch_size, plain, settings.checkpoint, step, len(data.train.labels)
                ),
                "class_names": data.class_names,
                **_CHANNEL_MOMENTS[settings.recipe],
                "data_sha256": data.digest(),
            }
            batch_size, standardize = self.resolved["batch_size"], _preprocessing(self.resolved).standardize
            self.model = runtime.with_policy(plain, settings.checkpoint, batch_size, step)
            optimizer = _optimizer(settings)
            self._update = classifier.training_step(
                self.model, standardize, optimizer, xla=xla, coupled_decay=WEIGHT_DECAY, cluster=cluster
            )
        self._infer = classifier.inference(self.model, standardize, xla, cluster)
        self.variables: Sequence[Any] = [*self.model.variables, *optimizer.variables]  # `weights` lacks dropout's seeds
        self.files: dict[str, str] = {}
        self.steps_per_epoch, self.heaviest_step = math.ceil(len(data.train.labels) / batch_size), 0
        self._schedule = StepSchedule.scaled(batch_size, settings.epochs, self.steps_per_epoch, settings.learning_rate)
        console.print(
            f"Training {settings.model} on {len(data.train.labels):,} images of {settings.recipe}: "
            f"batch {batch_size}, {self.steps_per_epoch} steps an epoch, "
            f"{runtime.summary(settings, xla, cluster, batch_size)}.\n{self._schedule}"
        )

    def train_step(self, step: int) -> dict[str, float]:
        with runtime.explaining_memory(_SMALLER_STEP):
            size, fill = self.resolved["batch_size"], self.resolved["mean"]
            batch = augmented_batch(self._data.train, size, self._seed, step, fill, self._cluster.share)
            return self._update([batch], self._schedule(step))

    def evaluate(self) -> dict[str, float]:
        with runtime.explaining_memory(_SMALLER_STEP):
            return classifier.score(
                self._infer, _test_batches(self._data, self.resolved, self._cluster), self._cluster
            ).metrics()


def evaluate(run: Run, data: str | None) -> dict[str, Any]:
    config = run.config()
    batches = _test_batches(cifar.load(config.settings.recipe, data), config.resolved)
    with runtime.explaining_memory(runtime.FREE_THE_DEVICE):
        infer = classifier.inference(runtime.load_model(run), _preprocessing(config.resolved).standardize)
        return classifier.score(infer, batches).report(config.resolved["class_names"])


def predict(run: Run, inputs: Sequence[str]) -> list[dict[str, Any]]:
    resolved = run.config().resolved
    return serving.predict(runtime.load_model(run), _preprocessing(resolved), resolved["class_names"], inputs)


def export(run: Run, target: Path) -> None:
    resolved = run.config().resolved
    serving.export(runtime.load_model(run), _preprocessing(resolved), resolved["class_names"], target)


def _model(settings: Settings, data: cifar.Cifar) -> keras.Model:
    keras.utils.set_random_seed(settings.seed)
    if settings.model not in zoo.list_models():
        raise UserError(
            f"The zoo has no model {settings.model!r}. It has: {', '.join(zoo.list_models())}. "
            "`zoo train images` takes other models too."
        )
    return models.create_model(
        settings.model,
        settings.precision,
        input_shape=cifar.SHAPE,
        classes=len(data.class_names),
        classifier_activation=None,
        norm_momentum=NORM_MOMENTUM,
        **settings.model_options(),
    )


def _optimizer(settings: Settings) -> keras.Optimizer:
    return runtime.with_loss_scaling(keras.optimizers.SGD(momentum=MOMENTUM, nesterov=True), settings.precision)


def _preprocessing(resolved: dict[str, Any]) -> Preprocessing:
    return Preprocessing(resolved["mean"], resolved["std"], shapes=[list(cifar.SHAPE[:2])])


def _test_batches(data: cifar.Cifar, resolved: dict[str, Any], cluster: Cluster = ALONE) -> classifier.Batches:
    return in_order(data.test, min(resolved["batch_size"], _MAX_TEST_BATCH * cluster.size), cluster.share)
