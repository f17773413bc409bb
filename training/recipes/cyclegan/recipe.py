"""Unpaired image translation by the recipe of Zhu et al. (2017)."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import tensorflow as tf

from training import models
from training.cluster import ALONE, Cluster
from training.data.images import domains, inspection
from training.data.images.feed import FLIP_AXES
from training.data.images.labelled import Item
from training.data.sampler import Sampler
from training.data.splits import Splits
from training.errors import UserError
from training.recipes.common import runtime, schedule, scores, trainer
from training.recipes.cyclegan import translating
from training.recipes.cyclegan.translating import croppers, export, predict, to_bytes, to_floats
from training.run import Config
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

    def __init__(self, config: Config, data: Splits[Item], cluster: Cluster) -> None:
        settings, resolved = cast(CycleGan, config.settings), config.resolved
        if settings.model != "cyclegan":
            raise UserError(f"--model must be cyclegan here, not {settings.model!r}. See --filters and --depth.")
        looks = _inspect(data.everything, settings)
        paths = [domains.paths_of(data.train, domain) for domain in domains.DOMAINS]
        count, shape = max(map(len, paths)), (*settings.sizes()[1], 3)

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
        levels = (inspection.levels_of(own, looks, settings.channels) for own in paths)  # the domains may be unlike
        resolved = resolved or {
            "batch_size": runtime.batch_size(settings, plain, spec, cluster, count, usual=cluster.size),
            "levels": dict(zip(domains.DOMAINS, levels, strict=True)),
        }
        super().__init__(plain, spec, config, resolved, cluster)
        self._data, self._crops = data, croppers(settings, resolved)
        gan, size = self.model, resolved["batch_size"]
        self.variables += [*_pool_variables(gan.pool_a, shape), *_pool_variables(gan.pool_b, shape)]
        self._score = _scorer(gan, self._crops, cluster)
        crops, flip = [*self._crops.values()], FLIP_AXES[settings.flip]
        self._pairs = domains.Pairs(paths, crops, size, cluster.share, settings.seed, flip)
        self.steps_per_epoch = math.ceil(count / size)
        peak = settings.learning_rate or LEARNING_RATE * schedule.adam_scale(size)
        self.schedule = schedule.flat(peak, LEARNING_RATE, settings.epochs, self.steps_per_epoch)
        self.announce(
            f"Training CycleGAN on {len(paths[0]):,} images of A and {len(paths[1]):,} of B at {shape[0]}×{shape[1]}, "
            f"with {len(data.held_out):,} held out"
        )

    def batches(self, step: int) -> Iterator[Sequence[Any]]:
        return ([pair] for pair in self._pairs.from_step(step))  # inputs, and no targets

    def evaluate(self) -> dict[str, float]:
        return self._score(self._data.held_out, self.held_out_split)

    def samples(self) -> np.ndarray:
        """A row for each of a few images: real, translated, and translated back. `--direction` comes first."""
        rows = []
        for direction in sorted(translating.DIRECTIONS, key=lambda each: each != self.settings.direction):
            there, back = (translating.generator(self.model, way) for way in (direction, direction[::-1]))
            paths = domains.paths_of(self._data.held_out, direction[0])
            for path in (paths or domains.paths_of(self._data.train, direction[0]))[:_SAMPLES]:
                real = to_floats(self._crops[direction[0]](path)[None])
                fake = there(real, training=False)
                rows.append(np.hstack([to_bytes(image)[0] for image in (real, fake, back(fake, training=False))]))
        return np.vstack(rows)


def evaluate(config: Config, model_path: Path, items: list[Item], split: str) -> scores.Report:
    _inspect(items, settings := cast(CycleGan, config.settings))
    score = _scorer(models.of_run(model_path), croppers(settings, config.resolved), ALONE)
    return {**score(items, split), "images": len(items)}


def _inspect(items: Sequence[Item], settings: CycleGan) -> inspection.Looks:
    looks = inspection.inspect([item.path for item in items], inspection.UNDECIDED, settings.channels)
    translating.require_three(items[0].path, looks[items[0].path].shape)
    return looks


def _scorer(gan: Any, crops: dict[str, domains.Cropper], cluster: Cluster) -> Callable[..., dict[str, float]]:
    """The weighted losses of some images' centre crops: means over each domain, which are summed as in training."""

    def losses(direction: str, pixels: Any) -> Any:
        there, back = (translating.generator(gan, way) for way in (direction, direction[::-1]))
        real = to_floats(pixels)
        results = (back(there(real, training=False), training=False), back(real, training=False))
        distances = tf.stack([tf.reduce_mean(tf.abs(image - real), (1, 2, 3)) for image in results], axis=1)
        return gan.lambda_cycle * distances * (1, gan.lambda_identity)

    traced = {way[0]: cluster.mapped(functools.partial(losses, way), xla=False) for way in translating.DIRECTIONS}

    def score(files: Sequence[Item], split: str) -> dict[str, float]:
        total = np.zeros(2)
        for domain, crop in crops.items():
            paths, own = domains.paths_of(files, domain), np.zeros(2)
            for chosen, new in Sampler(np.zeros(len(paths)), cluster.size, cluster.share).in_order():
                own += traced[domain](np.stack([crop(paths[index]) for index in chosen]))[:new].sum(axis=0)
            total += np.sum(cluster.gather(own.tolist()), axis=0) / max(len(paths), 1)
        return scores.named({"cycle_loss": float(total[0]), "identity_loss": float(total[1])}, split) if files else {}

    return score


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
