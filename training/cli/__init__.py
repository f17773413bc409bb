"""The `zoo` command. Help and usage errors must not wait for TensorFlow, so nothing here imports it."""

import dataclasses
import io
import os
import signal
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional, Suppress

from training import api, cluster, environment
from training.cli.measure.commands import Compare, List, MaxBatch
from training.cli.tables.command import Tables
from training.errors import Interrupted, UserError
from training.flags import Direction, JsonFlag, Switch, flag, parse_boolean
from training.output import console, describe, print_csv, print_json, print_scores
from training.run import Run
from training.settings import RECIPES, Cifar10, Cifar100, CycleGan, Images, Text

_OLDER_FLAGS = {
    "--efficient": "--checkpoint",
    "--data-dir": "--data",
    "--model-dir": "--out",
    "--train-epochs": "--epochs",
}
_STYLE = (
    tyro.conf.OmitSubcommandPrefixes,
    tyro.conf.OmitArgPrefixes,
    tyro.conf.CascadeSubcommandArgs,
    tyro.conf.DisallowNone,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(JsonFlag):
    """Train a model, or resume a run."""

    settings: Cifar10 | Cifar100 | Images | Text | Annotated[CycleGan, tyro.conf.subcommand("cyclegan")]
    out: Path | None = None
    """The run folder. Without it, runs/RECIPE."""
    resume: Switch = False
    """Go on with the run in --out, whose settings need not be given again."""
    typed: Suppress[frozenset[str]] = frozenset()
    """The words of the command line. On resuming, a flag that was left out is the run's and not the default."""

    def execute(self) -> None:
        typed = {word.replace("--no-", "--") for word in self.typed}
        given = {name: value for name, value in dataclasses.asdict(self.settings).items() if flag(name) in typed}
        if self.settings.batch_size == "max" and self.settings.distribute != "none":
            environment.meter()  # for the trial steps
        metrics = api.train(self.settings.recipe, out=self.out, resume=self.resume, **given)
        if cluster.is_chief():
            _report(metrics, self.json)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnRun(JsonFlag):
    run: Positional[Annotated[Path, tyro.conf.arg(metavar="RUN")]]
    """The run folder."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(_OnRun):
    """Score a run's model on held-out data, overall and by class."""

    data: Path | None = None
    """Where the data is, if it has moved; or other labelled data to score."""

    def execute(self) -> None:
        (print_json if self.json else print_scores)(api.evaluate(self.run, data=self.data))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(_OnRun):
    """Classify images or text with a run's model, or translate images, and print a CSV table."""

    inputs: Positional[Annotated[list[str], tyro.conf.arg(metavar="INPUT [INPUT ...]")]]
    """Image files, or folders of them; or sentences, .txt files and tables."""
    out: Path | None = None
    """Write the table to this new file instead, in the encoding that Excel expects. For a CycleGAN, the folder for the
    translations, which is otherwise RUN/translations/DIRECTION."""
    direction: Direction | None = None
    """For a CycleGAN, which way to translate. Without it, the run's own."""

    def execute(self) -> None:
        translates = isinstance(Run(self.run).config().settings, CycleGan)
        folder, table = (self.out, None) if translates else (None, self.out)
        if table is not None and (table.exists() or not table.parent.is_dir()):
            raise UserError(f"--out must be a new file in a folder that exists, and {table} is not.")
        rows = api.predict(self.run, *self.inputs, direction=self.direction, out=folder)
        if table is not None:
            with table.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
                print_csv(rows, file)
        if self.json or table is None:
            (print_json if self.json else print_csv)(rows)
        if errors := [row["error"] for row in rows if row.get("error")]:
            done = "translated" if translates else "classified"
            raise UserError(f"{len(errors)} of {len(rows)} files were not {done}. {errors[0]}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(_OnRun):
    """Write a run's model as a SavedModel that takes raw images, or tokens."""

    out: Path | None = None
    """The folder to write. Without it, RUN/saved_model."""

    def execute(self) -> None:
        _report({"saved_model": api.export(self.run, out=self.out)}, self.json)


# A command is a dataclass of flags with an `execute` method, and is called by its class's name in kebab case.
COMMANDS: Any = List | Compare | MaxBatch | Train | Evaluate | Predict | Export | Tables


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    environment.prepare()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # a line of source helps no user
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    try:
        parse(sys.argv[1:] if argv is None else argv).execute()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        console.print(f"error: {error}")
        return 1
    except Interrupted as stop:
        console.print(str(stop))
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        console.print("Interrupted.")
        return 128 + signal.SIGINT
    return 0


def parse(argv: Sequence[str]) -> Any:
    """The command that `argv` spells. Exits on --help and on a usage error."""
    training = list(argv[:1]) == ["train"]
    words = _train_words(argv) if training else list(argv or ["--help"])
    command = tyro.cli(
        COMMANDS, args=words, prog="zoo", description="Train Keras models in less memory.", config=_STYLE
    )
    return dataclasses.replace(command, typed=frozenset(words)) if training else command


def _train_words(argv: Sequence[str]) -> list[str]:
    """`zoo train` spelt one way: no older flags, no underscores or = in flags, and the recipe named."""
    words: list[str] = []
    for word in argv:
        if word.startswith("--"):
            name, *value = word.split("=", 1)
            name = name.replace("_", "-")
            words += [_OLDER_FLAGS.get(name, name), *value]
        else:
            words.append(word)
    while "--fp16" in words:
        at = words.index("--fp16")
        try:
            words[at : at + 2] = ["--precision", "float16" if parse_boolean(words[at + 1]) else "float32"]
        except (IndexError, ValueError):
            raise UserError("--fp16 takes True or False.") from None
    if "--resume" in words and "--out" in words[:-1]:
        out = words.index("--out") + 1
        if RECIPES.keys().isdisjoint(words[:out] + words[out + 1 :]):
            words.insert(1, Run(words[out]).config().settings.recipe)
    return words


def _report(values: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(values)
    else:
        print(describe(values))
