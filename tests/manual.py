"""Runs the examples of a page as they are printed.

An example is a block that is fenced as `python`, as `sh`, or as `py` if it needs KerasHub. A test runs all of one kind
on a page by calling that kind's function here, with the page's name written out. test_manual.py fails for an example
that no test runs, unless the line above it is `<!-- not run: REASON -->`.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from training import cli

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("results/*.md"))]

_BLOCK = re.compile(r"(?ms)(?:^<!-- not run: ([^\n]+) -->\n)?^[ >]*(```+|~~~+)([^\n]*)\n(.*?)^[ >]*\2")


class Block(NamedTuple):
    fence: str
    code: str
    why_not_run: str

    @property
    def lines(self):
        """A shell's, without their comments."""
        lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in self.code.replace("\\\n", " ").splitlines())
        return [line for line in lines if line]


def blocks_in(text):
    return [Block(fence, code, reason) for reason, _, fence, code in _BLOCK.findall(text)]


def _runnable(page, fence, shrunk):
    """`shrunk` replaces what would take hours."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for large, small in (shrunk or {}).items():
        assert large in text
        text = text.replace(large, small)
    blocks = [block for block in blocks_in(text) if block.fence == fence and not block.why_not_run]
    assert blocks
    return blocks


def examples_of(page, fence, shrunk=None):
    return [block.code for block in _runnable(page, fence, shrunk)]


def run_examples(page, shrunk=None, **given):
    """Returns the names that they define. `given` has those that they assume."""
    return _executed(examples_of(page, "python", shrunk), given)


def run_hub_examples(page, shrunk=None, **given):
    return _executed(examples_of(page, "py", shrunk), given)


def _executed(examples, names):
    for example in examples:
        exec(example, names)
    return names


def run_commands(page, shrunk=None, for_a_card=False):
    """Only those of `zoo`. test_manual.py lists what runs the others. Those with `--card` need JAX's environment."""
    lines = (line for block in _runnable(page, "sh", shrunk) for line in block.lines)
    commands = [line for line in lines if line.startswith("zoo ") and ("--card" in line) == for_a_card]
    assert commands
    for line in commands:
        assert cli.main(shlex.split(line)[1:]) == 0, line
