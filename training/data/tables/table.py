"""The one reader of users' tables: CSV, TSV, JSON Lines and Excel workbooks."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from training.data.tables import delimited, text_file, workbook
from training.data.tables.workbook import Record
from training.errors import UserError
from training.output import console

SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".xlsx")

_MAX_TITLE_ROWS = 50
# CoLA is the one task of GLUE whose files have no header.
_COLA_HEADER, _COLA_ROW = ("\t", 0, ["source", "label", "mark", "sentence"]), re.compile(r"[\w-]+\t[01]\t[*?]*\t.")
_Header = tuple[str, int, list[str]]  # its delimiter or its sheet, its line and its cells


@dataclasses.dataclass(frozen=True)
class Column:
    headings: tuple[str, ...]
    """What it may be called. Letter case, spaces and punctuation do not count."""
    flag: str | None = None
    """The flag with which the user names it, for messages."""
    required: bool = True

    def called(self, heading: str | None) -> "Column":
        """This column under the heading that the user gave, if any."""
        return self if heading is None else dataclasses.replace(self, headings=(heading,), required=True)

    def positions(self, cells: Sequence[str]) -> list[int]:
        wanted = set(map(plain, self.headings))
        return [at for at, cell in enumerate(cells) if plain(cell) in wanted]


Columns = Mapping[str, Column]


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By the caller's names for the columns, stripped. An optional column that the table lacks is left out."""
    others: dict[str, str]
    """The rest of the row, by the table's own headings."""


def is_named_so(path: Path) -> bool:
    return text_file.unpacked_name(path).suffix.lower() in SUFFIXES


class Table:
    """A file, read once. `encoding` is for `text_file.read`."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._sheets = workbook.sheets(path) if workbook.is_one(path) else None
        self.text = text_file.read(path, encoding) if self._sheets is None else ""
        is_json = text_file.unpacked_name(path).suffix.lower() in (".jsonl", ".ndjson", ".json")
        is_json = self._sheets is None and (is_json or self.text.lstrip()[:2] == '{"')
        self._objects = text_file.json_objects(path, self.text) if is_json else None

    def has(self, columns: Columns) -> list[str]:
        """The sheets in which a header names every required column. Any other table counts as one sheet."""
        found = (part for part, _, cells in self._possible_headers() if not _lacks(cells, columns))
        return list(dict.fromkeys(found))[: None if self._sheets else 1]

    def rows(self, columns: Columns, keep_empty: bool = False) -> list[Row]:
        """Those below the header, which is the first row that names every required column.

        With `keep_empty`, empty rows among the others are kept.
        """
        part, header_line, header = self._header(columns)
        positions = self._positions(header_line, header, columns)
        others: dict[str, int] = {}
        for at in (at for at in range(len(header)) if at not in positions.values()):
            others[header[at] if header[at] not in ("", *others) else f"{header[at] or 'column'} {at + 1}"] = at
        records = self._records(part, header_line, header, [*positions.values()])
        rows = []
        for line, cells in _kept(records, len(header), keep_empty):
            if any(cells[len(header) :]) and self._sheets is None:  # in a sheet, that is a remark beside the table
                raise UserError(
                    f"{self.path}, line {line}: there are {len(cells)} cells under {len(header)} headings. "
                    f"Put quotes around a cell that holds {part!r}."
                )
            cells = [*cells, *[""] * (len(header) - len(cells))]
            if cells[: len(header)] != header:  # as it is again in tables that were joined
                rows.append(Row(line, *({name: cells[at] for name, at in own.items()} for own in (positions, others))))
        if not rows:
            raise UserError(f"{self.path} has no rows below its header.")
        return rows

    def _possible_headers(self) -> list[_Header]:
        if _COLA_ROW.match(self.text):
            return [_COLA_HEADER]
        if self._objects is not None:
            return [("", self._objects[0][0], list(dict.fromkeys(key for _, each in self._objects for key in each)))]
        if self._sheets is not None:
            tops = ((name, *row) for name, rows in self._sheets.items() for row in rows[:_MAX_TITLE_ROWS])
            return [top for top in tops if any(top[2])]
        return delimited.possible_headers(self.text, _MAX_TITLE_ROWS)

    def _header(self, columns: Columns) -> _Header:
        if not (candidates := self._possible_headers()):
            raise UserError(f"{self.path} is empty.")

        def rank(candidate: _Header) -> tuple[int, int, int]:
            """The first line that has every column, cut into the most cells; or else the nearest to that."""
            _, line, cells = candidate
            if lacking := len(_lacks(cells, columns)):
                return lacking, 0, -len(cells)
            return (0, 0, 0) if self._sheets else (0, line, -len(cells))

        part, line, header = min(candidates, key=rank)
        if missing := _lacks(header, columns):
            column, cells = columns[missing[0]], ", ".join(repr(cell[:40]) for cell in header[:12])
            way_out = f"Name it with {column.flag}, or add" if column.flag else "Add"
            raise UserError(
                f"{self.path} has no {missing[0]} column: line {line} has {cells}. "
                f"{way_out} a header row that calls it {' or '.join(map(repr, column.headings[:3]))}."
            )
        if self._sheets and (rest := [name for name in self._sheets if name != part]):
            console.print(f"Note: the sheet {part!r} of {self.path} is read, and not {', '.join(map(repr, rest))}.")
        return part, line, header

    def _positions(self, line: int, header: list[str], columns: Columns) -> dict[str, int]:
        found = {name: column.positions(header) for name, column in columns.items()}
        for name, own in found.items():
            if len(own) > 1:
                choose = f"name it with {columns[name].flag}, or " if columns[name].flag else ""
                raise UserError(
                    f"{self.path}, line {line}: {' and '.join(repr(header[at]) for at in own)} could each be the "
                    f"{name} column. Choose one: {choose}rename the rest."
                )
        return {name: own[0] for name, own in found.items() if own}

    def _records(self, part: str, header_line: int, header: list[str], wanted: list[int]) -> list[Record]:
        if self._sheets is not None:
            return self._sheets[part][header_line:]
        if self._objects is None:
            return delimited.body(self.path, self.text, part, header_line, len(header))

        def cell(line: int, at: int, value: object) -> str:
            if isinstance(value, list | dict) and at in wanted:
                raise UserError(f"{self.path}, line {line}: {header[at]!r} holds several values, and must hold one.")
            return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value).strip()

        return [(n, [cell(n, at, each.get(key)) for at, key in enumerate(header)]) for n, each in self._objects]


def _kept(records: list[Record], width: int, keep_empty: bool) -> list[Record]:
    """Empty lines at the end never count, nor do the empty rows that spreadsheets add there."""
    if not keep_empty:
        return [record for record in records if any(record[1])]
    last = max((line for line, cells in records if any(cells) or (cells and width == 1)), default=0)
    return [(line, cells) for line, cells in records if line <= last]


def _lacks(cells: list[str], columns: Columns) -> list[str]:
    return [name for name, column in columns.items() if column.required and not column.positions(cells)]


def plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))
