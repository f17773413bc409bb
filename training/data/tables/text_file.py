"""Users' text files: their compression, their encodings, and the JSON objects in them."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

import charset_normalizer

from training.errors import UserError
from training.output import console

MAX_BYTES = 2**30  # unpacked; a table is read into memory whole

_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]

# Numbers stay as they were written. NaN is how pandas writes a missing value.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def unpacked_name(path: Path) -> Path:
    return path.with_name(path.stem) if path.suffix.lower() in _OPENERS else path


def read(path: Path, lenient: bool = False) -> str:
    """With `lenient`, UTF-8 with a bad byte may pass for Windows-1252, as it did in runs of version 0.1.0."""
    content = _unpacked(path)
    if content.startswith(_OLD_WORKBOOK):
        raise UserError(f'{path} is an old or encrypted workbook. Save the sheet as .xlsx or "CSV UTF-8".')
    matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    # By the library's own ranking, a few Cyrillic words in UTF-8 would be read as Chinese in UTF-16.
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    is_windows = match is not None and match.encoding == "cp1252"
    if match is None or "\0" in str(match) or (is_windows and not lenient and _is_partly_utf8(content)):
        line = len(re.findall("\r\n?|\n", re.split("[\0\ufffd]", content.decode(errors="replace"), maxsplit=1)[0])) + 1
        raise UserError(f'{path} is not a text table, or is damaged at line {line}. Save it as "CSV UTF-8".')
    if is_windows:
        console.print(f'Note: {path} is not UTF-8, so it is read as Windows-1252. If wrong, save it as "CSV UTF-8".')
    return str(match).replace("\ufeff", "").rstrip("\x1a")


def _unpacked(path: Path) -> bytes:
    if path.stat().st_size <= MAX_BYTES:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            try:
                if len(content := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                    return content
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise UserError(f"{path} cannot be unpacked: {error}. Replace it.") from error
    raise UserError(f"{path} holds more than {MAX_BYTES // 2**30} GiB, the limit for a table. Use a part of it.")


def _is_partly_utf8(content: bytes) -> bool:
    """Whether its accents are mostly UTF-8's, or all of some line's are. Windows-1252 would garble those."""
    lines = [line.decode(errors="replace") for line in content.splitlines() if not line.isascii()]
    bad, accents = (sum(len(re.findall(pattern, line)) for line in lines) for pattern in ("\ufffd", "[^\0-\x7f]"))
    return content.startswith(codecs.BOM_UTF8) or accents >= 2 * bad or any("\ufffd" not in line for line in lines)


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
