"""Which examples a run trains on and holds out: deciding that once, listing them, and finding them again."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

from training.data.images import cifar, domains, labelled
from training.data.reading import Reading
from training.data.segmentation import cases
from training.data.splits import TRAIN, E, Example, Splits, group_key
from training.data.text import sentences
from training.errors import UserError
from training.output import cell, console
from training.run import Config, Listed, digest
from training.settings import Cifar10, Classifier, CycleGan, OwnData, Segmentation, Settings, Text


def reading(settings: Settings, begins_run: bool = False) -> Reading:
    given = dataclasses.asdict(settings)
    headings = {name.removesuffix("_column"): value for name, value in given.items() if name.endswith("_column")}
    return Reading(**headings, encoding=given.get("encoding"), begins_run=begins_run)


def load(settings: Settings, begins_run: bool = False) -> Splits[Any]:
    """The examples of `--data`, in the splits that it gives them."""
    if isinstance(settings, Cifar10):
        return cifar.load(settings.recipe, settings.data)
    if isinstance(settings, CycleGan):
        return domains.load(settings.data)
    reader = cases if isinstance(settings, Segmentation) else sentences if isinstance(settings, Text) else labelled
    return reader.load(settings.data, reading(settings, begins_run))


def split(config: Config) -> tuple[Splits[Any], Config]:
    """The run's examples, and the config that lists them. A run that resumes has those that it began with."""
    settings, noun = config.settings, config.settings.noun
    found = load(settings, begins_run=not config.examples)
    if config.examples:
        data, rows = as_listed(found, config.examples, noun)
    else:
        rows = listed(data := _new_split(found, settings, noun))
    if config.resolved and config.resolved["data_sha256"] != digest(rows):
        raise UserError(
            f"The run's held_out.csv or trained_on.csv is missing or damaged, and these {noun} do not give them again. "
            "Restore them, or give --data the original ones."
        )
    if isinstance(settings, Classifier) and settings.patience and not data.validation:
        raise UserError("--patience needs a validation split, and this run has none. Start a new run.")
    if isinstance(settings, OwnData) and not data.validation:
        console.print("Note: the test split may not choose the best epoch. Give --validation or --patience for that.")
    return data, dataclasses.replace(config, examples=rows)


def _new_split(found: Splits[E], settings: Settings, noun: str) -> Splits[E]:
    data = found.apart()
    if isinstance(settings, Classifier):
        usual = settings.usual_validation if settings.patience or not data.test else None
        shares = settings.validation or usual, settings.test if isinstance(settings, OwnData) else None
        data = data.drawn(*shares, settings.seed, noun).apart()  # a copy may have another label, or another group
    if count := len(found.everything) - len(data.everything):
        kept = {*map(id, data.everything)}
        console.print(
            f"Leaving {count:,} of the {noun} out of training, or out of validation, since the same ones are in a "
            f"later split, such as {next(each.source for each in found.everything if id(each) not in kept)}."
        )
    data.check(noun)
    return data


def listed(data: Splits[E]) -> list[Listed]:
    return [
        Listed(each.source, cell(each.label), name, hashed(each.group), each.sha256, isinstance(each, labelled.Item))
        for name, examples in data.parts.items()
        for each in examples
    ]


def hashed(group: str) -> str:
    """Run folders get shared, so they do not name a patient."""
    return group and hashlib.sha256(group_key(group).encode(errors="replace")).hexdigest()[:16]


def key(example: Example) -> tuple[str, str]:
    return cell(example.label), example.sha256


def as_listed(found: Splits[E], rows: Sequence[Listed], noun: str) -> tuple[Splits[E], list[Listed]]:
    """The examples of these rows, in their splits and their order; and the rows with the places that they now have."""
    copies, parts = collections.defaultdict(list), collections.defaultdict(list)
    for example in found.everything:
        copies[key(example)].append(example)
    known = {row.sha256 for row in rows}
    faults = [f"{each.source} is new or has changed" for each in found.everything if each.sha256 not in known]
    for row in rows:
        if own := copies[row.key]:
            parts[row.split].append(own.pop(0 if row.split == TRAIN else -1))
        else:
            faults.append(f"{row.source} is missing or has another label")
    if faults:
        raise UserError(f"These are not the {noun} that the run was started on: {faults[0]}. Give --data those.")
    data = Splits.of(parts)
    return data, [row._replace(source=each.source) for row, each in zip(rows, data.everything, strict=True)]
