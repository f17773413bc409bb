"""One module for each task, and what such a module provides."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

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

    def train_step(self, step: int) -> dict[str, float]:
        """Take step number `step`, from 0, and return its metrics, "loss" among them.

        The result may depend on nothing but `step` and `variables`: that is what makes a resumed run exact.
        """

    def evaluate(self) -> dict[str, float]:
        """Metrics on held-out data, with names that begin "test_". It leaves `variables` as they were."""


class Recipe(Protocol):
    """The module that `Settings.module` names."""

    Trainer: Callable[[Settings, dict[str, Any] | None], Trainer]

    def evaluate(self, run: Run, data: str | None) -> dict[str, Any]: ...

    def predict(self, run: Run, inputs: Sequence[str]) -> list[dict[str, Any]]: ...

    def export(self, run: Run, target: Path) -> None: ...
