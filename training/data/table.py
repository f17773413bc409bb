"""The one reader of users' tables: CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import csv
import dataclasses
import io
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from training.data import text_file
from training.errors import UserError

_DELIMITERS = "\t,;|"
_MAX_TITLE_ROWS = 50
_Record = tuple[int, list[str]]  # the line on which a row starts, and its cells

csv.field_size_limit(max(csv.field_size_limit(), text_file.MAX_BYTES))  # the module has one limit for the process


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

    def positions(self, cells: list[str]) -> list[int]:
        wanted = set(map(_plain, self.headings))
        return [at for at, cell in enumerate(cells) if _plain(cell) in wanted]


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By the caller's names for the columns, stripped. An optional column that the table lacks is left out."""


def read(path: Path, columns: Mapping[str, Column], header: Sequence[str] | None = None) -> list[Row]:
    """The rows below the header, which is the first row that names every required column.

    `header` stands in for that of a TSV which has none.
    """
    text = text_file.read(path, tell=True)
    if _is_json(path, text):
        delimiter, (header_line, header, records) = "", _from_json(path, text, columns)
    else:
        delimiter, header_line, header = ("\t", 0, list(header)) if header else _find_header(path, text, columns)
        records = _body(path, text, delimiter, header_line, len(header))
    positions = {}
    for name, column in columns.items():
        found = column.positions(header)
        if len(found) > 1:
            choose = f"name it with {column.flag}, or " if column.flag else ""
            raise UserError(
                f"{path}, line {header_line}: {' and '.join(repr(header[at]) for at in found)} could each be the "
                f"{name} column. Choose one: {choose}rename the rest."
            )
        if found:
            positions[name] = found[0]

    rows = []
    for line, cells in records:
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: there are {len(cells)} cells under {len(header)} headings. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        cells += [""] * (len(header) - len(cells))
        if cells[: len(header)] == header:  # tables that were joined
            continue
        for name, at in positions.items():
            if columns[name].required and not cells[at]:
                raise UserError(f"{path}, line {line}: {header[at]!r} is empty. Fill it in, or delete the row.")
        rows.append(Row(line, {name: cells[at] for name, at in positions.items()}))
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return rows


def has(path: Path, columns: Mapping[str, Column]) -> bool:
    """Whether the table has a header with every required column."""
    text = text_file.read(path)
    try:
        return bool((_from_json if _is_json(path, text) else _find_header)(path, text, columns))
    except UserError:
        return False


def _is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip()[:2] == '{"'


def _from_json(path: Path, text: str, columns: Mapping[str, Column]) -> tuple[int, list[str], list[_Record]]:
    """The first line, the keys, and the objects as rows."""
    objects = text_file.json_objects(path, text)
    header = list(dict.fromkeys(key for _, each in objects for key in each))
    _require(path, objects[0][0], header, columns)
    wanted = {header[at] for column in columns.values() for at in column.positions(header)}

    def cell(line: int, key: str, value: object) -> str:
        if isinstance(value, list | dict) and key in wanted:
            raise UserError(f"{path}, line {line}: {key!r} holds several values, and must hold one.")
        return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value).strip()

    records = [(line, [cell(line, key, each.get(key)) for key in header]) for line, each in objects]
    return objects[0][0], header, records


def _lacks(cells: list[str], columns: Mapping[str, Column]) -> list[str]:
    return [name for name, column in columns.items() if column.required and not column.positions(cells)]


def _require(path: Path, line: int, header: list[str], columns: Mapping[str, Column]) -> None:
    if missing := _lacks(header, columns):
        column = columns[missing[0]]
        way_out = f"Name it with {column.flag}, or add" if column.flag else "Add"
        raise UserError(
            f"{path} has no {missing[0]} column: line {line} has {', '.join(repr(cell[:40]) for cell in header[:12])}. "
            f"{way_out} a header row that calls it {' or '.join(map(repr, column.headings[:3]))}."
        )


def _find_header(path: Path, text: str, columns: Mapping[str, Column]) -> tuple[str, int, list[str]]:
    lines = itertools.islice(enumerate(io.StringIO(text, newline=None), 1), _MAX_TITLE_ROWS)
    candidates = [
        (delimiter, number, cells)
        for number, line in lines
        for delimiter in _DELIMITERS
        for _, cells in _records(line, delimiter, strict=False)
    ]
    if not candidates:
        raise UserError(f"{path} is empty.")

    best = min(candidates, key=lambda each: (count := len(_lacks(each[2], columns)), -len(each[2]) if count else 0))
    _require(path, best[1], best[2], columns)
    return best


def _body(path: Path, text: str, delimiter: str, header_line: int, width: int) -> list[_Record]:
    """Spreadsheets quote cells, but in a TSV from a program, such as GLUE's, a quote is only a character."""
    body = "".join(itertools.islice(io.StringIO(text, newline=None), header_line, None))
    literal = None
    if delimiter == "\t":
        lines = enumerate(body.split("\n"), header_line + 1)
        literal = [(number, [cell.strip() for cell in line.split("\t")]) for number, line in lines if line.strip()]
        if any(len(cells) != width for _, cells in literal):
            literal = None
    try:
        quoted = list(_records(body, delimiter, first_line=header_line + 1))
    except csv.Error as error:
        if literal is None:
            raise UserError(f"{path}, {error}. Close the quote, and write a quote inside a cell twice.") from error
        return literal
    # If each line is a whole row, a quote that runs over a line's or a cell's end has swallowed what follows.
    swallowed = any(len(cells) != width or any("\n" in cell for cell in cells) for _, cells in quoted)
    return literal if literal and swallowed else quoted


def _records(text: str, delimiter: str, first_line: int = 1, strict: bool = True) -> Iterator[_Record]:
    """The rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = first_line + reader.line_num
    except csv.Error as error:
        raise csv.Error(f"line {line}: a quoted cell does not end where it should ({error})") from error


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))
