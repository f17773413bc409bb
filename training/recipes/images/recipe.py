"""Training and fine-tuning on the user's own images, of any size."""

import collections
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from training.cluster import ALONE, Cluster
from training.data.batches import Examples
from training.data.images import labelled, validation
from training.data.images.contrast import Contrast
from training.data.images.feed import Feed
from training.errors import UserError
from training.output import console
from training.recipes.common import classifier, runtime, serving
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.schedule import CosineSchedule
from training.recipes.images import image_setup
from training.run import Run
from training.settings import Images, Settings

_SMALLER_STEP = (
    "Try --checkpoint memory, or --tile 512 for large images; "
    "or start a run with a smaller --batch-size (--accumulate makes up for it) or --image-size."
)


class Trainer:
    def __init__(self, settings: Settings, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        assert isinstance(settings, Images)
        self._settings, self._cluster = settings, cluster
        contrast = Preprocessing.of(resolved).contrast if resolved else Contrast(settings.levels)
        data = validation.prepare(_listing(settings, settings.data), contrast, settings.validation, settings.seed)
        runtime.require_same_data(resolved, data, "images")
        class_weights = _class_weights(settings, data)
        xla = runtime.trains_with_xla(settings, cluster)

        with runtime.explaining_memory(runtime.FREE_THE_DEVICE):
            self.model, self.resolved = image_setup.prepare(settings, data, resolved, xla, cluster)
            preprocessing = Preprocessing.of(self.resolved)
            self._train, self._held_out = (
                _feed(files, self.resolved, cluster) for files in (data.train, data.held_out)
            )
            self._accumulate = min(settings.accumulate, self._train.batch_count)
            optimizer = image_setup.optimizer(settings)
            self._update = classifier.training_step(
                self.model,
                preprocessing.standardize,
                optimizer,
                xla=xla,
                class_weights=class_weights,
                accumulate=self._accumulate,
                cluster=cluster,
            )
        self._infer = classifier.inference(self.model, preprocessing.standardize, xla, cluster)
        self.variables: Sequence[Any] = [*self.model.variables, *optimizer.variables]
        self.files: dict[str, str] = {}
        self.steps_per_epoch = math.ceil(self._train.batch_count / self._accumulate)
        self.heaviest_step = self._train.heaviest(settings.seed) // self._accumulate
        self._schedule = CosineSchedule(self.resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        self._batches: Iterator[Examples] = iter(())
        self._next_step = -1

        sizes = ", ".join(f"{height}×{width}" for height, width in preprocessing.shapes)
        batch = f"{self.resolved['batch_size']}" + (f" × {self._accumulate}" if self._accumulate > 1 else "")
        console.print(
            f"Training {settings.model} on {len(data.train):,} images of {len(data.class_names)} classes "
            f"at {sizes}, with {len(data.held_out):,} held out: batch {batch}, {self.steps_per_epoch} steps an epoch, "
            f"{runtime.summary(settings, xla, cluster, self.resolved['batch_size'])}.\n{self._schedule}"
        )

    def train_step(self, step: int) -> dict[str, float]:
        epoch, position = divmod(step, self.steps_per_epoch)
        if step != self._next_step or position == 0:  # otherwise the reading ahead goes on
            rest = range(position * self._accumulate, self.steps_per_epoch * self._accumulate)
            self._batches = self._train.augmented(self._settings.seed, epoch, rest, self._settings.flip)
        self._next_step = step + 1
        with runtime.explaining_memory(_SMALLER_STEP):
            return self._update(islice(self._batches, self._accumulate), self._schedule(step))

    def evaluate(self) -> dict[str, float]:
        with runtime.explaining_memory(_SMALLER_STEP):
            return classifier.score(self._infer, self._held_out.in_order(), self._cluster).metrics()


def evaluate(run: Run, data: str | None) -> dict[str, Any]:
    """Score the held-out part of the run's data wherever it lies, and all of other data that has no split."""
    config = run.config()
    settings, resolved = config.settings, config.resolved
    assert isinstance(settings, Images)
    listing, preprocessing = _listing(settings, data), Preprocessing.of(resolved)
    items = listing.held_out or listing.train
    validation.require_known(items, resolved["class_names"])
    files = validation.inspect(items, preprocessing.contrast)
    if not listing.held_out:
        again = validation.split(files, settings.validation, settings.seed)
        files = runtime.held_out_again(files, again, config, data, "images")
    with runtime.explaining_memory(runtime.FREE_THE_DEVICE):
        infer = classifier.inference(runtime.load_model(run), preprocessing.standardize)
        return classifier.score(infer, _feed(files, resolved).in_order()).report(resolved["class_names"])


def predict(run: Run, inputs: Sequence[str]) -> list[dict[str, Any]]:
    resolved = run.config().resolved
    return serving.predict(runtime.load_model(run), Preprocessing.of(resolved), resolved["class_names"], inputs)


def export(run: Run, target: Path) -> None:
    resolved = run.config().resolved
    serving.export(runtime.load_model(run), Preprocessing.of(resolved), resolved["class_names"], target)


def _listing(settings: Images, data: str | None) -> labelled.Listing:
    if data is None:
        raise UserError(
            "Give --data a folder of class folders, a CSV of paths and labels, or a tensorflow-datasets name."
        )
    return labelled.load(data, settings.path_column, settings.label_column)


def _feed(files: Sequence[validation.File], resolved: dict[str, Any], cluster: Cluster = ALONE) -> Feed:
    preprocessing = Preprocessing.of(resolved)
    numbers = {name: number for number, name in enumerate(resolved["class_names"])}
    labels = np.array([numbers[file.item.label] for file in files], np.int32)
    shapes = preprocessing.shapes_of(np.array([file.size for file in files]))
    return Feed(
        [file.item.path for file in files], labels, shapes, preprocessing.load, resolved["batch_size"], cluster.share
    )


def _class_weights(settings: Images, data: validation.Dataset) -> list[float] | None:
    given, names = settings.class_weights, data.class_names
    if given is None:
        return None
    if isinstance(given, str):
        counts = collections.Counter(file.item.label for file in data.train)
        given = {name: len(data.train) / (len(names) * counts[name]) for name in names}
    if unknown := sorted(given.keys() - {*names}):
        raise UserError(f"--class-weights names {unknown[0]!r}, but the classes are: {', '.join(names)}.")
    return [float(given.get(name, 1)) for name in names]
