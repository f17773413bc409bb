"""The settings of each recipe. Flags, help and config.json all come from these classes."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

import tyro

from training.errors import UserError
from training.flags import BatchSize, Checkpoint, ModelFlags, Precision, Xla, flag

# These change where a run reads, when it stops, and its memory and time, but not its results.
_MAY_CHANGE = {"data", "checkpoint", "max_steps", "xla", "snapshot_minutes", "tensorboard"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ModelFlags):
    """What every recipe takes."""

    recipe: ClassVar[str]
    module: ClassVar[str]  # named, not imported, since it needs TensorFlow

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """A folder or archive of data. Without it, tensorflow-datasets downloads the data."""
    model: str = "densenet121"
    """The architecture, by its name in the zoo."""
    checkpoint: Checkpoint = True
    """What to recompute in the backward pass. It changes memory and time only."""
    batch_size: BatchSize = 64
    """Examples in a step; max finds the most that fit."""
    learning_rate: float | None = None
    """The peak rate. Without it, the recipe's rate is scaled to the batch size."""
    epochs: int = 300
    """The length of the run, to which the schedule is scaled."""
    max_steps: int | None = None
    """Stop at this step, without altering the schedule."""
    precision: Precision = "float32"
    """The type to compute in. Weights stay float32."""
    xla: Xla = "auto"
    """Whether to compile the step with XLA; auto does on a GPU."""
    seed: int = 0
    """Fixes the initial weights, dropout, data order and augmentation."""
    snapshot_minutes: float = 10.0
    """Time between snapshots. One is also written after each epoch."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""

    def __post_init__(self) -> None:
        rate = self.learning_rate
        rules = {
            "batch_size": (self.batch_size == "max" or _is_count(self.batch_size), "max or a whole number above 0"),
            "learning_rate": (rate is None or 0 < rate < math.inf, "a number above 0"),
            "epochs": (_is_count(self.epochs), "a whole number above 0"),
            "max_steps": (self.max_steps is None or _is_count(self.max_steps), "a whole number above 0"),
            "precision": (self.precision in get_args(Precision), "float32, float16 or bfloat16"),
            "xla": (self.xla in get_args(Xla), "auto, on or off"),
            "seed": (isinstance(self.seed, int) and 0 <= self.seed < 2**32, f"a whole number from 0 to {2**32 - 1}"),
            "snapshot_minutes": (self.snapshot_minutes >= 0, "0 or more"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise UserError(f"{flag(name)} must be {expected}, not {getattr(self, name)!r}.")

    def updated(self, given: Mapping[str, Any]) -> Self:
        """These settings with the given ones in their place."""
        known = dataclasses.asdict(self)
        if unknown := given.keys() - known.keys():
            raise UserError(f"{self.recipe} has no setting {min(unknown)!r}. It has: {', '.join(known)}.")
        if given.get("data") is not None:  # absolute, so that the run resumes from any folder
            given = {**given, "data": str(Path(given["data"]).expanduser().absolute())}
        return dataclasses.replace(self, **given)

    def resumed(self, given: Mapping[str, Any]) -> Self:
        """Like `updated`, but refuses a change that would alter the results."""
        settings = self.updated(given)
        for name in sorted(given.keys() - _MAY_CHANGE):
            before, now = getattr(self, name), getattr(settings, name)
            if before != now:
                started = f"without {flag(name)}" if before is None else f"with {flag(name)} {before}"
                raise UserError(
                    f"The run was started {started}, and {now} would change its results. "
                    "Leave the flag out, or start a new run in another --out."
                )
        return settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cifar10(Settings):
    """Train a DenseNet on CIFAR-10 with the paper's recipe."""

    recipe = "cifar10"
    module = "training.recipes.cifar"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cifar100(Cifar10):
    """Train a DenseNet on CIFAR-100 with the paper's recipe."""

    recipe = "cifar100"


RECIPES: dict[str, type[Settings]] = {settings.recipe: settings for settings in (Cifar10, Cifar100)}


def settings_for(recipe: str, given: Mapping[str, Any]) -> Settings:
    """The recipe's defaults with the given settings in their place."""
    if recipe not in RECIPES:
        raise UserError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(RECIPES)}.")
    return RECIPES[recipe]().updated(given)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
