"""Training and fine-tuning on the user's own images, of any size."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from training.cluster import ALONE, Cluster
from training.data.images import inspection
from training.data.images.contrast import Contrast
from training.data.images.feed import Examples, FileFeed
from training.data.images.inspection import Looks
from training.data.images.labelled import Item
from training.data.splits import Splits
from training.recipes.common import classifier, schedule, scores
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.serving import export, predict
from training.recipes.images import image_setup
from training.recipes.images.augmentation import Augmentation
from training.run import Config
from training.settings import Images

__all__ = ["Trainer", "evaluate", "export", "predict"]


class Trainer(classifier.Trainer):
    smaller_step = (
        "Try --checkpoint memory, or --tile 512 for large images; "
        "or start a run with a smaller --batch-size (--accumulate makes up for it) or --image-size."
    )

    def __init__(self, config: Config, data: Splits[Item], cluster: Cluster) -> None:
        settings, paths = cast(Images, config.settings), [item.path for item in data.everything]
        if config.resolved:
            looks = _inspect(paths, config)
        else:
            contrast = Contrast(settings.levels) if isinstance(settings.levels, list) else inspection.UNDECIDED
            looks = inspection.inspect(paths, contrast, settings.channels)
        plain, spec, resolved = image_setup.prepare(settings, data, looks, config.resolved, cluster)
        self._train, held_out = (_feed(items, looks, resolved, cluster) for items in (data.train, data.held_out))
        self._flip = settings.flip if settings.augment is None else "none"
        is_rgb = settings.channels in (None, "rgb") and looks[paths[0]].shape[2] == 3
        self._augment = Augmentation(settings.augment or [], settings.flip, is_rgb)
        self.held_out, sampler = held_out.in_order, self._train.sampler
        spec = dataclasses.replace(spec, accumulate=min(settings.accumulate, sampler.batch_count))
        super().__init__(plain, spec, config, resolved, cluster)
        self.steps_per_epoch = math.ceil(sampler.batch_count / spec.accumulate)
        self.heaviest_step = sampler.heaviest(settings.seed, self._train.pixels) // spec.accumulate
        self.schedule = schedule.cosine(resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        sizes = ", ".join(f"{height}×{width}" for height, width in resolved["shapes"])
        self.announce(
            f"Training {settings.model} on {len(data.train):,} images of {len(resolved['class_names'])} classes "
            f"at {sizes} in {looks[paths[0]].shape[2]} channels, {data.describe()}"
        )

    def batches(self, step: int) -> Iterator[Examples]:
        return self._train.from_step(self.settings.seed, step, self._flip, self.spec.accumulate, self._augment)


def evaluate(config: Config, model_path: Path, items: list[Item], split: str) -> scores.Report:
    feed = _feed(items, _inspect([item.path for item in items], config), config.resolved)
    infer = classifier.of_run(model_path, Preprocessing.of(config.resolved).standardize)
    return scores.report(*classifier.results(infer, feed.in_order()), config.resolved["class_names"], "images", split)


def _inspect(paths: Sequence[Path], config: Config) -> Looks:
    preprocessing = Preprocessing.of(config.resolved)
    looks = inspection.inspect(paths, preprocessing.contrast, preprocessing.read_channels)
    preprocessing.read(paths[0])  # which refuses another number of channels
    return looks


def _feed(items: Sequence[Item], found: Looks, resolved: dict[str, Any], cluster: Cluster = ALONE) -> FileFeed:
    preprocessing, paths = Preprocessing.of(resolved), [item.path for item in items]
    shapes = preprocessing.shapes_of(np.array([found[path].shape[:2] for path in paths]))
    labels = classifier.numbers(items, resolved["class_names"])
    return FileFeed(paths, labels, shapes, preprocessing.load, resolved["batch_size"], cluster.share)
