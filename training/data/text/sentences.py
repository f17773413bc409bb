"""Labelled sentences or pairs of them: from a GLUE folder, a table, or tensorflow-datasets."""

import collections
import dataclasses
import functools
import hashlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from training.data import labels, tfds
from training.data.reading import LABEL, Reading, split_called
from training.data.splits import TEST, TRAIN, Splits
from training.data.tables import table, text_file
from training.data.tables.table import Column, Columns, Table
from training.errors import UserError
from training.output import console

MAX_CLASSES = 10_000

_FIRST = ("sentence1", "question1", "premise", "text1", "text a", "#1 String")
_SECOND = ("sentence2", "question2", "hypothesis", "text2", "text b", "text pair", "#2 String")
_TEXT = Column(("text", "sentence", "review", "content", "comment", "question", *_FIRST), "--text-column")
_PAIR = Column(_SECOND, "--pair-column", required=False)
_LABEL = dataclasses.replace(LABEL, headings=(*LABEL.headings, "gold label", "is duplicate", "quality", "sentiment"))
_QUESTION_AND_ANSWER = {"text": Column(("question",)), "pair": Column(("sentence",))}  # QNLI
_LAYOUT = "a GLUE folder, or a table of texts and labels"


@dataclasses.dataclass(frozen=True)
class Example:
    texts: tuple[str, ...]  # one or two
    label: str
    group: str = ""
    source: str = dataclasses.field(default="", compare=False)

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(ascii(self.texts).encode()).hexdigest()


def load(data: str | None, reading: Reading) -> Splits[Example]:
    """The examples of the folder, table or tensorflow-datasets name `data`."""
    if isinstance(source := tfds.path_or_name(data, _LAYOUT), str):
        reading.require_no_columns(source)
        keys = [name for name in (reading.text, reading.pair) if name]
        splits = {
            split: [Example(*example, source=f"{data}, {split} example {at}") for at, example in enumerate(examples)]
            for split, examples in tfds.labelled_texts(source, keys, (*_FIRST, "question"), reading.label).items()
        }
    elif source.is_dir():
        splits = _from_folder(source, reading)
    else:
        splits = _from_table(Table(source, reading.encoding), reading)
    found = reading.settled(splits, source)
    if len({len(example.texts) for example in found.everything}) > 1:
        raise UserError(f"{data} has pairs of sentences in one split, and single ones in another.")
    return found


def class_names(data: Splits[Example]) -> list[str]:
    """Whole numbers are in their own order, so that label 10 is class 10."""
    names = labels.class_names(example.label for example in data.train)
    names = sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,9}", name) for name in names) else names
    if len(names) > MAX_CLASSES or (len(names) > 10 and any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", n) for n in names)):
        raise UserError(
            f"The labels take {len(names):,} values, such as {names[-1]!r}. This command learns up to {MAX_CLASSES:,} "
            "classes, and not scores. Check --label-column."
        )
    return names


def unlabelled(given: str, reading: Reading) -> list[tuple[tuple[str, ...], dict[str, str]]]:
    """What an INPUT of `predict` means: a table, a .txt file with an example on each line, or else a sentence.

    In the last two, a tab separates a pair. Each example comes with the rest of its row. An empty row stays.
    """
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (unlike pathlib's, these three never raise on a sentence)
    is_lines = text_file.unpacked_name(path).suffix.lower() == ".txt"
    if not os.path.isfile(path):  # noqa: PTH113
        is_named_so = (is_lines or table.is_named_so(path)) and " " not in path.name
        if is_named_so or ("/" in given and os.path.isdir(path)):  # noqa: PTH112
            raise UserError(f"{given} is not a file. Give sentences, .txt files or tables.")
        return [(tuple(given.split("\t", 1)), {})]
    if is_lines:
        lines = io.StringIO(text_file.read(path, reading.encoding).rstrip(), newline=None)
        return [(tuple(line.strip().split("\t", 1)), {}) for line in lines]
    file = Table(path, reading.encoding)
    rows = file.rows(_text_columns(file, reading), keep_empty=True)
    return [(_texts(row.cells), row.others) for row in rows]


def _from_folder(folder: Path, reading: Reading) -> dict[str, list[Example]]:
    files = collections.defaultdict(list)
    for path in filter(table.is_named_so, sorted(folder.iterdir())):
        if split := split_called(text_file.unpacked_name(path).stem.lower().removesuffix("_matched")):  # as in MNLI
            files[split].append(path)
    if TRAIN not in files:
        raise UserError(f"{folder} has no train.tsv, train.csv or train.jsonl. Give --data such a folder, or one file.")
    splits: dict[str, list[Example]] = collections.defaultdict(list)
    for split, (path, *others) in files.items():
        if others:
            raise UserError(f"{path} and {others[0]} could each be the {split} split. Move one away.")
        file = Table(path, reading.encoding)
        if split == TEST and not _is_labelled(file, reading):
            console.print(f"{path} has no labels, so it is not used.")
        else:
            rules = reading if split == TRAIN else dataclasses.replace(reading, split="none")
            for own, examples in _from_table(file, rules).items():  # the training file may mark rows to hold out
                splits[own if split == TRAIN else split] += examples
    return splits


def _is_labelled(file: Table, reading: Reading) -> bool:
    """A test set's labels may be withheld: left out, left empty, or all -1."""
    column = {"label": _LABEL.called(reading.label)}
    return bool(file.has(column) and {row.cells["label"] for row in file.rows(column)} - {"", "-1"})


def _from_table(file: Table, reading: Reading) -> dict[str, list[Example]]:
    columns = {**_text_columns(file, reading), "label": _LABEL.called(reading.label)}
    rows = reading.rows(file, columns)
    is_sum = rows[1:] and re.fullmatch(r"(grand )?total:?|sum:?", rows[-1].cells["text"].lower())
    if is_sum and all(row.cells["label"] != rows[-1].cells["label"] for row in rows[:-1]):
        console.print(f"Skipping line {rows.pop().line} of {file.path}, which is a total.")
    splits = collections.defaultdict(list)
    for line, cells, _ in rows:
        example = Example(_texts(cells), cells["label"], cells["group"], f"{file.path}, line {line}")
        splits[cells["split"]].append(example)
    return splits


def _text_columns(file: Table, reading: Reading) -> Columns:
    if reading.text is None and reading.pair is None and file.has(_QUESTION_AND_ANSWER):
        return _QUESTION_AND_ANSWER
    if reading.text is not None and reading.pair is None:  # the user has named all that is wanted
        return {"text": _TEXT.called(reading.text)}
    return {"text": _TEXT.called(reading.text), "pair": _PAIR.called(reading.pair)}


def _texts(cells: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(cells[name] for name in ("text", "pair") if name in cells)
