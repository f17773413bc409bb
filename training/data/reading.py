"""What a table of labelled examples, or the name of a folder, says about each example's label, group and split."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from training.data import labels
from training.data.splits import TEST, TRAIN, VALIDATION
from training.data.tables.table import Column, Columns, Row, Table
from training.errors import UserError
from training.output import console

LABEL = Column(("label", "class", "category", "class name", "labels", "target"), "--label-column")

_SPLIT, _GROUP = Column(("split", "subset"), "--split-column", required=False), Column((), "--group-column")
_LIKELY_GROUPS = re.compile(r"(patient|subject|participant|donor|slide|specimen|animal|speaker)\W?_?(id|no|number)?")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_MORE_SPLIT_WORDS = {"validate": VALIDATION, "development": VALIDATION, "eval": VALIDATION, "evaluation": VALIDATION}
_MORE_SPLIT_WORDS |= {"trainval": TRAIN, "holdout": TEST, "heldout": TEST}
_MOST_NAMES = 20  # in a column that may hold the split
_FILLER = r"(set|data|dataset|split|images?|imgs?|files|folder|dir)*"


@dataclasses.dataclass(frozen=True)
class Reading:
    """The headings that the user gave, and the rules to read by."""

    path: str | None = None
    text: str | None = None
    pair: str | None = None
    label: str | None = None
    group: str | None = None
    split: str | None = None
    as_released: bool = False
    """For a run of version 0.1.0, which knew fewer names for splits and had fewer checks. It must keep its examples."""
    may_lack_columns: bool = False
    """For other data than the run's own, which needs no groups and no splits."""

    def split_called(self, name: str, loosely: bool = False) -> str | None:
        """The split that "val", "train_set" or "Test images" means. `loosely` also takes "seg_train"."""
        if self.as_released:
            return _SPLIT_WORDS.get(name.lower())
        words, known = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name), _SPLIT_WORDS | _MORE_SPLIT_WORDS
        parts = ["".join(words), *(words if loosely else ())]
        found = {known[word] for word in known for part in parts if re.fullmatch(word + _FILLER, part.lower())}
        return found.pop() if len(found) == 1 else None

    def splits_called(self, names: Iterable[str], loosely: bool = False) -> dict[str, str | None]:
        """For names that stand side by side. A loose one, such as train_masks, gives way to a plain one."""
        found = {name: self.split_called(name) for name in sorted({*names})}
        if (
            len(evaluations := [name for name, split in found.items() if split and name.lower().startswith("eval")])
            == 1
        ):
            beside = {split for name, split in found.items() if name not in evaluations}
            found[evaluations[0]] = TEST if VALIDATION in beside else VALIDATION
        loose = {name: self.split_called(name, loosely) for name, split in found.items() if not split}
        return found | {name: split for name, split in loose.items() if split not in found.values()}

    def check_labels(self, found: set[str], data: str) -> None:
        if not self.as_released:
            labels.check(found, data)

    def require_no_columns(self, data: str) -> None:
        """For data that is not a table."""
        if (self.group or self.split) and not self.may_lack_columns:
            flag = _GROUP.flag if self.group else _SPLIT.flag
            raise UserError(f"{flag} names a column, and {data} is not a table. Give --data a table with that column.")

    def rows(self, table: Table, columns: Columns, header: Sequence[str] | None = None) -> list[Row]:
        """The labelled rows. Beside `columns`, which include "label", each has a "split" and a "group"."""
        wanted = dict(columns)
        if self.split != "none":
            wanted["split"] = _SPLIT.called(self.split)
        if self.group is not None:
            wanted["group"] = _GROUP.called(self.group)
        if self.may_lack_columns:
            wanted |= {key: dataclasses.replace(wanted[key], required=False) for key in wanted.keys() - columns.keys()}
        rows = table.rows(wanted, header)
        unnamed = None if "split" in rows[0].cells or self.split or self.as_released else self._split_among(table, rows)
        names, kept = self.splits_called((_split_cell(row, unnamed) for row in rows), loosely=True), []
        note_merged(names, table.path)
        for row in rows:
            if (split := names[_split_cell(row, unnamed)]) is None:
                raise UserError(
                    f"{table.path}, line {row.line}: the split is {_split_cell(row, unnamed)!r}, and not train, val "
                    "or test. Mend it, or give --split-column none to have the data split anew."
                )
            if split == TEST and not row.cells["label"]:
                continue
            if empty := [name for name, cell in row.cells.items() if wanted[name].required and not cell]:
                raise UserError(f"{table.path}, line {row.line}: {empty[0]!r} is empty. Fill it in, or delete the row.")
            cells = {"group": "", **row.cells, "split": split, "label": labels.composed(row.cells["label"])}
            kept.append(row._replace(cells=cells))
        if len(kept) < len(rows):
            console.print(f"Skipping {len(rows) - len(kept):,} of the test rows in {table.path} as having no label.")
        if self.group is None and not self.may_lack_columns:
            _suggest_groups(rows)
        return kept

    def _split_among(self, table: Table, rows: Sequence[Row]) -> str | None:
        """The column, under any heading, that mostly holds the names of splits, or that marks only the test rows."""
        found = []
        for heading in rows[0].others:
            cells = [row.others[heading] for row in rows]
            splits = self.splits_called(cells, loosely=True) if len({*cells}) <= _MOST_NAMES else {}
            named = {*splits.values()} - {None}
            is_mostly = {TRAIN} < named and 2 * sum(bool(splits[cell]) for cell in cells) > len(cells)
            if is_mostly or (named - {TRAIN} and [name for name in splits if not self.split_called(name)] == [""]):
                found.append(heading)
        if found[1:]:
            raise UserError(f"{found[0]!r} and {found[1]!r} in {table.path} each hold a split. Give --split-column.")
        if found:
            console.print(f"Note: the column {found[0]!r} of {table.path} gives the split (see --split-column).")
        return next(iter(found), None)


def note_merged(splits: Mapping[str, str | None], place: Path) -> None:
    for split in (VALIDATION, TEST, TRAIN):
        if len(names := {name.casefold(): repr(name) for name in splits if splits[name] == split}) > 1:
            console.print(f"Note: {' and '.join(names.values())} in {place} are together the {split} split.")


def _split_cell(row: Row, heading: str | None) -> str:
    return row.cells.get("split", TRAIN) if heading is None else row.others[heading]


def _suggest_groups(rows: Sequence[Row]) -> None:
    for heading in rows[0].others:
        if _LIKELY_GROUPS.fullmatch(heading.lower()) and len({row.others[heading] for row in rows}) < len(rows):
            console.print(f"Note: to keep each {heading!r} on one side of the split, give --group-column {heading!r}.")
            return
