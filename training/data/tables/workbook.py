"""The cells of an Excel workbook, as the texts that it shows."""

import re
import urllib.parse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openpyxl.cell.text import Text
from openpyxl.packaging.manifest import Manifest, Override
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import ARC_STYLE, REL_NS, XLSX
from openpyxl.xml.functions import fromstring

from training.errors import UserError

MAX_BYTES = 2**28  # unpacked, which is about a million rows of five cells
MAX_CELLS = 20_000_000  # counting the empty ones before each row's last

Record = tuple[int, list[str]]  # the line on which a row starts, and its cells


class _Reader(ExcelReader):
    """Finds parts by their relationships, where openpyxl expects their usual names. It leaves escapes as they are."""

    def read_manifest(self) -> None:
        self._members = {urllib.parse.unquote(each.filename).lower(): each for each in self.archive.infolist()}
        book = self._related("")[f"{REL_NS}/officeDocument"]  # the "Strict" kind of workbook has none of this name
        self.package, self._parts = Manifest(Override=[Override(f"/{book}", XLSX)]), self._related(book)
        if styles := self._parts.get(f"{REL_NS}/styles"):
            self._alias(ARC_STYLE, styles)

    def read_strings(self) -> None:
        part = self._parts.get(f"{REL_NS}/sharedStrings")
        strings = fromstring(self.archive.read(part)).iterfind("{*}si") if part in self.valid_files else ()
        self.shared_strings = [Text.from_tree(each).content for each in strings]

    def _related(self, part: str) -> dict[str, str]:
        self._alias(listing := get_rels_path(part).lstrip("/"), listing)
        for each in (related := get_dependents(self.archive, listing)):
            if not self._alias(each.target, each.target) and each.Type.endswith("/worksheet"):
                raise KeyError(each.target)  # openpyxl would pass over the sheet
        return {each.Type: each.target for each in related}

    def _alias(self, name: str, part: str) -> bool:
        """Neither letter case nor percent-encoding counts in the name of a part."""
        if member := self._members.get(urllib.parse.unquote(part).lower()):
            self.archive.NameToInfo[name] = member
            self.valid_files.append(name)
        return member is not None


def is_one(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def sheets(path: Path) -> dict[str, list[Record]]:
    """The rows of each visible sheet that has any, by its name. A formula counts as its saved result."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and extensions
            reader = _Reader(file, read_only=True, data_only=True, keep_links=False)
            if sum(member.file_size for member in reader.archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_BYTES // 2**20} MiB, a workbook's limit. Save it as CSV.")
            reader.read()
            visible = (each for each in reader.wb.worksheets if each.sheet_state == "visible")
            found = {unescape(each.title): list(_rows(path, each)) for each in visible}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the archive, the XML and the library each report damage in their own way
        raise UserError(
            f'{path} is damaged, or is not an .xlsx file of the usual kind. Save it as "Excel Workbook" or "CSV UTF-8".'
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
    if isinstance(value, str):  # an escape is 16 bits, so an emoji takes two
        value = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return re.sub("\r\n?", "\n", value).strip()
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
