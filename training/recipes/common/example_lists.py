"""held_out.csv and trained_on.csv, by which a run knows its examples again."""

import collections
import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from training.data.images.labelled import Item
from training.data.splits import TEST, TRAIN, VALIDATION, E, Example, Splits
from training.data.text import sentences
from training.errors import UserError
from training.output import cell, print_csv
from training.run import HELD_OUT_FILE, TRAINED_ON_FILE, Run

Row = Mapping[str, str]


def contents(data: Splits[E]) -> dict[str, str]:
    """The contents of held_out.csv and trained_on.csv."""
    files = {}
    for name, splits in ((HELD_OUT_FILE, (VALIDATION, TEST)), (TRAINED_ON_FILE, (TRAIN,))):
        if rows := [_row(example, split) for split in splits for example in data.parts[split]]:
            print_csv(rows, text := io.StringIO())
            files[name] = "\ufeff" + text.getvalue()  # by which Excel knows UTF-8
    return files


def _row(example: Example, split: str) -> dict[str, str]:
    row = {"path" if isinstance(example, Item) else "source": example.source}
    if isinstance(example, sentences.Example) and split != TRAIN:
        row |= dict(zip(("text", "pair"), example.texts, strict=False))
    return row | {"label": example.label, "split": split, "group": example.group, "sha256": example.sha256}


def read(run: Run) -> list[Row]:
    rows: list[Row] = []
    for path in filter(Path.exists, (run.trained_on_path, run.held_out_path)):
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            own = [{"source": row.get("path", ""), **row} for row in csv.DictReader(file)]
        if not own or any(row.get(name) is None for row in own for name in ("label", "split", "group", "sha256")):
            raise UserError(f"{path} is damaged. `zoo train --resume` writes it again.")
        rows += own
    return rows


def splits(run: Run) -> dict[str, str]:
    """The split of each example, by its hash. One that has a copy in the training split counts as trained on."""
    return {row["sha256"]: row["split"] for row in reversed(read(run))}


def key(example: Example) -> tuple[str, str]:
    return cell(example.label), example.sha256


def key_of_row(row: Row) -> tuple[str, str]:
    return row["label"], row["sha256"]


def first_change(before: Sequence[Row], data: Splits[E]) -> str:
    """A sentence on one example in which the data differs from the lists."""
    old, new = collections.Counter(map(key_of_row, before)), collections.Counter(map(key, data.everything))
    added, gone = new - old, old - new
    known = {row["sha256"] for row in before if key_of_row(row) in gone}
    for example in (example for example in reversed(data.everything) if key(example) in added):
        return f"{example.source} {'has another label' if example.sha256 in known else 'is new or has changed'}"
    for row in (row for row in before if key_of_row(row) in gone):
        return f"{row['source']} is missing"
    pairs = zip(before, (_row(each, split) for split, part in data.parts.items() for each in part), strict=True)
    moved = (a["source"] for a, b in pairs if (a["sha256"], a["split"]) != (b["sha256"], b["split"]))
    return f"{next(moved, 'An example')} has another place in the order, another group or another split"
