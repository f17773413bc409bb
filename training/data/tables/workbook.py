"""The cells of an Excel workbook, as the texts that it shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl

from training.errors import UserError

MAX_BYTES = 2**28  # unpacked, which is about a million rows of five cells
MAX_CELLS = 20_000_000  # counting the empty ones before each row's last

Record = tuple[int, list[str]]  # the line on which a row starts, and its cells


def is_one(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def sheets(path: Path) -> dict[str, list[Record]]:
    """The rows of each visible sheet that has any, by its name. A formula counts as its saved result."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_BYTES // 2**20} MiB, a workbook's limit. Save it as CSV.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            found = {each.title: list(_rows(path, each)) for each in book.worksheets if each.sheet_state == "visible"}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the archive, the XML and the library each report damage in their own way
        raise UserError(
            f'{path} is damaged, or is not an .xlsx file. Save the sheet as .xlsx or "CSV UTF-8".'
        ) from error
    return {name: rows for name, rows in found.items() if any(any(cells) for _, cells in rows)}


def _rows(path: Path, sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs write wrong ones, which would cut the sheet short
    count = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        if (count := count + len(row) + 1) > MAX_CELLS:
            raise UserError(f"{path} has over {MAX_CELLS:,} cells in the sheet {sheet.title!r}. Save it as CSV.")
        yield line, [_text(cell) for cell in row]


def _text(cell: Any) -> str:
    value = int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # an ID that is shown as 007
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value).strip()
