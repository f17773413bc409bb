"""Training and fine-tuning on the user's own images, of any size."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from training import models
from training.cluster import ALONE, Cluster
from training.data.images import labelled, validation
from training.data.images.contrast import Contrast
from training.data.images.feed import Examples, FileFeed
from training.data.labels import require_known
from training.recipes.common import classifier, runtime, trainer
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.schedule import CosineSchedule
from training.recipes.common.serving import export, predict
from training.recipes.images import image_setup
from training.run import Run
from training.settings import Images

__all__ = ["Trainer", "evaluate", "export", "predict"]


class Trainer(trainer.Trainer):
    smaller_step = (
        "Try --checkpoint memory, or --tile 512 for large images; "
        "or start a run with a smaller --batch-size (--accumulate makes up for it) or --image-size."
    )

    def __init__(self, settings: Images, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        contrast = Preprocessing.of(resolved).contrast if resolved else Contrast(settings.levels)
        listing = labelled.load(settings.data, settings.path_column, settings.label_column)
        data = validation.prepare(listing, contrast, settings.validation, settings.seed)
        runtime.require_same_data(resolved, data, "images")
        plain, spec, resolved = image_setup.prepare(settings, data, resolved, cluster)
        self._train, self._held_out = (_feed(files, resolved, cluster) for files in (data.train, data.held_out))
        sampler, self._flip = self._train.sampler, settings.flip
        spec = dataclasses.replace(spec, accumulate=min(settings.accumulate, sampler.batch_count))
        super().__init__(plain, spec, settings, resolved, cluster)
        self._infer = classifier.inference(self.model, spec.preprocess, bool(spec.xla), cluster)
        self.steps_per_epoch = math.ceil(sampler.batch_count / spec.accumulate)
        self.heaviest_step = sampler.heaviest(settings.seed, self._train.pixels) // spec.accumulate
        self.schedule = CosineSchedule(resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        sizes = ", ".join(f"{height}×{width}" for height, width in resolved["shapes"])
        self.announce(
            f"Training {settings.model} on {len(data.train):,} images of {len(data.class_names)} classes "
            f"at {sizes}, with {len(data.held_out):,} held out"
        )

    def batches(self, step: int) -> Iterator[Examples]:
        return self._train.from_step(self.settings.seed, step, self._flip, self.spec.accumulate)

    def evaluate(self) -> dict[str, float]:
        return classifier.score(self._infer, self._held_out.in_order(), self.cluster).metrics()


def evaluate(run: Run, settings: Images, data: str | None) -> dict[str, Any]:
    """Score the held-out part of the run's data wherever it lies, and all of other data that has no split."""
    resolved = run.config().resolved
    listing, preprocessing = (
        labelled.load(data, settings.path_column, settings.label_column),
        Preprocessing.of(resolved),
    )
    items = listing.held_out or listing.train
    require_known((item.label for item in items), resolved["class_names"], "images")
    files = validation.inspect(items, preprocessing.contrast)
    if not listing.held_out:
        again = validation.split(files, settings.validation, settings.seed)
        files = runtime.held_out_again(files, again, run.config(), data, "images")
    infer = classifier.inference(models.of_run(run), preprocessing.standardize)
    return classifier.score(infer, _feed(files, resolved).in_order()).report(resolved["class_names"])


def _feed(files: Sequence[validation.File], resolved: dict[str, Any], cluster: Cluster = ALONE) -> FileFeed:
    preprocessing = Preprocessing.of(resolved)
    numbers = {name: number for number, name in enumerate(resolved["class_names"])}
    labels = np.array([numbers[file.item.label] for file in files], np.int32)
    shapes = preprocessing.shapes_of(np.array([file.size for file in files]))
    paths = [file.item.path for file in files]
    return FileFeed(paths, labels, shapes, preprocessing.load, resolved["batch_size"], cluster.share)
