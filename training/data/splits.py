"""Training, validation and test examples: as the data gives them, or drawn so that no group is on two sides."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from training.data import labels
from training.data.sampler import SPLIT
from training.errors import UserError
from training.output import console

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_GROUPS_TRIED = 20_000  # over all attempts at a balanced choice, so a few groups get many attempts
_NONE_HELD_OUT, _NONE_TRAINED_ON = 10, 1000  # what such a class adds to the imbalance, which is otherwise below 1


class Example(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def group(self) -> str:
        """Its patient, say. Empty if the data has no groups."""

    @property
    def source(self) -> str:
        """Its file, or its line in one."""

    @property
    def sha256(self) -> str:
        """Of its content, wherever that lies."""


E = TypeVar("E", bound=Example)


@dataclasses.dataclass(frozen=True)
class Splits(Generic[E]):
    train: list[E]
    validation: list[E]
    test: list[E]

    @classmethod
    def of(cls, parts: Mapping[str, Iterable[E]], as_released: bool = False) -> "Splits[E]":
        """In a run of version 0.1.0, a test split beside a validation split played no part."""
        train, validation, test = (list(parts.get(name, ())) for name in (TRAIN, VALIDATION, TEST))
        return cls(train, validation, [] if as_released and validation else test)

    @property
    def parts(self) -> dict[str, list[E]]:
        return {TRAIN: self.train, VALIDATION: self.validation, TEST: self.test}

    @property
    def everything(self) -> list[E]:
        return [*self.train, *self.validation, *self.test]

    @property
    def held_out(self) -> list[E]:
        """What is scored after each epoch. Only the validation split may decide anything."""
        return self.validation or self.test

    def digest(self, key: Callable[[E], object] = lambda example: (example.label, example.sha256)) -> str:
        """Identifies the examples, their labels, their order and their split, wherever they lie."""
        parts = [self.train, self.held_out, *[self.test] * bool(self.validation and self.test)]
        return hashlib.sha256(ascii([list(map(key, part)) for part in parts]).encode()).hexdigest()

    def drawn(self, validation: float | None, test: float | None, seed: int, noun: str) -> "Splits[E]":
        """With these shares of the training examples moved to the splits that have none."""
        train, parts, left = self.train, self.parts, 1.0
        for name, share, stream in ((VALIDATION, validation, []), (TEST, test, [1])):
            if share and not parts[name]:
                choose = _whole_groups if train[0].group else _share_of_each_class
                held = choose(train, share / left, np.random.default_rng([seed, SPLIT, *stream]))
                if not any(held):
                    what = "groups" if train[0].group else f"different {noun}"
                    raise UserError(f"No class has {what} to spare, so none can be held out for the {name} split.")
                parts[name] = [example for example, is_held in zip(train, held, strict=True) if is_held]
                train, left = (
                    [example for example, is_held in zip(train, held, strict=True) if not is_held],
                    left - share,
                )
        return Splits(train, parts[VALIDATION], parts[TEST])

    def check(self, class_names: Sequence[str], noun: str) -> None:
        """Refuse a group that is on two sides, and note what else would make a score say less than it seems to."""
        sides: dict[str, str] = {}
        trained = {example.sha256 for example in self.train}
        for name, examples in self.parts.items():
            for example in examples:
                if example.group and (other := sides.setdefault(group_key(example.group), name)) != name:
                    raise UserError(
                        f"The group {example.group!r} is in the {other} and the {name} split, at {example.source}. "
                        "Move it to one, or give --split-column none to have the data split anew."
                    )
            if name == TRAIN or not examples:
                continue
            labels.require_known((example.label for example in examples), class_names, noun)
            if absent := sorted({*class_names} - {example.label for example in examples}):
                console.print(f"Note: {len(absent)} of the classes have no {name} {noun}, such as {absent[0]}.")
            if copies := [example.source for example in examples if example.sha256 in trained]:
                console.print(f"Note: {len(copies)} of the {name} {noun} are also trained on, such as {copies[0]}.")

    def describe(self) -> str:
        counts = [f"{len(self.parts[name]):,} for {name}" for name in (VALIDATION, TEST) if self.parts[name]]
        return f"with {len(self.validation) + len(self.test):,} held out ({' and '.join(counts)})"


def group_key(group: str) -> str:
    """Two spellings of one patient must not pass for two patients."""
    return labels.plain(group).casefold()


def _share_of_each_class(examples: Sequence[Example], share: float, random: np.random.Generator) -> list[bool]:
    """Whether each is held out. That is at least one of each class, and never all. Copies stay together."""
    classes, held = collections.defaultdict(set), set()
    for example in examples:
        classes[example.label].add(example.sha256)
    for label, digests in sorted(classes.items()):
        count = min(max(1, round(share * len(digests))), len(digests) - 1)
        held |= {(label, digest) for digest in random.permutation(sorted(digests))[:count].tolist()}
    return [(example.label, example.sha256) in held for example in examples]


def _whole_groups(examples: Sequence[Example], share: float, random: np.random.Generator) -> list[bool]:
    """Which are held out. In random orders, groups change sides while that brings the classes nearer `share`."""
    totals = collections.Counter(example.label for example in examples)
    groups = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for example in examples:
        groups[group_key(example.group)][example.label] += 1

    def imbalance(label: str, count: int) -> float:
        return (count / totals[label] - share) ** 2 + {0: _NONE_HELD_OUT, totals[label]: _NONE_TRAINED_ON}.get(count, 0)

    def attempt() -> tuple[float, set[str]]:
        held, counts, is_better = set[str](), dict.fromkeys(totals, 0), True
        while is_better:
            is_better = False
            for group in random.permutation(sorted(groups)).tolist():
                moved = {label: counts[label] + (-n if group in held else n) for label, n in groups[group].items()}
                if sum(imbalance(label, n) - imbalance(label, counts[label]) for label, n in moved.items()) < -1e-12:
                    held ^= {group}
                    counts |= moved
                    is_better = True
        return sum(imbalance(label, counts[label]) for label in sorted(totals)), held

    _, held = min((attempt() for _ in range(max(_GROUPS_TRIED // max(len(groups), 50), 1))), key=lambda each: each[0])
    return [group_key(example.group) in held for example in examples]
