"""Training, validation and test examples: as the data gives them, or drawn so that no group is on two sides."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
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
    def group(self) -> str: ...  # its patient, say. Empty if the data has no groups
    @property
    def source(self) -> str: ...  # its file, or its line in one
    @property
    def sha256(self) -> str: ...  # of its content, wherever that lies


E = TypeVar("E", bound=Example)


@dataclasses.dataclass(frozen=True)
class Splits(Generic[E]):
    train: list[E]
    validation: list[E]
    test: list[E]

    @classmethod
    def of(cls, parts: Mapping[str, Iterable[E]]) -> "Splits[E]":
        return cls(*(list(parts.get(name, ())) for name in (TRAIN, VALIDATION, TEST)))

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

    def apart(self) -> "Splits[E]":
        """With no example on two sides. A test example leaves the other splits, and a validation example training."""
        tested, held = ({example.sha256 for example in part} for part in (self.test, self.validation + self.test))
        train = [example for example in self.train if example.sha256 not in held]
        if lost := {example.label for example in self.train} - {example.label for example in train}:
            raise UserError(f"Every training example of {min(lost)!r} is also held out, so none is left to train on.")
        return Splits(train, [example for example in self.validation if example.sha256 not in tested], self.test)

    def drawn(self, validation: float | None, test: float | None, seed: int, noun: str) -> "Splits[E]":
        """With these shares of the training examples moved to the splits that have none."""
        parts, left = self.parts, 1.0
        groups = [group_key(example.group) for example in self.train if example.group]
        choose = _whole_groups if len({*groups}) < len(groups) else _share_of_each_class
        for name, share, stream in ((VALIDATION, validation, []), (TEST, test, [1])):
            if share and not parts[name]:
                held = choose(parts[TRAIN], share / left, np.random.default_rng([seed, SPLIT, *stream]))
                if not any(held):
                    what = "groups (see --group-column)" if choose is _whole_groups else f"different {noun}"
                    raise UserError(f"No class has {what} to spare, so none can be held out for the {name} split.")
                parts[name] = list(itertools.compress(parts[TRAIN], held))
                parts[TRAIN], left = list(itertools.compress(parts[TRAIN], np.logical_not(held))), left - share
        return Splits.of(parts)

    def check(self, noun: str) -> None:
        """Refuse a group that is on two sides, and a class that is only held out."""
        sides, classes = dict[str, str](), sorted({example.label for example in self.train})
        for name, examples in self.parts.items():
            for example in examples:
                if example.group and (other := sides.setdefault(group_key(example.group), name)) != name:
                    raise UserError(
                        f"The group {example.group!r} is in the {other} and the {name} split, at {example.source}. "
                        "Move it to one, or give --split-column none to have the data split anew. "
                        "If the column is no group, give --group-column none."
                    )
            labels.require_known((example.label for example in examples), classes, noun)
            if examples and (absent := sorted({*classes} - {example.label for example in examples})):
                console.print(f"Note: {len(absent)} of the classes have no {name} {noun}, such as {absent[0]}.")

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
