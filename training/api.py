"""The commands as Python functions. Each finds the recipe's module and hands over to it."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from training.cluster import launch
from training.errors import UserError
from training.output import silenced
from training.run import Config, Run
from training.settings import CycleGan, Settings, settings_for

PathLike = str | os.PathLike[str]


def train(recipe: str, *, out: PathLike | None = None, resume: bool = False, **given: Any) -> dict[str, float]:
    """Train into the folder `out` (default runs/RECIPE), and return the last row of its metrics.csv.

    The other keywords are the flags of `zoo train`. With `resume`, those left out come from the run.
    """
    run = Run(Path("runs", recipe) if out is None else out)
    mode = settings_for(recipe, given).distribute
    if resume and "distribute" not in given and run.config_path.is_file():
        mode = run.config().settings.distribute
    cluster = launch.join(mode)
    with cluster.explaining_lost_peers(), silenced(not cluster.is_chief), contextlib.ExitStack() as held:

        def claim() -> dict[str, Any]:
            config = run.config() if resume else Config(settings_for(recipe, given), {})
            if config.settings.recipe != recipe:
                raise UserError(f"{run.folder} is a {config.settings.recipe} run. Name that recipe to resume it.")
            settings = config.settings.resumed(given) if resume else config.settings
            held.enter_context(run.locked())
            if not resume:
                run.require_vacant()
            elif run.model_path.exists() and not run.snapshot_path.exists():
                raise UserError(f"{run.snapshot_path} is missing, so the run cannot go on. Start one in another --out.")
            return Config(settings, config.resolved).stored()

        config = Config.of(cluster.from_chief(claim))  # the other ranks need not see the folder
        from training.loop import build_trainer, loop  # only now: the checks above need not wait for TensorFlow

        with _recipe(config.settings) as module:
            trainer = build_trainer.build(module.Trainer, config, cluster)
        return loop.Loop(trainer, run).train()


def evaluate(run: PathLike, *, data: PathLike | None = None) -> dict[str, Any]:
    """The held-out metrics of a run's model, overall and by class, on the run's own data or on `data`."""
    folder = Run(run)
    settings = folder.config().settings
    with _recipe(settings) as recipe:
        return recipe.evaluate(folder, settings, settings.data if data is None else os.fspath(data))


def predict(
    run: PathLike, *inputs: PathLike, direction: str | None = None, out: PathLike | None = None
) -> list[dict[str, Any]]:
    """A row for each image, where an unreadable one has an `error`; or for each sentence, alone or in a file.

    A CycleGAN run translates in `direction`, and writes the pictures into the folder `out`.
    """
    if not inputs:
        raise UserError("Name at least one file, folder or sentence after the run.")
    folder, names = Run(run), [os.fspath(given) for given in inputs]
    settings = folder.config().settings
    options = [direction, None if out is None else Path(out).expanduser()] if isinstance(settings, CycleGan) else []
    if not options and (direction is not None or out is not None):
        raise UserError(f"Only a CycleGAN has a direction and writes pictures, and this is a {settings.recipe} run.")
    with _recipe(settings) as recipe:
        return recipe.predict(folder, settings, names, *options)


def export(run: PathLike, *, out: PathLike | None = None) -> Path:
    """Write a SavedModel with the preprocessing inside to `out` (default RUN/saved_model), and return its path."""
    folder = Run(run)
    settings = folder.config().settings
    target = folder.folder / "saved_model" if out is None else Path(out).expanduser()
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise UserError(f"{target} already exists. Remove it, or choose another --out.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch, _recipe(settings) as recipe:
        partial = Path(scratch, "model")
        recipe.export(folder, settings, partial)
        partial.replace(target)
    return target


@contextlib.contextmanager
def _recipe(settings: Settings) -> Iterator[Any]:
    from training.cluster import capacity  # which imports TensorFlow

    with capacity.explaining_memory():
        yield importlib.import_module(settings.module)
