"""A model, its optimizer and its data, as the training loop sees them."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from training.cluster import ALONE, Cluster
from training.data.splits import TEST, VALIDATION
from training.output import console
from training.recipes.common import runtime
from training.run import Config, digest
from zoo.memory import StepSpec
from zoo.training_step import TrainingStep


class Update:
    """The step, traced for this process's replicas. Call it with `spec.accumulate` batches, for their mean metrics."""

    def __init__(self, model: keras.Model, spec: StepSpec, cluster: Cluster = ALONE) -> None:
        step = TrainingStep(model, spec, distributed=cluster.size > 1)
        self.optimizer, self._accumulates = step.optimizer, spec.accumulate > 1
        self._on_batch = cluster.function(step.on_batch, step.compiles_whole)
        self._on_totals = cluster.function(step.on_totals, step.compiles_whole)

    def __call__(self, batches: Iterable[Sequence[Any]], learning_rate: float) -> dict[str, float]:
        # Set from outside: the optimizer's own count of steps falls behind whenever an overflow skips one.
        self.optimizer.learning_rate = learning_rate
        results = [own for batch in batches for own in self._on_batch(*batch)]
        if self._accumulates:
            self._on_totals()
        names = sorted(results[0], key=lambda name: name != "loss")
        means = {name: float(np.mean([float(own[name]) for own in results])) for name in names}
        return {**means, "learning_rate": learning_rate}


class Trainer(abc.ABC):
    """A recipe's subclass takes `(config, data, cluster)`. Nothing is resolved yet, unless the run resumes."""

    smaller_step: str  # advice for a step that runs out of memory
    steps_per_epoch: int
    schedule: Callable[[int], float]
    heaviest_step = 0  # one that needs as much memory as any
    files: Mapping[str, str] = {}  # texts for the run folder, by name

    def __init__(
        self, plain: keras.Model, spec: StepSpec, config: Config, resolved: dict[str, Any], cluster: Cluster
    ) -> None:
        settings, self.examples = config.settings, config.examples
        resolved = resolved | {"data_sha256": digest(self.examples), "replicas": cluster.size}
        spec = dataclasses.replace(spec, compression=None if settings.compression == "none" else settings.compression)
        self.spec, self.settings, self.resolved, self.cluster = spec, settings, resolved, cluster
        self.held_out_split = VALIDATION if any(row.split == VALIDATION for row in self.examples) else TEST
        self.model = runtime.with_policy(plain, settings.checkpoint, resolved["batch_size"] // cluster.size, spec)
        self._update = Update(self.model, spec, cluster)
        # All that a step changes, in the order of a snapshot. `weights` would lack dropout's seeds.
        self.variables = [*self.model.variables, *self._update.optimizer.variables]
        self._next_step = -1

    @abc.abstractmethod
    def batches(self, step: int) -> Iterator[Sequence[Any]]:
        """This process's batches from `step` on. They depend on nothing else, which makes a resumed run exact."""

    @abc.abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Metrics on `held_out_split`, as `scores.named` names them. It leaves `variables` as they were."""

    def samples(self) -> np.ndarray | None:
        """A uint8 RGB picture to go beside a snapshot, for a recipe whose progress is best seen."""
        return None

    def train_step(self, step: int) -> dict[str, float]:
        """Take step number `step`, from 0, and return this process's metrics, "loss" among them."""
        if step != self._next_step:  # otherwise the reading ahead goes on
            self._batches = self.batches(step)
        self._next_step = step + 1
        return self._update(itertools.islice(self._batches, self.spec.accumulate), self.schedule(step))

    def announce(self, task: str, shapes: str = "") -> None:
        """Print the lines with which a run begins."""
        settings, spec, size = self.settings, self.spec, self.resolved["batch_size"]
        parts = [
            f"batch {size}" + (f" × {spec.accumulate}" if spec.accumulate > 1 else ""),
            shapes,
            f"{self.steps_per_epoch} steps an epoch",
            f"checkpoint {settings.checkpoint}, {settings.precision}, XLA {'on' if spec.xla else 'off'}",
            self.cluster.describe(size, spec.compression),
        ]
        console.print(f"{task}: {', '.join(filter(None, parts))}.\n{self.schedule}")
