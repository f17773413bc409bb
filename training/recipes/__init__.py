"""One module for each task, and what such a module provides."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from training.cluster import Cluster
from training.run import Run
from training.settings import Settings


class Trainer(Protocol):
    """A model, its optimizer and its data, as the training loop sees them."""

    model: Any
    """What model.keras holds."""
    variables: Sequence[Any]
    """All that a step changes, in a fixed order. A snapshot holds their values."""
    resolved: dict[str, Any]
    """Plain data for config.json, which the trainer is given back when the run resumes."""
    files: dict[str, str]
    """Text files for the run folder, by name."""
    steps_per_epoch: int
    heaviest_step: int
    """One that needs as much memory as any."""

    def train_step(self, step: int) -> dict[str, float]:
        """Take step number `step`, from 0, and return this process's metrics, "loss" among them.

        The result may depend on nothing but `step` and `variables`: that is what makes a resumed run exact.
        """

    def evaluate(self) -> dict[str, float]:
        """Metrics on held-out data, with names that begin "test_". It leaves `variables` as they were."""


@runtime_checkable
class Illustrated(Protocol):
    """A trainer whose progress is best seen."""

    def samples(self) -> Any:
        """A picture, as uint8 RGB, to go beside a snapshot."""


class Recipe(Protocol):
    """The module that `Settings.module` names."""

    Trainer: Callable[[Settings, dict[str, Any] | None, Cluster], Trainer]

    def evaluate(self, run: Run, data: str | None) -> dict[str, Any]: ...

    predict: Callable[..., list[dict[str, Any]]]
    """It takes the run and the inputs, and then options of its own."""

    def export(self, run: Run, target: Path) -> None: ...
