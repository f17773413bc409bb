"""Training on whole images and volumes, with their masks."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import tensorflow as tf

from training.cluster import Cluster
from training.data.segmentation import cases, survey, volumes
from training.data.segmentation.cases import Case
from training.data.segmentation.legend import Legend
from training.data.segmentation.scans import times
from training.data.splits import Splits
from training.errors import UserError
from training.recipes.common import runtime, schedule, trainer
from training.recipes.common.scores import named
from training.recipes.segmentation import augmentation, choices, feed, loss, network, scores
from training.recipes.segmentation.preparation import Preparation
from training.recipes.segmentation.segmenting import evaluate, export, predict
from training.run import Config
from training.settings import Segmentation
from zoo.memory import devices
from zoo.training_step import inferred

__all__ = ["Trainer", "evaluate", "export", "predict"]


class Trainer(trainer.Trainer):
    smaller_step = (
        "Try --checkpoint memory, with --tile 64 for volumes or --tile 512 for images; "
        "or start a run with --precision float16, a smaller --batch-size or --filters, or a larger --spacing."
    )
    settings: Segmentation

    def __init__(self, config: Config, data: Splits[Case], cluster: Cluster) -> None:
        settings, about = cast(Segmentation, config.settings), cases.described(config.settings.data)
        masks_sha256 = cases.digest(case.mask for case in data.everything)
        if config.resolved and config.resolved["masks_sha256"] != masks_sha256:
            raise UserError("Some masks have changed since the run began. Give --data the original ones.")
        axes = 3 if volumes.is_volume(data.train[0].mask) else 2
        looks = survey.look_at(data.everything, axes, settings.channels, trusts_values=bool(about.labels))
        resolved = dict(config.resolved) or choices.of_data(settings, data, looks, about)
        legend, channels = Legend(**resolved["legend"]), len(resolved["intensities"])
        survey.require_known(looks, legend)

        plain = network.create(settings, axes, channels, resolved["shares"], resolved["depth"])
        plain = plain if devices.has_gpu() else network.fit_for_a_cpu(plain)
        if not config.resolved:
            used = [*data.train, *data.held_out]
            sizes = feed.sizes([looks[case] for case in used], Preparation.of(resolved))
            resolved |= choices.shapes_for(plain, settings.model, used, sizes)
        preparation = Preparation.of(resolved)
        optimizer, xla = runtime.adamw(settings.precision), runtime.replicated(plain, settings, cluster)
        shape = (*preparation.shapes[-1], channels)
        spec = loss.step_spec(
            shape, resolved["frequencies"], optimizer=optimizer, xla=xla, accumulate=settings.accumulate
        )
        plain = runtime.streamed(plain, settings.tile)
        if not config.resolved:
            usual = min(choices.usual_batch(shape[:-1]) * cluster.size, len(data.train))
            size = runtime.batch_size(settings, plain, spec, cluster, len(data.train), usual)
            rate = choices.learning_rate(settings, min(size * settings.accumulate, len(data.train)))
            resolved |= {"batch_size": size, "learning_rate": rate, "masks_sha256": masks_sha256}
            resolved["files_per_case"] = cases.files_per_case(about)

        self._train, self._held_out = (
            feed.Feed(own, looks, preparation, legend, settings.channels, resolved["batch_size"], cluster.share)
            for own in (data.train, data.held_out)
        )
        sampler = self._train.sampler
        spec = dataclasses.replace(spec, accumulate=min(settings.accumulate, sampler.batch_count))
        super().__init__(plain, spec, config, resolved, cluster)
        self.steps_per_epoch = math.ceil(sampler.batch_count / spec.accumulate)
        self.heaviest_step = sampler.heaviest(settings.seed, self._train.pixels) // spec.accumulate
        self.schedule = schedule.cosine(resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        spacing = f" at {times(preparation.spacing)} mm" * preparation.has_spacing
        self.announce(
            f"Training {settings.model} on {len(data.train):,} {'volumes' if axes == 3 else 'images'}{spacing}, "
            f"normalised as {' and '.join(dict.fromkeys(resolved['modalities']))}, {data.describe()}. "
            f"The classes are {', '.join(legend.names)}",
            f"padded to {' or '.join(map(times, preparation.shapes))}",
        )

    def batches(self, step: int) -> Iterator[feed.Pair]:
        augment = augmentation.USUAL if self.settings.augment is None else self.settings.augment
        return self._train.from_step(self.settings.seed, step, self.spec.accumulate, augment)

    def evaluate(self) -> dict[str, float]:
        """At the run's spacing. `zoo evaluate` scores each case on its own grid."""
        own = [row for pair, new in self._held_out.in_order() for row in self._score(pair)[:new].tolist()]
        rows = np.array([row for each in self.cluster.gather(own) for row in each])
        dice, _ = scores.dice_and_iou(rows[:, 1:].reshape(len(rows), 3, -1))
        mean = scores.mean(dice)
        return named({"loss": float(rows[:, 0].mean()), "dice": 1.0 if mean is None else mean}, self.held_out_split)

    @functools.cached_property
    def _score(self) -> Any:
        def row_for_each(pair: Any) -> Any:
            inputs, labels = pair
            logits = inferred(self.model, inputs)
            overlaps = tf.reshape(loss.overlaps(labels, logits), [-1, 3 * logits.shape[-1]])
            return tf.concat([self.spec.loss(labels, logits)[:, None], overlaps], axis=1)

        return self.cluster.mapped(row_for_each, bool(self.spec.xla))
