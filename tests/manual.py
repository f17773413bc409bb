"""Runs the examples of a page as they are printed."""

import re
import shlex
from pathlib import Path

from training import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("results/*.md"))]


def examples_of(page, fence, shrunk=None):
    """`shrunk` replaces what would take hours."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for large, small in (shrunk or {}).items():
        assert large in text
        text = text.replace(large, small)
    return re.findall(rf"```{fence}\n(.*?)```", text, re.DOTALL)


def run_examples(page, shrunk=None, fence="python", **given):
    """Returns the names that they define. `given` has those that they assume.

    Examples that need an optional extra are fenced as `py`.
    """
    examples, names = examples_of(page, fence, shrunk), dict(given)
    assert examples
    for example in examples:
        exec(example, names)
    return names


def commands_of(page, shrunk=None):
    """The words after `zoo`, up to a redirection or a closing quote."""
    lines = "".join(examples_of(page, "sh", shrunk)).replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:^|exec |\d )zoo ([^>|']*)", line.partition(" #")[0]) for line in lines)
    return [shlex.split(match[1]) for match in found if match]


def run_commands(page, shrunk=None):
    commands = commands_of(page, shrunk)
    assert commands
    for words in commands:
        assert cli.main(words) == 0, words
