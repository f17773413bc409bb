"""Unpaired image translation by the recipe of Zhu et al. (2017)."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training import models
from training.cluster import ALONE, Cluster
from training.data.images import domains, inspection
from training.data.images.contrast import Contrast
from training.data.images.feed import FLIP_AXES
from training.data.images.labelled import Item
from training.data.sampler import Sampler
from training.errors import UserError
from training.flags import SplitChoice
from training.recipes.common import example_lists, runtime, study, trainer
from training.recipes.common.schedule import FlatSchedule, adam_scale
from training.recipes.cyclegan import translating
from training.recipes.cyclegan.translating import export, predict, to_bytes, to_floats
from training.run import Run
from training.settings import CycleGan
from zoo.memory import StepSpec
from zoo.models.cyclegan import LEARNING_RATE, ImagePool, adam

__all__ = ["Trainer", "evaluate", "export", "predict"]

_SAMPLES = 3  # of each domain


class Trainer(trainer.Trainer):
    smaller_step = (
        "Try --checkpoint memory or --tile 256, or start a run with a smaller --crop-size or with --precision float16."
    )
    settings: CycleGan

    def __init__(self, settings: CycleGan, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        if settings.model != "cyclegan":
            raise UserError(f"--model must be cyclegan here, not {settings.model!r}. See --filters and --depth.")
        self._data = data = domains.load(settings.data, study.reading(settings, resolved))
        self._crop = _cropper(settings, resolved, data.everything)
        study.require_same(data, data.digest(), resolved, "images")
        self.files = example_lists.contents(data)
        paths = [domains.paths_of(data.train, domain) for domain in domains.DOMAINS]
        count, shape = max(map(len, paths)), (*self._crop.crop_size, 3)

        keras.utils.set_random_seed(settings.seed)
        own = {name: getattr(settings, name) for name in ("filters", "lambda_cycle", "lambda_identity", "pool_size")}
        plain = models.create_model("cyclegan", settings.precision, **own, **settings.model_options())
        plain = runtime.streamed(plain, settings.tile)
        spec = StepSpec(
            input_shape=shape,
            optimizer=runtime.with_loss_scaling(adam(), settings.precision),
            xla=runtime.uses_xla(settings.xla, plain),
            preprocess=lambda pair: [to_floats(batch) for batch in pair],
            raw_batch=lambda count: [runtime.random_pixels(count, shape)] * 2,
            metrics=lambda _, results: plain.report(results),
        )
        asked = settings.batch_size or cluster.size
        resolved = resolved or {
            "batch_size": runtime.batch_size(asked, plain, settings.checkpoint, spec, cluster, count),
            "data_sha256": data.digest(),
            study.SHARES: [None, None],
        }
        super().__init__(plain, spec, settings, resolved, cluster)
        gan, size = self.model, resolved["batch_size"]
        self.variables += [*_pool_variables(gan.pool_a, shape), *_pool_variables(gan.pool_b, shape)]
        self._losses = _held_out_losses(gan, cluster)
        self._pairs = domains.Pairs(paths, self._crop, size, cluster.share, settings.seed, FLIP_AXES[settings.flip])
        self.steps_per_epoch = math.ceil(count / size)
        peak = settings.learning_rate or LEARNING_RATE * adam_scale(size)
        self.schedule = FlatSchedule(peak, LEARNING_RATE, settings.epochs, self.steps_per_epoch)
        self.announce(
            f"Training CycleGAN on {len(paths[0]):,} images of A and {len(paths[1]):,} of B at {shape[0]}×{shape[1]}, "
            f"with {len(data.held_out):,} held out"
        )

    def batches(self, step: int) -> Iterator[Sequence[Any]]:
        return ([pair] for pair in self._pairs.from_step(step))  # inputs, and no targets

    def evaluate(self) -> dict[str, float]:
        return _score(self._losses, self._data.held_out, self._crop, self.cluster)

    def samples(self) -> np.ndarray:
        """A row for each of a few images: real, translated, and translated back. `--direction` comes first."""
        rows = []
        for direction in sorted(translating.DIRECTIONS, key=lambda each: each != self.settings.direction):
            there, back = (translating.generator(self.model, way) for way in (direction, direction[::-1]))
            paths = domains.paths_of(self._data.held_out, direction[0])
            for path in (paths or domains.paths_of(self._data.train, direction[0]))[:_SAMPLES]:
                real = to_floats(self._crop(path)[None])
                fake = there(real, training=False)
                rows.append(np.hstack([to_bytes(image)[0] for image in (real, fake, back(fake, training=False))]))
        return np.vstack(rows)


def evaluate(
    run: Run, settings: CycleGan, model_path: Path, data: str | None, split: SplitChoice | None
) -> dict[str, Any]:
    if split is not None:
        raise UserError("A CycleGAN is scored on its held-out images only. Leave --split out.")
    resolved = run.config().resolved
    if not (held_out := domains.load(data, study.reading(settings, resolved)).held_out):
        raise UserError(f"{data} has no testA or testB, so there is nothing to score.")
    crop, losses = _cropper(settings, resolved, held_out), _held_out_losses(models.of_run(model_path), ALONE)
    return {**_score(losses, held_out, crop, ALONE), "images": len(held_out)}


def _cropper(settings: CycleGan, resolved: dict[str, Any] | None, items: Sequence[Item]) -> domains.Cropper:
    """It is returned once these files are known to be readable."""
    channels = translating.channels(settings, resolved)
    inspection.inspect([item.path for item in items], Contrast(), channels)
    return domains.Cropper(*settings.sizes(), channels)


def _held_out_losses(gan: Any, cluster: Cluster) -> dict[str, Any]:
    """For each domain, a function from a batch to each image's weighted cycle and identity losses."""

    def of(direction: str) -> Any:
        there, back = (translating.generator(gan, way) for way in (direction, direction[::-1]))

        def losses(pixels: Any) -> Any:
            real = to_floats(pixels)
            results = (back(there(real, training=False), training=False), back(real, training=False))
            distances = tf.stack([tf.reduce_mean(tf.abs(image - real), (1, 2, 3)) for image in results], axis=1)
            return gan.lambda_cycle * distances * (1, gan.lambda_identity)

        return cluster.mapped(losses, xla=False)

    return {direction[0]: of(direction) for direction in translating.DIRECTIONS}


