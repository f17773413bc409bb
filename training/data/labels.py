"""Class names, and the mistakes in them that would make classes of their own."""

import decimal
import re
import unicodedata
from collections.abc import Iterable, Sequence

from training.errors import UserError
from training.output import console

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z]+(/0)?[!?])")
_MISSING = {"na", "n/a", "n.a.", "<na>", "nan", "null", "?", "-", "."}
_CODES = ("[A-Z]{2}", r"\W+")  # where all labels are so, NA or - is a class like the others
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?")
_GENOTYPE = re.compile(r".|(?:([a-z])(?:/?\1)+)+", re.IGNORECASE)  # such as Aa or AaBb; or one character


def composed(text: str) -> str:
    """macOS stores é as e and an accent."""
    return unicodedata.normalize("NFC", text)


def plain(name: str) -> str:
    """One spelling for names that differ in their spaces, or as the numbers 1, 01 and 1.0 do."""
    name = " ".join(unicodedata.normalize("NFKC", name).split())
    if not _NUMBER.fullmatch(name) or re.search(r",\d{3}$", name):  # 1,000 may be a thousand
        return name.removesuffix(".")
    return format(decimal.Decimal(name.replace(",", ".")).normalize(decimal.Context(prec=len(name))), "f")


def check(labels: set[str], data: str) -> None:
    """Refuse two spellings of one class, and a mark for a missing value."""
    seen: dict[str, list[str]] = {}
    for label in sorted(labels):
        seen.setdefault(plain(label).casefold(), []).append(label)
    for key, alike in seen.items():
        if len({*map(plain, alike)}) < len(alike) or (alike[1:] and not _GENOTYPE.fullmatch(key)):
            raise UserError(f"{data} has the classes {_named(alike)}. Spell them alike, or rename one.")
    if by_case := [alike for alike in seen.values() if alike[1:]]:
        console.print(f"Note: {_named(by_case[0])} differ only in their capitals, and are separate classes.")

    marks = sorted(label for label in labels if label.casefold() in _MISSING or _SPREADSHEET_ERROR.fullmatch(label))
    rest = labels - {*marks}
    numbers = rest - {"None"}  # which among names is a usual class
    if len(numbers) > 1 and all(map(_NUMBER.fullmatch, numbers)):
        marks, rest = sorted(labels - numbers), numbers
    if marks and not any(all(re.fullmatch(kind, label) for label in labels) for kind in _CODES):
        raise UserError(
            f"{data} has the label {_named(marks)} beside {_named(sorted(rest)[:5])}, and that marks a missing value. "
            "Fill those labels in or delete their examples; or rename it, if it is a class."
        )
    if marks:
        console.print(f"Note: {_named(marks)} is taken as a class. If it marks a missing label, delete its examples.")


def class_names(labels: Iterable[str]) -> list[str]:
    if len(names := sorted({*labels})) < 2:
        found = f"only the class {names[0]!r}" if names else "no examples"
        raise UserError(f"The training set has {found}. Give --data all of the classes, and check --label-column.")
    return names


def require_known(labels: Iterable[str], class_names: Sequence[str], noun: str) -> None:
    if unknown := sorted({*labels} - {*class_names}):
        raise UserError(
            f"The held-out {noun} have the class {unknown[0]!r}, which is not among the training classes "
            f"({', '.join(class_names[:20])}{', ...' if class_names[20:] else ''}). Rename it, or leave it out."
        )


def _named(labels: Sequence[str]) -> str:
    return " and ".join(map(repr, labels))
