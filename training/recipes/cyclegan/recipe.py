"""Unpaired image translation by the recipe of Zhu et al. (2017)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training import models
from training.cluster import ALONE, Cluster
from training.data.batches import FLIP_AXES
from training.data.images import domains, validation
from training.errors import UserError
from training.output import console
from training.recipes.common import runtime
from training.recipes.common.schedule import FlatSchedule, adam_scale
from training.recipes.common.update import Update
from training.recipes.cyclegan import translating
from training.recipes.cyclegan.translating import export, predict, to_bytes, to_floats
from training.run import Run
from training.settings import CycleGan, Settings
from zoo.models.cyclegan.image_pool import ImagePool
from zoo.models.cyclegan.model import LEARNING_RATE, adam

__all__ = ["Trainer", "evaluate", "export", "predict"]

_SAMPLES = 3  # of each domain
_SMALLER_STEP = "Try --checkpoint memory, or start a run with a smaller --crop-size or with --precision float16."


class Trainer:
    def __init__(self, settings: Settings, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        assert isinstance(settings, CycleGan)
        if settings.model != "cyclegan":
            raise UserError(f"--model must be cyclegan here, not {settings.model!r}. See --filters and --depth.")
        self._settings, self._cluster, self._data = settings, cluster, (data := domains.load(settings.data))
        runtime.require_same_data(resolved, data, "images")
        paths = [domains.paths_of(data.train, domain) for domain in domains.DOMAINS]
        count, xla = max(map(len, paths)), runtime.uses_xla(settings.xla)
        self._crop = domains.Cropper(*settings.sizes())
        shape = (*self._crop.crop_size, 3)

        keras.utils.set_random_seed(settings.seed)
        with runtime.explaining_memory(runtime.FREE_THE_DEVICE):
            own = ("filters", "lambda_cycle", "lambda_identity", "pool_size")
            options = {name: getattr(settings, name) for name in own} | settings.model_options()
            plain = models.create_model("cyclegan", settings.precision, **options)
            step = runtime.Step(shape, runtime.with_loss_scaling(adam(), settings.precision), xla, cluster)
            self.resolved = resolved or {
                "batch_size": runtime.batch_size(
                    settings.batch_size or cluster.size, plain, settings.checkpoint, step, count
                ),
                "data_sha256": data.digest(),
            }
            batch_size = self.resolved["batch_size"]
            self.model = gan = runtime.with_policy(plain, settings.checkpoint, batch_size, step)
            optimizer = runtime.with_loss_scaling(adam(), settings.precision)

            def gradients(*batches: Any) -> tuple[list[Any], dict[str, Any]]:
                found, results = gan.gradients([to_floats(batch) for batch in batches], optimizer.scale_loss, xla)
                return found, gan.report(results)

            self._update = Update(gan, optimizer, gradients, cluster, xla=False)  # it compiles its own turns
        self._losses = _held_out_losses(gan, cluster)
        pools = [part for pool in (gan.pool_a, gan.pool_b) for part in (_Seen(pool), _Images(pool, shape))]
        self.variables: Sequence[Any] = [*gan.variables, *optimizer.variables, *pools]
        self.files: dict[str, str] = {}
        self.steps_per_epoch, self.heaviest_step = math.ceil(count / batch_size), 0
        peak = settings.learning_rate or LEARNING_RATE * adam_scale(batch_size)
        self._schedule = FlatSchedule(peak, LEARNING_RATE, settings.epochs, self.steps_per_epoch)
        self._pairs = domains.Pairs(
            paths, self._crop, batch_size, cluster.share, settings.seed, FLIP_AXES[settings.flip]
        )
        self._batches: Iterator[list[np.ndarray]] = iter(())
        self._next_step = -1
        console.print(
            f"Training CycleGAN on {len(paths[0]):,} images of A and {len(paths[1]):,} of B at {shape[0]}×{shape[1]}, "
            f"with {len(data.held_out):,} held out: batch {batch_size}, {self.steps_per_epoch} steps an epoch, "
            f"{runtime.summary(settings, xla, cluster, batch_size)}.\n{self._schedule}"
        )

    def train_step(self, step: int) -> dict[str, float]:
        if step != self._next_step:  # otherwise the reading ahead goes on
            self._batches = self._pairs.from_step(step)
        self._next_step = step + 1
        with runtime.explaining_memory(_SMALLER_STEP):
            return self._update([next(self._batches)], self._schedule(step))

    def evaluate(self) -> dict[str, float]:
        with runtime.explaining_memory(_SMALLER_STEP):
            return _score(self._losses, self._data.held_out, self._crop, self._cluster)

    def samples(self) -> np.ndarray:
        """A row for each of a few images: real, translated, and translated back. `--direction` comes first."""
        rows = []
        for direction in sorted(translating.DIRECTIONS, key=lambda each: each != self._settings.direction):
            there, back = (translating.generator(self.model, way) for way in (direction, direction[::-1]))
            paths = domains.paths_of(self._data.held_out, direction[0])
            for path in (paths or domains.paths_of(self._data.train, direction[0]))[:_SAMPLES]:
                real = to_floats(self._crop(path)[None])
                fake = there(real, training=False)
                rows.append(np.hstack([to_bytes(image)[0] for image in (real, fake, back(fake, training=False))]))
        return np.vstack(rows)


def evaluate(run: Run, data: str | None) -> dict[str, Any]:
    settings = run.config().settings
    assert isinstance(settings, CycleGan)
    if not (held_out := domains.load(data).held_out):
        raise UserError(f"{data} has no testA or testB, so there is nothing to score.")
    with runtime.explaining_memory(runtime.FREE_THE_DEVICE):
        losses = _held_out_losses(runtime.load_model(run), ALONE)
        return {**_score(losses, held_out, domains.Cropper(*settings.sizes()), ALONE), "images": len(held_out)}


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


def _score(
    losses: dict[str, Any], files: Sequence[validation.File], crop: domains.Cropper, cluster: Cluster
) -> dict[str, float]:
    """Means over each domain's centre crops, summed over the domains as in training."""
    total = np.zeros(2)
    for domain in domains.DOMAINS:
        paths, own = domains.paths_of(files, domain), np.zeros(2)
        for start in range(0, len(paths), cluster.size):
            batch = paths[start : start + cluster.size]
            pixels = np.stack([crop(batch[row]) for row in cluster.share.rows(len(batch))])
            own += losses[domain](pixels)[: cluster.share.new(len(batch), len(batch))].sum(axis=0)
        total += np.sum(cluster.gather(own.tolist()), axis=0) / max(len(paths), 1)
    return {"test_cycle_loss": float(total[0]), "test_identity_loss": float(total[1])} if files else {}


class _Seen:
    """A pool's count, as a snapshot sees a variable."""

    shape = ()

    def __init__(self, pool: ImagePool) -> None:
        self._pool = pool

    def numpy(self) -> np.ndarray:
        return np.array(self._pool.seen)

    def assign(self, value: np.ndarray) -> None:
        self._pool.seen = int(value)


class _Images:
    """Likewise its images, with zeros in the places that are still empty. The count must be assigned first."""

    def __init__(self, pool: ImagePool, shape: tuple[int, ...]) -> None:
        self._pool, self.shape = pool, (pool.size, *shape)

    def numpy(self) -> np.ndarray:
        images = np.zeros(self.shape, np.float32)
        for place, image in enumerate(self._pool.images):
            images[place] = image
        return images

    def assign(self, value: np.ndarray) -> None:
        self._pool.images = [image.copy() for image in value[: self._pool.seen]]
