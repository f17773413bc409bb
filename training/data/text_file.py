"""Users' text files: their encodings, their lines, and the JSON objects in them."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from training.errors import UserError
from training.output import console

MAX_BYTES = 2**30  # a table is read into memory whole

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, .xls
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]

# Numbers stay as they were written. NaN is how pandas writes a missing value.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def lines(path: Path) -> Iterator[str]:
    return iter(io.StringIO(read(path), newline=None))


def read(path: Path, tell: bool = False) -> str:
    """With `tell`, reading it as Windows-1252 gets a note."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for a table. Use a part of it.")
    content = path.read_bytes()
    if content.startswith(_WORKBOOKS):
        raise UserError(f'{path} is a workbook or an archive. Save the sheet as "CSV UTF-8", or unpack the archive.')
    matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    # By the library's own ranking, a few Cyrillic words in UTF-8 would be read as Chinese in UTF-16.
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None or "\0" in str(match):
        line = re.split("[\0\ufffd]", content.decode(errors="replace"), maxsplit=1)[0].count("\n") + 1
        raise UserError(f'{path} is not a text table, or is damaged at line {line}. Save it as "CSV UTF-8".')
    if tell and match.encoding == "cp1252":
        console.print(f'Note: {path} is not UTF-8, so it is read as Windows-1252. If wrong, save it as "CSV UTF-8".')
    return str(match).replace("\ufeff", "").rstrip("\x1a")


def json_objects(path: Path, text: str) -> list[tuple[int, dict[str, Any]]]:
    """Each object with its line, or with its place if they are in one array."""
    is_array = text.lstrip().startswith("[")
    objects: list[tuple[int, Any]] = []
    for line, source in enumerate([text] if is_array else io.StringIO(text, newline=None), 1):
        try:
            parsed = _JSON.decode(source) if source.strip() else {}
        except (json.JSONDecodeError, RecursionError) as error:
            where, fault = getattr(error, "lineno", 1) if is_array else line, getattr(error, "msg", "")
            raise UserError(f"{path}, line {where} is not JSON: {fault}. Write one object on each line.") from error
        objects += enumerate(parsed, 1) if is_array else [(line, parsed)] * (parsed != {})
    if not objects:
        raise UserError(f"{path} is empty.")
    if odd := [line for line, each in objects if not isinstance(each, dict)]:
        raise UserError(f'{path}, line {odd[0]} is not an object. Write each as {{"text": ..., "label": ...}}.')
    return objects
