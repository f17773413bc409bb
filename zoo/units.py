"""Counts, and amounts of memory, as people write them."""

import math
import numbers
import re
from typing import Any

_FACTORS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")
    return int(value)


def parse_bytes(amount: int | float | str) -> int:
    """Bytes from a number of them, or from text with a unit. GiB counts in powers of 1,024, and GB of 1,000.

    >>> parse_bytes("1.5 GiB"), parse_bytes("2MB"), parse_bytes(4096)
    (1610612736, 2000000, 4096)
    """
    size = amount
    if isinstance(amount, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", amount.lower())):
        size = float(match[1]) * _FACTORS.get(match[2], math.nan)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 1 <= size < math.inf:
        raise ValueError(
            f'{amount!r} is not an amount of memory. Write a number and a unit, such as "6GiB" or "500MB".'
        )
    return int(size)


def format_bytes(size: float) -> str:
    """An amount for people to read.

    >>> format_bytes(327 * 2**20), format_bytes(12 * 2**30), format_bytes(1536)
    ('327 MiB', '12.0 GiB', '1.5 KiB')
    """
    unit, shift = ("GiB", 30) if size >= 10 * 2**30 else ("MiB", 20) if size >= 2**20 else ("KiB", 10)
    count = size / 2**shift
    return f"{count:,.{0 if count >= 100 else 1}f} {unit}"
