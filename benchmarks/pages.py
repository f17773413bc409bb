"""The Markdown pages of results/. Each answers one question, in sections that are written one at a time."""

import re
from pathlib import Path
from typing import Any

Row = dict[str, Any]

PAGES = {  # the question, and the sections in their order
    "peers": ("Does it need less than other tools?", ("peers", "gpu-plans", "jax-plans", "gpu-run")),
    "any-model": (
        "What would it save on my model, and what would that cost?",
        ("memory-over-time", "any-model", "jax-backbones", "through-time", "jax-through-time", "first-step"),
    ),
    "budgets": ("Does a budget hold?", ("budgets", "fit", "gpu-budgets", "slices", "jax-slices")),
    "language-models": (
        "What does it save on a language model?",
        ("language-models", "distilgpt2", "jax-longest-text"),
    ),
    "large-images": ("Can it train on a whole slide or scan?", ("large-images", "whole-volumes", "tiles", "jax-tiles")),
    "pretrained": ("Do the pretrained models match their sources?", ("resnet50-pretrained", "bert-pretrained")),
    "recipes": (
        "Do the recipes learn?",
        ("blood-cells", "hippocampus", "cifar10", "sst-2", "horse2zebra", "two-ranks"),
    ),
}


def write(section: str, text: str, folder: Path = Path("results")) -> None:
    """The page's other sections stay as they are."""
    path, question, order = _page_of(section, folder)
    found = _sections(path) | {section: text}
    parts = (f"<!-- {name} -->\n\n{found[name].strip()}\n" for name in order if name in found)
    path.write_text("\n".join([f"# {question}\n", *parts]), encoding="utf-8")


def read(section: str, folder: Path = Path("results")) -> list[Row]:
    """The rows of a section that was written."""
    lines = [line for line in _sections(_page_of(section, folder)[0])[section].splitlines() if line.startswith("|")]
    columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _page_of(section: str, folder: Path) -> tuple[Path, str, tuple[str, ...]]:
    return next((folder / f"{name}.md", *page) for name, page in PAGES.items() if section in page[1])


def _sections(path: Path) -> dict[str, str]:
    _, *pieces = re.split(r"(?m)^<!-- (\S+) -->$", path.read_text(encoding="utf-8") if path.exists() else "")
    return dict(zip(pieces[::2], pieces[1::2], strict=True))
