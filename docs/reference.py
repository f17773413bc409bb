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

This page lists the public names of the package. It is made from their docstrings, most of which also have an example
that Python's `help` shows."""
_FIRST = ("checkpoint", "Budget", "stream", "Recompute", "tiled_loss", "verify", "profile", "max_batch_size")
_BRIEF = ("Models", "Errors, weights and other helpers", "Blocks")  # sections whose names get a list item each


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
        named = {f"{module.__name__}.{name}": getattr(module, name) for name in names}
        if title in _BRIEF:
            parts.append("\n".join(_item(name, value) for name, value in named.items()))
        else:
            parts += [part for name, value in named.items() for part in _entry(name, value)]
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if (signature := _signature(name, value)) != name:
        yield f"```text\n{textwrap.fill(signature, 110, subsequent_indent='    ')}\n```"
    yield from _paragraphs(name, value)


def _item(name: str, value: Any) -> str:
    text = "\n".join([f"`{_signature(name, value)}`:", *_paragraphs(name, value)])
    return "- " + text.replace("\n", "\n  ")


def _paragraphs(name: str, value: Any) -> list[str]:
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring.")
    return [_paragraph(text) for text in inspect.cleandoc(value.__doc__).split("\n\n") if not text.startswith(">>>")]


def _signature(name: str, value: Any) -> str:
    """Without annotations, which mostly say Any or name internal types, or the arguments of a Keras layer."""
    if inspect.isclass(value) and (issubclass(value, BaseException) or value.__init__.__module__.startswith("keras.")):
        return name
    parameters = list(inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values())
    plain = [each.replace(annotation=each.empty) for each in parameters[inspect.isclass(value) :]]
    return re.sub(r"<function .*? at \w+>", "...", f"{name}{inspect.Signature(plain)}")


def _paragraph(text: str) -> str:
    if heading := re.match(r"(Args|Raises):\n", text):
        items = re.sub(r"(?m)^    ([\w*, ]+):", r"- `\1`:", text[heading.end() :]).replace("\n        ", "\n  ")
        return items if heading[1] == "Args" else f"It raises:\n\n{items}"
    return text


if __name__ == "__main__":
    PAGE.write_text(markdown(), encoding="utf-8")
