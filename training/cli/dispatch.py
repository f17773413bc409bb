"""Running a parsed command. Those that need TensorFlow import it only after they have set its environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from training import api, environment
from training.cli import commands
from training.cluster import launch
from training.errors import UserError
from training.flags import flag
from training.output import describe, print_csv, print_json, print_scores
from training.run import Run, replacing
from training.settings import CycleGan


def execute(command: commands.Command) -> None:
    match command:
        case commands.Train():
            _train(command)
        case commands.Evaluate():
            options = {name: getattr(command, name) for name in ("data", "model", "split", "plot")}
            (print_json if command.json else print_scores)(api.evaluate(command.run, **options))
        case commands.Predict():
            _predict(command)
        case commands.Export():
            _report({"saved_model": api.export(command.run, out=command.out, model=command.model)}, command.json)
        case _:
            _measure(command)


def _measure(command: Any) -> None:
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
        from training.recipes.common import example_lists

        splits = example_lists.splits(api.run_of(command.settings.recipe, command.out)).values()
        _report(metrics, command.json, "validation" if "validation" in splits else "test")


def _predict(command: commands.Predict) -> None:
    translates = isinstance(Run(command.run).config().settings, CycleGan)
    folder, table = (command.out, None) if translates else (None, command.out)
    if table is not None and (table.exists() or not table.parent.is_dir()):
        raise UserError(f"--out must be a new file in a folder that exists, and {table} is not.")
    rows = api.predict(command.run, *command.inputs, direction=command.direction, out=folder, model=command.model)
    if table is not None:
        with (
            replacing(table) as path,
            path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        ):
            print_csv(rows, file)
    if command.json or table is None:
        (print_json if command.json else print_csv)(rows)
    if errors := [row["error"] for row in rows if row.get("error")]:
        done = "translated" if translates else "classified"
        raise UserError(f"{len(errors)} of {len(rows)} files were not {done}. {errors[0]}")


def _report(values: Mapping[str, Any], as_json: bool, split: str = "test") -> None:
    if as_json:
        print_json(values)
    else:
        print(describe(values, split))
