"""The commands as Python functions. Each finds the recipe's module and hands over to it."""

import contextlib
import dataclasses
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from training import environment, figures
from training.cluster import launch
from training.errors import UserError, WriteError
from training.flags import ModelChoice, SplitChoice
from training.output import console, silenced
from training.run import FORMAT, Config, Run, replacing
from training.settings import CycleGan, OwnData, Segmentation, Settings, settings_for

PathLike = str | os.PathLike[str]


def train(recipe: str, *, out: PathLike | None = None, resume: bool = False, **given: Any) -> dict[str, float]:
    """Train into the folder `out` (default runs/RECIPE), and return the last row of its metrics.csv.

    The other keywords are the flags of `zoo train`. With `resume`, those left out come from the run.
    """
    environment.use_backend("tensorflow", "Training with a recipe")
    run = Run(Path("runs", recipe) if out is None else out)
    mode = settings_for(recipe, given).distribute
    if resume and "distribute" not in given and run.config_path.is_file():
        mode = run.config().settings.distribute
    cluster = launch.join(mode)
    with cluster.explaining_lost_peers(), silenced(not cluster.is_chief), contextlib.ExitStack() as held:

        def claim() -> tuple[dict[str, Any], list[Any]]:
            config = run.config() if resume else Config(settings_for(recipe, given))
            if config.settings.recipe != recipe:
                raise UserError(f"{run.folder} is a {config.settings.recipe} run. Name that recipe to resume it.")
            held.enter_context(run.locked())
            if not resume:
                run.require_vacant()
            elif run.model_path.exists() and not run.has_snapshot():
                raise UserError(f"{run.snapshot_path} is missing, so the run cannot go on. Start one in another --out.")
            encoding = vars(config.settings).get("encoding")
            if config.format < FORMAT or (encoding and given.get("encoding", encoding) != encoding):
                from training import migration  # which imports the readers

                migration.migrate(run, given)
                config = run.config()
            settings = config.settings.resumed(given)
            _tell_changes(config, settings, cluster.size)
            return dataclasses.replace(config, settings=settings).stored(), config.examples

        config = Config.of(*cluster.from_chief(claim))  # the other ranks need not see the folder
        from training.loop import build_trainer, loop  # only now: the checks above need not wait for TensorFlow

        with _recipe(config.settings) as module:
            trainer = build_trainer.build(module.Trainer, config, cluster)
        return loop.Loop(trainer, run).train()


def _tell_changes(earlier: Config, settings: Settings, replicas: int) -> None:
    if changes := settings.changes_from(earlier.settings):
        console.print(f"Note: this changes {', and '.join(changes)}.")
    if (before := earlier.resolved.get("replicas", replicas)) != replicas:
        norms = "" if settings.sync_norm else ", and batch norm takes its moments over other rows of each batch"
        console.print(f"Note: on another number of replicas the results differ. Dropout draws other masks{norms}.")
    elif replicas > 1 and settings.distribute != earlier.settings.distribute:
        console.print(
            "Note: each replica keeps its rows and its masks. Their gradients may be summed in another order."
        )
    is_cut = replicas > 1 and settings.compression != "none"  # a single replica sends nothing
    if is_cut != (before != 1 and earlier.settings.compression != "none"):
        now = "now" if is_cut else "no longer"
        console.print(f"Note: the results differ. Gradients are {now} cut to float16: 3 digits, and 0 below 3e-8.")


