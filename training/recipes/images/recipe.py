"""Training and fine-tuning on the user's own images, of any size."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from training import models
from training.cluster import ALONE, Cluster
from training.data.images import inspection, labelled
from training.data.images.contrast import Contrast
from training.data.images.feed import Examples, FileFeed
from training.data.images.inspection import Shapes
from training.data.images.labelled import Item
from training.data.splits import Splits
from training.errors import UserError
from training.flags import Flip, SplitChoice
from training.recipes.common import classifier, held_out, study, trainer
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.schedule import CosineSchedule
from training.recipes.common.scores import Report
from training.recipes.common.serving import export, predict
from training.recipes.images import image_setup
from training.recipes.images.augmentation import Augmentation
from training.run import Run
from training.settings import Images

__all__ = ["Trainer", "evaluate", "export", "predict"]


class Trainer(trainer.Trainer):
    smaller_step = (
        "Try --checkpoint memory, or --tile 512 for large images; "
        "or start a run with a smaller --batch-size (--accumulate makes up for it) or --image-size."
    )

    def __init__(self, settings: Images, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        found = labelled.load(settings.data, study.reading(settings, resolved))
        names, paths = _class_names(found), [item.path for item in found.everything]
        if resolved:
            stored = Preprocessing.of(resolved)
            shapes = inspection.inspect(paths, stored.contrast, stored.read_channels)
        else:
            shapes = inspection.inspect(paths, Contrast(settings.levels), settings.channels)
        own = study.begin(found, names, settings, resolved, Splits.digest, "images")
        data, self.files, self.validates = own.data, own.files, bool(own.data.validation)
        plain, spec, resolved = image_setup.prepare(settings, own, shapes, resolved, cluster)
        self._train, self._held_out = (_feed(items, shapes, resolved, cluster) for items in (data.train, data.held_out))
        self._flip: Flip = settings.flip if settings.augment is None else "none"
        self._augment = Augmentation(settings.augment or [], settings.flip, is_rgb=settings.channels in (None, "rgb"))
        sampler = self._train.sampler
        spec = dataclasses.replace(spec, accumulate=min(settings.accumulate, sampler.batch_count))
        super().__init__(plain, spec, settings, resolved, cluster)
        self._infer = classifier.inference(self.model, spec.preprocess, bool(spec.xla), cluster)
        self.steps_per_epoch = math.ceil(sampler.batch_count / spec.accumulate)
        self.heaviest_step = sampler.heaviest(settings.seed, self._train.pixels) // spec.accumulate
        self.schedule = CosineSchedule(resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        sizes = ", ".join(f"{height}×{width}" for height, width in resolved["shapes"])
        self.announce(
            f"Training {settings.model} on {len(data.train):,} images of {len(names)} classes "
            f"at {sizes}, {data.describe()}"
        )

    def batches(self, step: int) -> Iterator[Examples]:
        return self._train.from_step(self.settings.seed, step, self._flip, self.spec.accumulate, self._augment)

    def evaluate(self) -> dict[str, float]:
        return classifier.score(self._infer, self._held_out.in_order(), self.cluster).metrics()


def evaluate(run: Run, settings: Images, model_path: Path, data: str | None, split: SplitChoice | None) -> Report:
    resolved = run.config().resolved
    found, preprocessing = labelled.load(data, study.reading(settings, resolved, data)), Preprocessing.of(resolved)
    name, items = held_out.to_score(run, data, found, split, Splits.digest, "images")
    shapes = inspection.inspect([item.path for item in items], preprocessing.contrast, preprocessing.read_channels)
    model, batches = models.of_run(model_path), _feed(items, shapes, resolved).in_order()
    report = classifier.report(model, preprocessing.standardize, batches, resolved["class_names"], "images")
    return report | {"split": name}


def _class_names(found: Splits[Item]) -> list[str]:
    if len(names := sorted({item.label for item in found.train})) < 2:
        has = f"only the class {names[0]!r}" if names else "no images"
        raise UserError(f"The training set has {has}. Give --data the folder or table that holds all the classes.")
    return names


def _feed(items: Sequence[Item], found: Shapes, resolved: dict[str, Any], cluster: Cluster = ALONE) -> FileFeed:
    preprocessing, paths = Preprocessing.of(resolved), [item.path for item in items]
    numbers = {name: number for number, name in enumerate(resolved["class_names"])}
    labels = np.array([numbers[item.label] for item in items], np.int32)
    shapes = preprocessing.shapes_of(np.array([found[path][:2] for path in paths]))
    return FileFeed(paths, labels, shapes, preprocessing.load, resolved["batch_size"], cluster.share)