def _score(losses: dict[str, Any], files: Sequence[Item], crop: domains.Cropper, cluster: Cluster) -> dict[str, float]:
    """Means over each domain's centre crops, summed over the domains as in training."""
    total = np.zeros(2)
    for domain in domains.DOMAINS:
        paths, own = domains.paths_of(files, domain), np.zeros(2)
        for chosen, new in Sampler(np.zeros(len(paths)), cluster.size, cluster.share).in_order():
            own += losses[domain](np.stack([crop(paths[index]) for index in chosen]))[:new].sum(axis=0)
        total += np.sum(cluster.gather(own.tolist()), axis=0) / max(len(paths), 1)
    return {"test_cycle_loss": float(total[0]), "test_identity_loss": float(total[1])} if files else {}


def _pool_variables(pool: ImagePool, shape: tuple[int, ...]) -> list[Any]:
    """The pool's count and then its images, each with as much of a variable's interface as a snapshot uses."""

    def images() -> np.ndarray:
        empty_places = [np.zeros(shape, np.float32)] * (pool.size - len(pool.images))
        return np.array([*pool.images, *empty_places], np.float32).reshape(pool.size, *shape)

    def assign_count(value: np.ndarray) -> None:
        pool.seen = int(value)

    def assign_images(value: np.ndarray) -> None:
        pool.images = [image.copy() for image in value[: pool.seen]]

    return [
        SimpleNamespace(shape=(), numpy=lambda: np.array(pool.seen), assign=assign_count),
        SimpleNamespace(shape=(pool.size, *shape), numpy=images, assign=assign_images),
    ]
