"""Labelled sentences or pairs of them: from a GLUE folder, a table, or tensorflow-datasets."""

import collections
import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from training.data import labels, table, text_file, tfds
from training.errors import UserError
from training.output import console

MAX_CLASSES = 10_000

_FIRST = ("sentence1", "question1", "premise", "text1", "text a", "#1 String")
_SECOND = ("sentence2", "question2", "hypothesis", "text2", "text b", "text pair", "#2 String")
_TEXT = table.Column(("text", "sentence", "review", "content", "comment", "question", *_FIRST), "--text-column")
_PAIR = table.Column(_SECOND, "--pair-column", required=False)
_LABEL = dataclasses.replace(
    labels.LABEL_COLUMN, headings=(*labels.LABEL_COLUMN.headings, "gold label", "is duplicate", "quality", "sentiment")
)
_QUESTION_AND_ANSWER = {"text": table.Column(("question",)), "pair": table.Column(("sentence",))}  # QNLI
_COLA_HEADER, _COLA_ROW = ("source", "label", "mark", "sentence"), re.compile(r"[\w-]+\t[01]\t[*?]*\t.")
_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json")
_LAYOUT = "a GLUE folder, or a CSV, TSV or JSON Lines file of texts and labels"


class Headings(NamedTuple):
    """Those that the user gave."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None


class Example(NamedTuple):
    texts: tuple[str, ...]  # one or two
    label: str


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: list[Example]
    held_out: list[Example]

    @property
    def class_names(self) -> list[str]:
        """Whole numbers are in their own order, so that label 10 is class 10."""
        names = {example.label for example in self.train}
        return sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,9}", name) for name in names) else sorted(names)

    def digest(self) -> str:
        return _digest([[tuple(example) for example in part] for part in (self.train, self.held_out)])

    def split(self, share: float, seed: int) -> "Corpus":
        """With `share` of each class held out, unless it has a held-out part of its own."""
        if self.held_out:
            return self
        keys = [(example.label, _digest(example.texts)) for example in self.train]
        return Corpus(*labels.split(self.train, keys, share, seed))


def load(data: str | None, headings: Headings) -> Corpus:
    """The examples of the folder, table or tensorflow-datasets name `data`."""
    if data is None:
        raise UserError(f"Give --data {_LAYOUT}; or a tensorflow-datasets name.")
    path = Path(data).expanduser()
    if path.is_dir():
        splits = _from_folder(path, headings)
    elif path.exists():
        splits = _from_table(path, headings)
    elif tfds.is_name(data):
        found = tfds.labelled_texts(
            data, [name for name in headings[:2] if name], (*_FIRST, "question"), headings.label
        )
        splits = {split: [Example(*example) for example in examples] for split, examples in found.items()}
    else:
        raise UserError(f"{data} does not exist, and is not a name in tensorflow-datasets. Give --data {_LAYOUT}.")
    corpus = Corpus(splits.get("train", []), splits.get(labels.held_out_split(splits), []))
    everything = [*corpus.train, *corpus.held_out]
    labels.refuse_respelt({example.label for example in everything}, data)
    if len({len(example.texts) for example in everything}) > 1:
        raise UserError(f"{data} has pairs of sentences in one split, and single ones in another.")
    return corpus


def for_training(corpus: Corpus, share: float, seed: int) -> Corpus:
    """Check the classes, and hold some examples out if none are."""
    names = corpus.class_names
    if len(names) < 2:
        found = f"only the class {names[0]!r}" if names else "no examples"
        raise UserError(f"The training set has {found}. Check --data and --label-column.")
    if len(names) > MAX_CLASSES or (len(names) > 10 and any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", n) for n in names)):
        raise UserError(
            f"The labels take {len(names):,} values, such as {names[-1]!r}. This command learns up to {MAX_CLASSES:,} "
            "classes, and not scores. Check --label-column."
        )
    labels.require_known((example.label for example in corpus.held_out), names, "examples")
    corpus = corpus.split(share, seed)
    if not corpus.held_out:
        raise UserError("No class has two different examples, so none can be held out. Check the labels in --data.")
    return corpus


def unlabelled(given: str, headings: Headings) -> list[tuple[str, ...]]:
    """What an INPUT of `predict` means: a table, a .txt file with an example on each line, or else a sentence.

    In the last two, a tab separates a pair.
    """
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (unlike pathlib's, these three never raise on a sentence)
    if not os.path.isfile(path):  # noqa: PTH113
        is_named_so = given.lower().endswith((*_SUFFIXES, ".txt")) and " " not in path.name
        if is_named_so or ("/" in given and os.path.isdir(path)):  # noqa: PTH112
            raise UserError(f"{given} is not a file. Give sentences, .txt files or tables.")
        return [tuple(given.split("\t", 1))]
    if path.suffix.lower() == ".txt":
        return [tuple(line.strip().split("\t", 1)) for line in text_file.lines(path) if line.strip()]
    return [_texts(row.cells) for row in _rows(path, headings, {})]


def _from_folder(folder: Path, headings: Headings) -> dict[str, list[Example]]:
    files = collections.defaultdict(list)
    for path in sorted(folder.iterdir()):
        split = labels.SPLITS.get(path.stem.lower().removesuffix("_matched"))  # as MNLI has it
        if split and path.suffix.lower() in _SUFFIXES:
            files[split].append(path)
    if "train" not in files:
        raise UserError(f"{folder} has no train.tsv, train.csv or train.jsonl. Give --data such a folder, or one file.")
    splits = {}
    for split in ("train", "validation" if "validation" in files else "test"):
        if len(files[split]) > 1:
            raise UserError(f"{files[split][0]} and {files[split][1]} could each be the {split} split. Move one away.")
        for path in files[split]:
            if split == "test" and not table.has(path, {"label": _LABEL.called(headings.label)}):
                console.print(f"{path} has no labels, so a part of the training set is held out.")
            else:
                splits[split] = [example for part in _from_table(path, headings).values() for example in part]
    return splits


def _from_table(path: Path, headings: Headings) -> dict[str, list[Example]]:
    rows = _rows(path, headings, {"label": _LABEL.called(headings.label), "split": labels.SPLIT_COLUMN})
    *others, last = rows
    is_sum = re.fullmatch(r"(grand )?total:?|sum:?", last.cells["text"].lower())
    if others and is_sum and all(row.cells["label"] != last.cells["label"] for row in others):
        console.print(f"Skipping line {last.line} of {path}, which is a total.")
        rows = others
    splits = collections.defaultdict(list)
    for line, cells in rows:
        if (split := labels.SPLITS.get(cells.get("split", "train").lower())) is None:
            raise UserError(f"{path}, line {line}: the split is {cells['split']!r}, and not train, val or test.")
        splits[split].append(Example(_texts(cells), labels.composed(cells["label"])))
    return splits


def _rows(path: Path, headings: Headings, others: Mapping[str, table.Column]) -> list[table.Row]:
    columns = {"text": _TEXT.called(headings.text), "pair": _PAIR.called(headings.pair)}
    if headings.text is None and headings.pair is None and table.has(path, _QUESTION_AND_ANSWER):
        columns = _QUESTION_AND_ANSWER
    elif headings.text is not None and headings.pair is None:  # the user has named all that is wanted
        del columns["pair"]
    is_cola = _COLA_ROW.match(next(text_file.lines(path), ""))  # the one task of GLUE whose files have no header
    return table.read(path, {**columns, **others}, header=_COLA_HEADER if is_cola else None)


def _texts(cells: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(cells[name] for name in ("text", "pair") if name in cells)


def _digest(value: Sequence[Any]) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
