"""The rows of CSV and TSV files, as people, spreadsheets and R save them."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

from training.data.tables import text_file
from training.data.tables.workbook import Record
from training.errors import UserError
from training.output import console

_DELIMITERS = "\t,;|"

csv.field_size_limit(max(csv.field_size_limit(), text_file.MAX_BYTES))  # the module has one limit for the process


def possible_headers(text: str, count: int) -> list[tuple[str, int, list[str]]]:
    """Each of the first `count` lines, cut at each delimiter: the delimiter, the line's number and its cells."""
    return [
        (delimiter, number, cells)
        for number, line in itertools.islice(enumerate(io.StringIO(text, newline=None), 1), count)
        for delimiter in _DELIMITERS + " " * line.startswith('"')  # R's write.table puts spaces between quoted cells
        for _, cells in _records(line, delimiter, strict=False)
        if any(cells)
    ]


def body(path: Path, text: str, delimiter: str, header_line: int, width: int) -> list[Record]:
    """The rows below a header of `width` cells. An empty line has no cells."""
    *above, below = [*itertools.islice(lines := io.StringIO(text, newline=None), header_line), lines.read()]
    records = _quoted_or_literal(path, below, delimiter, header_line + 1, width)
    like_r = delimiter in "\t " and "".join(above[-1:]).startswith('"')
    if _has_row_names([cells for _, cells in records if cells], width, like_r):
        console.print(f"Note: the first column of {path} has no heading, and is taken for the names of the rows.")
        return [(line, cells[1:]) for line, cells in records]
    return records


def _quoted_or_literal(path: Path, text: str, delimiter: str, first_line: int, width: int) -> list[Record]:
    """Spreadsheets quote cells, but in a TSV from a program, such as GLUE's, a quote is only a character."""
    literal = None
    if delimiter == "\t":
        lines = enumerate(text.split("\n"), first_line)
        literal = [(at, [cell.strip() for cell in line.split("\t")] if line else []) for at, line in lines]
        if any(len(cells) != width for _, cells in literal if any(cells)):
            literal = None
    try:
        quoted = list(_records(text, delimiter, first_line))
    except csv.Error as error:
        if literal is None:
            raise UserError(f"{path}, {error}. Close the quote, and write a quote inside a cell twice.") from error
        return literal
    # If each line is a whole row, a quote that runs over a line's or a cell's end has swallowed what follows.
    swallowed = any(len(cells) != width or any("\n" in cell for cell in cells) for _, cells in quoted if any(cells))
    return literal if literal and swallowed else quoted


def _has_row_names(rows: list[list[str]], width: int, like_r: bool) -> bool:
    """R starts each row with a name of its own, and gives that column no heading."""
    if not rows or any(len(cells) != width + 1 for cells in rows) or not any(cells[-1] for cells in rows):
        return False
    names = {cells[0] for cells in rows}
    return len(names) == len(rows) and (like_r or all(name.isdecimal() for name in names))


def _records(text: str, delimiter: str, first_line: int = 1, strict: bool = True) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise csv.Error(f"line {line}: a quoted cell does not end where it should ({error})") from error
