"""CIFAR-10 and CIFAR-100 by the recipe of Huang et al., "Densely Connected Convolutional Networks" (2017)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

import zoo
from training import models
from training.cluster import ALONE, Cluster
from training.data.images import cifar
from training.data.images.feed import ArrayFeed, Examples
from training.errors import UserError
from training.flags import SplitChoice
from training.recipes.common import classifier, held_out, runtime, study, trainer
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.schedule import StepSchedule
from training.recipes.common.scores import Report
from training.recipes.common.serving import export, predict
from training.run import Run
from training.settings import Cifar10, Settings

__all__ = ["Trainer", "evaluate", "export", "predict"]

WEIGHT_DECAY, MOMENTUM, NORM_MOMENTUM = 1e-4, 0.9, 0.9

_MAX_TEST_BATCH = 500  # a larger one is no faster
_CHANNEL_MOMENTS = {  # of the official training sets
    "cifar10": {"mean": [125.3, 123.0, 113.9], "std": [63.0, 62.1, 66.7]},
    "cifar100": {"mean": [129.3, 124.1, 112.4], "std": [68.2, 65.4, 70.4]},
}


class Trainer(trainer.Trainer):
    smaller_step = "Try --checkpoint memory, or start a run with a smaller --batch-size (max finds the largest)."

    def __init__(self, settings: Cifar10, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        data = cifar.load(settings.recipe, settings.data)
        own = study.begin(data.records(), data.class_names, settings, resolved, lambda _: data.digest(), "images")
        self.files, self.validates = own.files, bool(own.data.validation)
        plain, count, moments = _model(settings, data), len(own.data.train), _CHANNEL_MOMENTS[settings.recipe]
        runtime.synchronize(plain, settings, cluster)
        sgd = keras.optimizers.SGD(momentum=MOMENTUM, nesterov=True)
        spec = classifier.step_spec(
            input_shape=cifar.SHAPE,
            optimizer=runtime.with_loss_scaling(sgd, settings.precision),
            xla=runtime.trains_with_xla(settings, plain, cluster),
            preprocess=Preprocessing.of(resolved or moments).standardize,
            raw_batch=lambda count: runtime.random_pixels(count, cifar.SHAPE),
            coupled_decay=WEIGHT_DECAY,
        )
        resolved = resolved or {
            "batch_size": runtime.batch_size(settings.batch_size, plain, settings.checkpoint, spec, cluster, count),
            **moments,
            "read_channels": None,
            **own.resolved,
        }
        super().__init__(plain, spec, settings, resolved, cluster)
        size = resolved["batch_size"]
        self._train = ArrayFeed(data.chosen(own.data.train), size, cluster.share)
        self._held_out = _test_feed(data.chosen(own.data.held_out), size, cluster)
        self._infer = classifier.inference(self.model, spec.preprocess, bool(spec.xla), cluster)
        self.steps_per_epoch = self._train.sampler.batch_count
        self.schedule = StepSchedule.scaled(size, settings.epochs, self.steps_per_epoch, settings.learning_rate)
        self.announce(f"Training {settings.model} on {count:,} images of {settings.recipe}, {own.data.describe()}")

    def batches(self, step: int) -> Iterator[Examples]:
        return self._train.from_step(self.settings.seed, step, fill=self.resolved["mean"])

    def evaluate(self) -> dict[str, float]:
        return classifier.score(self._infer, self._held_out.in_order(), self.cluster).metrics()


def evaluate(run: Run, settings: Cifar10, model_path: Path, data: str | None, split: SplitChoice | None) -> Report:
    resolved, arrays = run.config().resolved, cifar.load(settings.recipe, data)
    name, records = held_out.to_score(run, data, arrays.records(), split, lambda _: arrays.digest(), "images")
    batches = _test_feed(arrays.chosen(records), resolved["batch_size"]).in_order()
    model, standardize = models.of_run(model_path), Preprocessing.of(resolved).standardize
    return classifier.report(model, standardize, batches, resolved["class_names"], "images") | {"split": name}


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


def _test_feed(examples: Examples, batch_size: int, cluster: Cluster = ALONE) -> ArrayFeed:
    return ArrayFeed(examples, min(batch_size, _MAX_TEST_BATCH * cluster.size), cluster.share)
