"""Classes and splits, for any kind of labelled data."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from training.data import table
from training.data.sampler import SPLIT
from training.errors import UserError
from training.output import console

_Item = TypeVar("_Item")

LABEL_COLUMN = table.Column(("label", "class", "category", "class name", "labels", "target"), "--label-column")
SPLIT_COLUMN = table.Column(("split", "subset"), required=False)
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def composed(text: str) -> str:
    """macOS stores é as e and an accent."""
    return unicodedata.normalize("NFC", text)


def held_out_split(names: Iterable[str]) -> str:
    """The validation split, or else the test split."""
    names = set(names)
    if {"validation", "test"} <= names:
        console.print("The validation split is the held-out one. The test split is not used.")
    return "validation" if "validation" in names else "test"


def refuse_respelt(labels: set[str], data: str) -> None:
    seen: dict[str, str] = {}
    for label in sorted(labels):
        plain = re.sub(r"\.0*$", "", " ".join(unicodedata.normalize("NFKC", label).split()))  # 1.0 is 1
        key = plain.casefold() if len(plain) > 1 else plain  # a data set of characters has both A and a
        if (other := seen.setdefault(key, label)) != label:
            raise UserError(f"{data} has the classes {other!r} and {label!r}. Spell them alike, or rename one.")


def require_known(labels: Iterable[str], class_names: Sequence[str], noun: str) -> None:
    if unknown := sorted({*labels} - {*class_names}):
        raise UserError(
            f"The held-out {noun} have the class {unknown[0]!r}, which is not among the training classes "
            f"({', '.join(class_names[:20])}{', ...' if class_names[20:] else ''}). Rename it, or leave it out."
        )


def split(
    items: Sequence[_Item], keys: Sequence[tuple[str, str]], share: float, seed: int
) -> tuple[list[_Item], list[_Item]]:
    """The items to train on, and the `share` of each class that is held out. Each one's key is (label, digest).

    That is at least one example, and never all. Copies stay together.
    """
    classes = collections.defaultdict(set)
    for label, digest in keys:
        classes[label].add(digest)
    random, held = np.random.default_rng([seed, SPLIT]), set()
    for label, digests in sorted(classes.items()):
        count = min(max(1, round(share * len(digests))), len(digests) - 1)
        held |= {(label, digest) for digest in random.permutation(sorted(digests))[:count].tolist()}
    pairs = list(zip(items, keys, strict=True))
    return [item for item, key in pairs if key not in held], [item for item, key in pairs if key in held]