def evaluate(
    run: PathLike,
    *,
    data: PathLike | None = None,
    model: ModelChoice | None = None,
    split: SplitChoice | None = None,
    plot: PathLike | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """The held-out metrics of a run's model, overall and by class, on the run's own data or on `data`.

    `model` is "best" or "last", and by default the best if the run has one. `split` is "validation", "test" or "all",
    and by default the test split if there is one. The confusion matrix is drawn in `plot` (default RUN/confusion.png),
    or else three segmented cases (default RUN/cases.png). `encoding` is that of a table which is not UTF-8.
    """
    folder = Run(run)
    if split not in (None, *get_args(SplitChoice)):
        raise UserError(f"--split must be validation, test or all, not {split!r}.")
    segments = isinstance(folder.config().settings, Segmentation)
    usual, subject = ("cases.png", "sample of cases") if segments else ("confusion.png", "confusion matrix")
    figures.check_name(target := folder.folder / usual if plot is None else Path(plot).expanduser())
    is_own = data is None or _is_own(data, folder.config().settings)
    config = _opened(folder, is_own, encoding, scored={} if data is None else {"data": data})
    path, epoch = _chosen_model(folder, model)
    with _recipe(config.settings) as recipe:
        from training.recipes.common import held_out

        name, examples = held_out.to_score(config, split, is_own)
        report = recipe.evaluate(config, path, examples, name) | {"split": name, "model": path.name, "epoch": epoch}
    if name == "validation" and folder.best():
        console.print("Note: the validation split chose the best epoch, so its score is optimistic (see --test).")
    if segments or "confusion" in report:
        draw, shown = (figures.overlays, report.pop("overlays")) if segments else (figures.confusion, report)
        try:
            with replacing(target) as partial:
                draw(shown, partial)
            console.print(f"The {subject} is drawn in {target}.")
        except WriteError as error:  # the figures are still worth having
            console.print(f"Note: the {subject} is not drawn. {error} Give --plot another file.")
    return report


def predict(
    run: PathLike,
    *inputs: PathLike,
    direction: str | None = None,
    out: PathLike | None = None,
    model: ModelChoice | None = None,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """A row for each image, sentence or row of a table, in their order. One that cannot be read has an `error`.

    A CycleGAN run translates in `direction`. Its pictures, and a segmentation run's masks, go into the folder `out`.
    """
    if not inputs:
        raise UserError("Name at least one file, folder or sentence after the run.")
    folder, names = Run(run), [os.fspath(given) for given in inputs]
    settings = folder.config().settings
    config = _opened(folder, all(_is_own(name, settings) for name in names), encoding)
    options: dict[str, Any] = {}
    if isinstance(settings, CycleGan):
        options["direction"] = direction
    elif direction is not None:
        raise UserError(f"Only a CycleGAN has a direction, and this is a {settings.recipe} run.")
    if isinstance(settings, CycleGan | Segmentation):
        options["out"] = None if out is None else Path(out).expanduser()
    elif out is not None:
        raise UserError(f"Only a CycleGAN and segmentation write pictures, and this is a {settings.recipe} run.")
    path, _ = _chosen_model(folder, model)
    with _recipe(settings) as recipe:
        rows = recipe.predict(config, path, names, **options)
    if empty := sum(not options and row["label"] is None and not row["error"] for row in rows):
        console.print(f"Note: {empty:,} of the {len(rows):,} rows are empty, and get no label.")
    return rows


def export(run: PathLike, *, out: PathLike | None = None, model: ModelChoice | None = None) -> Path:
    """Write a SavedModel with the preprocessing inside to `out` (default RUN/saved_model), and return its path."""
    folder = Run(run)
    config = _opened(folder, is_own=False)
    target = folder.folder / "saved_model" if out is None else Path(out).expanduser()
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise UserError(f"{target} already exists. Remove it, or choose another --out.")
    path, _ = _chosen_model(folder, model)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        with _recipe(config.settings) as recipe:
            recipe.export(config, path, partial := Path(scratch, "model"))
        partial.replace(target)
    return target


def _opened(run: Run, is_own: bool, encoding: str | None = None, scored: dict[str, Any] | None = None) -> Config:
    """The run in today's format, with the settings by which to read its own data or other data. Nothing is written."""
    environment.use_backend("tensorflow", "A run's model")
    config, given = run.config(), dict(scored or {})
    if isinstance(config.settings, OwnData) and (encoding or not is_own):  # its own says nothing of another file's
        given["encoding"] = encoding
    if config.format < FORMAT:
        from training import migration

        return migration.view(run, given, needs_split=is_own or scored is not None)
    return dataclasses.replace(config, settings=config.settings.updated(given))


def _is_own(data: PathLike, settings: Settings) -> bool:
    return os.path.realpath(os.path.expanduser(data)) == os.path.realpath(settings.data or "")  # noqa: PTH111


def _chosen_model(run: Run, choice: str | None) -> tuple[Path, int | None]:
    """Its file, and its epoch if that is known. The user is told both."""
    if choice not in (None, *get_args(ModelChoice)):
        raise UserError(f"--model must be best or last, not {choice!r}.")
    best = None if choice == "last" else run.best()
    if choice == "best" or best:
        if not run.best_path.exists():
            raise UserError(f"{run.folder} has no best.keras. Give --model last.")
        which = f"epoch {best['epoch']}, with the lowest validation loss" if best else "the last, as none was chosen"
        console.print(f"Using {run.best_path}: {which}.")
        return run.best_path, int(best["epoch"]) if best else None
    if not run.model_path.exists():
        raise UserError(f"{run.folder} has no model.keras yet. `zoo train` writes it with each snapshot.")
    console.print(f"Using {run.model_path}: the last model.")
    return run.model_path, None


@contextlib.contextmanager
def _recipe(settings: Settings) -> Iterator[Any]:
    from training.cluster import capacity  # which imports TensorFlow

    with capacity.explaining_memory():
        yield importlib.import_module(settings.module)
