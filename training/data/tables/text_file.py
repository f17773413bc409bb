"""Users' text files: their compression, their encodings, and the JSON objects in them."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

import webencodings

from training.errors import UserError

MAX_BYTES = 2**30  # unpacked; a table is read into memory whole

_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

# Numbers stay as they were written. NaN is how pandas writes a missing value.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def unpacked_name(path: Path) -> Path:
    return path.with_name(path.stem) if path.suffix.lower() in _OPENERS else path


def read(path: Path, encoding: str | None = None) -> str:
    """A byte-order mark says what the encoding is. Without one, it is `encoding`, or else UTF-8."""
    content = _unpacked(path)
    if content.startswith(_OLD_WORKBOOK):
        raise UserError(f'{path} is an old or encrypted workbook. Save the sheet as .xlsx or "CSV UTF-8".')
    try:
        text, _ = webencodings.decode(content, encoding or "utf-8", errors="strict")
        if "\0" not in text:  # as in a binary file, or in UTF-16 without its mark
            return text.replace("\ufeff", "").rstrip("\x1a")
    except UnicodeError:
        text, _ = webencodings.decode(content, encoding or "utf-8", errors="replace")
    line = len(re.findall("\r\n?|\n", good := re.split("[\0\ufffd]", text, maxsplit=1)[0])) + 1
    fault = "has a NUL byte" if text[len(good)] == "\0" else f"is not {encoding or 'UTF-8'} text"
    raise UserError(
        f'{path}, line {line} {fault}. Save the file as "CSV UTF-8", or name its encoding with --encoding, '
        "such as windows-1252, windows-1250, windows-1251, shift_jis or utf-16le."
    )


def _unpacked(path: Path) -> bytes:
    if path.stat().st_size <= MAX_BYTES:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            try:
                if len(content := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                    return content
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise UserError(f"{path} cannot be unpacked: {error}. Replace it.") from error
    raise UserError(f"{path} holds more than {MAX_BYTES // 2**30} GiB, the limit for a table. Use a part of it.")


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
