"""The commands as Python functions. Each finds the recipe's module and hands over to it."""

import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

from training.errors import UserError
from training.recipes import Recipe
from training.run import Run
from training.settings import Settings, settings_for

PathLike = str | os.PathLike[str]


def train(recipe: str, *, out: PathLike | None = None, resume: bool = False, **given: Any) -> dict[str, float]:
    """Train into the folder `out` (default runs/RECIPE), and return the last row of its metrics.csv.

    The other keywords are the flags of `zoo train`. With `resume`, those left out come from the run.
    """
    run = Run(Path("runs", recipe) if out is None else out)
    settings = settings_for(recipe, given)
    resolved = None
    if resume:
        config = run.config()
        if config.settings.recipe != recipe:
            raise UserError(f"{run.folder} is a {config.settings.recipe} run. Name that recipe to resume it.")
        settings, resolved = config.settings.resumed(given), config.resolved
    with run.locked():
        if not resume:
            run.require_vacant()
        elif run.model_path.exists() and not run.snapshot_path.exists():
            raise UserError(f"{run.snapshot_path} is missing, so the run cannot go on. Start one in another --out.")
        from training.loop import Loop  # only now: the checks above need not wait for TensorFlow

        return Loop(_recipe(settings).Trainer(settings, resolved), settings, run).train()


def evaluate(run: PathLike, *, data: PathLike | None = None) -> dict[str, Any]:
    """The held-out metrics of a run's model, overall and by class, on the run's own data or on `data`."""
    folder = Run(run)
    settings = folder.config().settings
    return _recipe(settings).evaluate(folder, settings.data if data is None else os.fspath(data))


def predict(run: PathLike, *inputs: PathLike) -> list[dict[str, Any]]:
    """A row for each image, where an unreadable one has an `error`; or for each sentence, alone or in a file."""
    if not inputs:
        raise UserError("Name at least one file, folder or sentence after the run.")
    folder = Run(run)
    return _recipe(folder.config().settings).predict(folder, [os.fspath(given) for given in inputs])


def export(run: PathLike, *, out: PathLike | None = None) -> Path:
    """Write a SavedModel with the preprocessing inside to `out` (default RUN/saved_model), and return its path."""
    folder = Run(run)
    settings = folder.config().settings
    target = folder.folder / "saved_model" if out is None else Path(out).expanduser()
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise UserError(f"{target} already exists. Remove it, or choose another --out.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        partial = Path(scratch, "model")
        _recipe(settings).export(folder, partial)
        partial.replace(target)
    return target


def _recipe(settings: Settings) -> Recipe:
    return importlib.import_module(settings.module)
