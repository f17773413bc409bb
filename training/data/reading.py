"""What a table of labelled examples, or the name of a folder, says about each example's label, group and split."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from training.data import labels
from training.data.splits import TEST, TRAIN, VALIDATION, E, Splits, group_key
from training.data.tables.table import Column, Columns, Row, Table, plain
from training.errors import UserError
from training.output import console

LABEL = Column(("label", "class", "category", "class name", "labels", "target"), "--label-column")

_SPLIT, _GROUP = Column(("split", "subset"), "--split-column", required=False), Column((), "--group-column")
_GROUPS = "patient|pacient|paciente|pacjent|paziente|proband|subject|subj|participant|volunteer|person|individual|donor"
_GROUPS += "|case|slide|specimen|lesion|animal|mouse|speaker"
_NUMBERED = "u?id|identifier|key|no|nr|nbr|num|number|code|name|barcode"
_GROUP_HEADING = re.compile(f"(id)?({_GROUPS})(s|{_NUMBERED})?|.+({_GROUPS})u?id|(p|pt|pat)id|mrn")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "development", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), TEST),
}
_MOST_NAMES = 20  # in a column that may hold the split
_FILLER = r"(set|data|dataset|split|images?|imgs?|files|folder|dir)*"


@dataclasses.dataclass(frozen=True)
class Reading:
    """The headings and the encoding that the user gave. A group or a split of "none" is not looked for."""

    path: str | None = None
    text: str | None = None
    pair: str | None = None
    label: str | None = None
    mask: str | None = None
    group: str | None = None
    split: str | None = None
    encoding: str | None = None
    begins_run: bool = True
    """Later the run's own lists give its classes and its splits, so the data need not settle them."""

    def require_no_columns(self, data: Path | str) -> None:
        """For data that is not a table."""
        for column, heading in ((_GROUP, self.group), (_SPLIT, self.split)):
            if self.begins_run and heading not in (None, "none"):
                raise UserError(f"{column.flag} names a column, and {data} is not a table. Give --data a table.")

    def settled(self, parts: Mapping[str, list[E]], data: Path | str) -> Splits[E]:
        """With its labels checked, and as one split if its own are to be ignored."""
        found = Splits.of(parts)
        if self.begins_run:
            labels.check({example.label for example in found.everything}, str(data))
        return Splits(found.everything, [], []) if self.split == "none" else found

    def rows(self, table: Table, columns: Columns, label: str = "label") -> list[Row]:
        """The labelled rows. Beside `columns`, which include `label`, each has a "split" and a "group"."""
        extra = {"split": _SPLIT.called(self.split)} if self.split != "none" else {}
        extra |= {"group": _GROUP.called(self.group)} if self.group not in (None, "none") else {}
        if not self.begins_run:
            extra = {name: dataclasses.replace(column, required=False) for name, column in extra.items()}
        elif (sheets := table.has({**columns, **extra}))[1:]:
            raise UserError(
                f"The sheets {sheets[0]!r} and {sheets[1]!r} of {table.path} both have examples. "
                "Put all the rows on one sheet, or hide the sheets that are not to be read."
            )
        rows = table.rows(wanted := {**columns, **extra})
        split_heading = None if "split" in rows[0].cells or self.split else _split_among(table, rows)
        cells = [row.others[split_heading] if split_heading else row.cells.get("split", TRAIN) for row in rows]
        names, kept = splits_called(cells, loosely=True), []
        note_merged(names, table.path)
        for row, name in zip(rows, cells, strict=True):
            if (split := names[name]) is None:
                raise UserError(
                    f"{table.path}, line {row.line}: the split is {name!r}, and not train, val or test. "
                    "Mend it, or give --split-column none to have the data split anew."
                )
            if split == TEST and not row.cells[label]:
                continue
            if empty := [name for name, cell in row.cells.items() if wanted[name].required and not cell]:
                raise UserError(f"{table.path}, line {row.line}: {empty[0]!r} is empty. Fill it in, or delete the row.")
            row.cells.update({"split": split, label: labels.composed(row.cells[label])})
            kept.append(row)
        if len(kept) < len(rows):
            console.print(f"Skipping {len(rows) - len(kept):,} of the test rows in {table.path} as having no {label}.")
        heading = None if self.group or not kept else self._group_among(table, kept)
        for row in kept:
            row.cells.setdefault("group", row.others[heading] if heading else "")
        return kept

    def _group_among(self, table: Table, rows: Sequence[Row]) -> str | None:
        """The column, such as patient, whose values repeat. If they do not here, they may in another file."""
        likely = [heading for heading in rows[0].others if _GROUP_HEADING.fullmatch(plain(heading))]
        values = {each: [group_key(row.others[each]) for row in rows if row.others[each]] for each in likely}
        found = [heading for heading in likely if len({*values[heading]}) < len(values[heading])]
        if not (found and self.begins_run):
            return found[0] if found else likely[0] if len(likely) == 1 else None
        if found[1:]:
            raise UserError(
                f"{' and '.join(map(repr, found))} in {table.path} could each be the group whose examples must stay on "
                "one side of the split. Give --group-column the widest, such as the patient; or none."
            )
        if empty := [row.line for row in rows if not row.others[found[0]]]:
            raise UserError(
                f"{table.path}, line {empty[0]}: {found[0]!r} is empty, so the row cannot be kept with its group. "
                "Fill it in, or give --group-column none."
            )
        console.print(f"Each {found[0]!r} of {table.path} stays in one split (--group-column none turns that off).")
        return found[0]


def words_of(name: str) -> list[str]:
    """Of "seg_train", "Test images" or "imagesTr", in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_called(name: str, loosely: bool = False) -> str | None:
    """The split that "val", "train_set" or "Test images" means. `loosely` also takes "seg_train"."""
    parts = ["".join(words_of(name)), *(words_of(name) if loosely else ())]
    found = {split for word, split in _SPLIT_WORDS.items() for part in parts if re.fullmatch(word + _FILLER, part)}
    return found.pop() if len(found) == 1 else None


def splits_called(names: Iterable[str], loosely: bool = False) -> dict[str, str | None]:
    """For names that stand side by side. A loose one, such as train_masks, gives way to a plain one."""
    found = {name: split_called(name) for name in sorted({*names})}
    evaluations = [name for name, split in found.items() if split and name.lower().startswith("eval")]
    if len(evaluations) == 1 and [*found.values()].count(VALIDATION) > 1:
        found[evaluations[0]] = TEST
    loose = {name: split_called(name, loosely) for name, split in found.items() if not split}
    return found | {name: split for name, split in loose.items() if split not in found.values()}


def _split_among(table: Table, rows: Sequence[Row]) -> str | None:
    """The column, under any heading, that mostly holds the names of splits, or that marks only the test rows."""
    found = []
    for heading in rows[0].others:
        cells = [row.others[heading] for row in rows]
        splits = splits_called(cells, loosely=True) if len({*cells}) <= _MOST_NAMES else {}
        named = {*splits.values()} - {None}
        is_mostly = {TRAIN} < named and 2 * sum(bool(splits[cell]) for cell in cells) > len(cells)
        if is_mostly or (named - {TRAIN} and [name for name in splits if not split_called(name)] == [""]):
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
