"""Runs the Python examples of a page as they are printed."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_examples(page, shrunk=None, fence="python", **given):
    """Returns the last one's names. `given` has those that they assume; `shrunk` replaces what would take hours.

    Examples that need an optional extra are fenced as `py`.
    """
    text = (ROOT / page).read_text(encoding="utf-8")
    for large, small in (shrunk or {}).items():
        assert large in text
        text = text.replace(large, small)
    examples = re.findall(rf"```{fence}\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, names := dict(given))
    return names
