"""Writes api.md from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import training
import zoo

PAGE = Path(__file__).with_name("api.md")

_INTRODUCTION = """\
# Reference

This page lists the public names of the package, each with its docstring. `make docs` generates it. The examples assume
`import keras`, `import numpy as np`, `from keras import ops`, and the names of the module that they belong to."""
_FIRST = ("checkpoint", "Budget", "stream", "Recompute", "tiled_loss", "verify", "profile", "max_batch_size")


def markdown() -> str:
    models = zoo.list_models()
    rest = [name for name in zoo.__all__ if name not in (*_FIRST, *models) and not inspect.ismodule(getattr(zoo, name))]
    sections = {
        "Checkpointing and measuring": (zoo, _FIRST),
        "Models": (zoo, models),
        "Errors, weights and other helpers": (zoo, rest),
        "Blocks": (zoo.blocks, zoo.blocks.__all__),
        "Horovod": (zoo.distribute, ("init", "DistributedOptimizer", "Broadcast", "broadcast", "synchronize_norms")),
        "Training": (training, training.__all__),
    }
    parts = [_INTRODUCTION]
    for title, (module, names) in sections.items():
        parts.append(f"## {title}")
        parts += [part for name in names for part in _entry(f"{module.__name__}.{name}", getattr(module, name))]
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not (inspect.isclass(value) and issubclass(value, BaseException)):
        yield f"```text\n{_signature(name, value)}\n```"
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring.")
    yield from map(_paragraph, inspect.cleandoc(value.__doc__).split("\n\n"))


def _signature(name: str, value: Any) -> str:
    """Without annotations, which mostly say Any or name internal types."""
    parameters = list(inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values())
    plain = [each.replace(annotation=each.empty) for each in parameters[inspect.isclass(value) :]]
    text = re.sub(r"<function .*? at \w+>", "...", f"{name}{inspect.Signature(plain)}")
    return textwrap.fill(text, 110, subsequent_indent="    ", break_long_words=False)


def _paragraph(text: str) -> str:
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if heading := re.match(r"(Args|Raises):\n", text):
        items = re.sub(r"(?m)^    ([\w*, ]+):", r"- `\1`:", text[heading.end() :]).replace("\n        ", "\n  ")
        return items if heading[1] == "Args" else f"It raises:\n\n{items}"
    return text


if __name__ == "__main__":
    PAGE.write_text(markdown(), encoding="utf-8")
