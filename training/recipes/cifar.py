"""CIFAR-10 and CIFAR-100 by the recipe of Huang et al., "Densely Connected Convolutional Networks" (2017)."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import zoo
from training import models
from training.cluster import ALONE, Cluster
from training.data.images.cifar import SHAPE, Record, stacked
from training.data.images.feed import Examples, padded_crops
from training.data.sampler import Sampler
from training.data.splits import Splits
from training.errors import UserError
from training.recipes.common import classifier, runtime, schedule, scores
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.serving import export, predict
from training.run import Config

__all__ = ["Trainer", "evaluate", "export", "predict"]

WEIGHT_DECAY, MOMENTUM, NORM_MOMENTUM = 1e-4, 0.9, 0.9

_MAX_TEST_BATCH = 500  # a larger one is no faster
_CHANNEL_MOMENTS = {  # of the official training sets
    "cifar10": {"mean": [125.3, 123.0, 113.9], "std": [63.0, 62.1, 66.7]},
    "cifar100": {"mean": [129.3, 124.1, 112.4], "std": [68.2, 65.4, 70.4]},
}


class Trainer(classifier.Trainer):
    smaller_step = "Try --checkpoint memory, or start a run with a smaller --batch-size (max finds the largest)."

    def __init__(self, config: Config, data: Splits[Record], cluster: Cluster) -> None:
        settings, resolved, names, count = config.settings, config.resolved, data.train[0].class_names, len(data.train)
        if settings.model not in zoo.list_models():
            raise UserError(
                f"The zoo has no model {settings.model!r}. It has: {', '.join(zoo.list_models())}. "
                "`zoo train images` takes other models too."
            )
        options = {"classifier_activation": None, "norm_momentum": NORM_MOMENTUM, **settings.model_options()}
        options |= {"input_shape": SHAPE, "classes": len(names)}
        plain = models.create_model(settings.model, settings.precision, **options)
        sgd = keras.optimizers.SGD(momentum=MOMENTUM, nesterov=True)
        spec = classifier.step_spec(
            input_shape=SHAPE,
            optimizer=runtime.with_loss_scaling(sgd, settings.precision),
            xla=runtime.replicated(plain, settings, cluster),
            preprocess=Preprocessing.of(resolved or _CHANNEL_MOMENTS[settings.recipe]).standardize,
            raw_batch=lambda count: runtime.random_pixels(count, SHAPE),
            coupled_decay=WEIGHT_DECAY,
        )
        size = resolved.get("batch_size") or runtime.batch_size(settings, plain, spec, cluster, count)
        resolved = resolved or {"batch_size": size, **_CHANNEL_MOMENTS[settings.recipe], "class_names": names}
        super().__init__(plain, spec, config, resolved, cluster)
        self._train, self._sampler = stacked(data.train), Sampler(np.zeros(count), size, cluster.share)
        self.held_out, self.steps_per_epoch = lambda: _in_order(data.held_out, size, cluster), self._sampler.batch_count
        self.schedule = schedule.stepped(size, settings.epochs, self.steps_per_epoch, settings.learning_rate)
        self.announce(f"Training {settings.model} on {count:,} images of {settings.recipe}, {data.describe()}")

    def batches(self, step: int) -> Iterator[Examples]:
        return padded_crops(self._train, self._sampler, self.settings.seed, step, fill=self.resolved["mean"])


def evaluate(config: Config, model_path: Path, records: list[Record], split: str) -> scores.Report:
    infer = classifier.of_run(model_path, Preprocessing.of(config.resolved).standardize)
    results = classifier.results(infer, _in_order(records, config.resolved["batch_size"], ALONE))
    return scores.report(*results, config.resolved["class_names"], "images", split)


def _in_order(records: list[Record], batch_size: int, cluster: Cluster) -> Iterator[Examples]:
    (images, labels), size = stacked(records), min(batch_size, _MAX_TEST_BATCH * cluster.size)
    for chosen, new in Sampler(np.zeros(len(labels)), size, cluster.share).in_order():
        yield Examples(images[chosen], labels[chosen[:new]])
