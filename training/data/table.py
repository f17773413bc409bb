"""The one reader of users' tables: CSV and TSV, as people and spreadsheets save them."""

import codecs
import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from training.errors import UserError
from training.output import console

_DELIMITERS = "\t,;|"
_MAX_TITLE_ROWS = 50
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, .xls
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

_Record = tuple[int, list[str]]  # the line on which a row starts, and its cells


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


def read(path: Path, columns: Mapping[str, Column]) -> list[Row]:
    """The rows below the header, which is the first row that names every required column."""
    text = _decode(path)
    delimiter, header_line, header = _find_header(path, text, columns)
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
    for line, cells in _body(path, text, delimiter, header_line, len(header)):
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


def _decode(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith(_WORKBOOKS):
        raise UserError(f'{path} is a workbook or an archive. Save the sheet as "CSV UTF-8", or unpack the archive.')
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
        if "\0" not in text:
            console.print(
                f'Note: {path} is not UTF-8, so it is read as Windows-1252. If wrong, save it as "CSV UTF-8".'
            )
    if "\0" in text:
        raise UserError(f'{path} is not a text table. Save it as "CSV UTF-8".')
    return text.replace("\ufeff", "").rstrip("\x1a")


def _find_header(path: Path, text: str, columns: Mapping[str, Column]) -> tuple[str, int, list[str]]:
    required = {name: column for name, column in columns.items() if column.required}
    lines = itertools.islice(enumerate(io.StringIO(text, newline=None), 1), _MAX_TITLE_ROWS)
    candidates = [
        (delimiter, number, cells)
        for number, line in lines
        for delimiter in _DELIMITERS
        for _, cells in _records(line[: csv.field_size_limit()], delimiter, strict=False)
    ]
    if not candidates:
        raise UserError(f"{path} is empty.")

    def lacks(cells: list[str]) -> list[str]:
        return [name for name, column in required.items() if not column.positions(cells)]

    best = min(candidates, key=lambda each: (len(lacks(each[2])), -len(each[2]) if lacks(each[2]) else 0))
    if missing := lacks(best[2]):
        column = required[missing[0]]
        way_out = f"Name it with {column.flag}, or add" if column.flag else "Add"
        raise UserError(
            f"{path} has no {missing[0]} column: line {best[1]} has {', '.join(map(repr, best[2][:12]))}. "
            f"{way_out} a header row that calls it {' or '.join(map(repr, column.headings[:3]))}."
        )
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
    # If each line is a whole row, a quote that runs over lines has swallowed rows.
    return literal if literal and any("\n" in cell for _, cells in quoted for cell in cells) else quoted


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
