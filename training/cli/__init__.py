"""The `zoo` command. Help and usage errors must not wait for TensorFlow, so nothing here imports it."""

import dataclasses
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tyro
from tyro import conf

from training import environment
from training.cli import dispatch
from training.cli.commands import Command
from training.errors import Interrupted, UserError
from training.flags import parse_boolean
from training.output import console
from training.run import Run
from training.settings import RECIPES

_OLDER_FLAGS = {
    "--efficient": "--checkpoint",
    "--data-dir": "--data",
    "--model-dir": "--out",
    "--train-epochs": "--epochs",
}
_STYLE = (conf.OmitSubcommandPrefixes, conf.OmitArgPrefixes, conf.CascadeSubcommandArgs, conf.DisallowNone)
_ABOUT = "Train Keras models in less memory."


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    environment.prepare()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # a line of source helps no user
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    try:
        dispatch.execute(parse(sys.argv[1:] if argv is None else argv))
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
    command: Any = tyro.cli(Command, args=words, prog="zoo", description=_ABOUT, config=_STYLE)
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
