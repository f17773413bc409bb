"""Running a parsed command. Those that need Keras import it only after they have set its environment."""

import dataclasses
import os
from typing import Any

from training import api, environment
from training.cli import commands
from training.cluster import launch
from training.errors import UserError
from training.flags import flag
from training.output import print_csv, print_json, print_scores
from training.run import Run, write_csv
from training.settings import CycleGan, Segmentation


def execute(command: commands.Command) -> None:
    match command:
        case commands.Train():
            _train(command)
        case commands.Evaluate():
            options = {name: value for name, value in vars(command).items() if name != "json"}
            (print_json if command.json else print_scores)(api.evaluate(**options))
        case commands.Predict():
            _predict(command)
        case commands.Export():
            report = {"saved_model": api.export(command.run, out=command.out, model=command.model)}
            (print_json if command.json else print_scores)(report)
        case _:
            _measure(command)


def _measure(command: Any) -> None:
    if getattr(command, "card", None):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        environment.use_backend("jax", "--card")
    else:
        is_on_jax = os.environ.get("KERAS_BACKEND") == "jax" and not launch.launched_by()
        environment.use_backend("jax" if is_on_jax else "tensorflow", "This command")
    if isinstance(command, commands.Compare):
        environment.expect_a_cap()
    if isinstance(command, commands.Compare | commands.Tables) or launch.launched_by():  # these measure in this process
        environment.meter()
    from training.cli.measure import compare, listing, max_batch
    from training.cli.tables import runner

    modules = {commands.List: listing, commands.Compare: compare, commands.MaxBatch: max_batch, commands.Tables: runner}
    modules[type(command)].run(command)


def _train(command: commands.Train) -> None:
    typed = {word.replace("--no-", "--") for word in command.typed}
    given = {name: value for name, value in dataclasses.asdict(command.settings).items() if flag(name) in typed}
    if command.settings.batch_size == "max" and command.settings.distribute != "none":
        environment.meter()  # for the trial steps
    metrics = api.train(command.settings.recipe, out=command.out, resume=command.resume, **given)
    if launch.is_chief():
        (print_json if command.json else print_scores)(metrics)


def _predict(command: commands.Predict) -> None:
    done = {CycleGan: "translated", Segmentation: "segmented"}.get(type(Run(command.run).config().settings))
    folder, table = (command.out, None) if done else (None, command.out)
    if table is not None and (table.exists() or not table.parent.is_dir()):
        raise UserError(f"--out must be a new file in a folder that exists, and {table} is not.")
    options = {name: getattr(command, name) for name in ("direction", "model", "encoding")}
    rows = api.predict(command.run, *command.inputs, out=folder, **options)
    if table is not None:
        write_csv(rows, table)
    if command.json or table is None:
        (print_json if command.json else print_csv)(rows)
    if errors := [row["error"] for row in rows if row.get("error")]:
        raise UserError(f"{len(errors)} of {len(rows)} files were not {done or 'classified'}. {errors[0]}")
