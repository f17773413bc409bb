"""Which examples `zoo evaluate` scores: never any that the run was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from training.data import labels
from training.data.splits import TEST, TRAIN, VALIDATION, E, Splits
from training.errors import UserError
from training.output import cell, console
from training.recipes.common.study import hashed, key, load
from training.run import Config, Listed

_ALIKE = 0.8  # of all names, that two sets of examples share if one is a copy. Cohorts may both count from 1.png.


def to_score(config: Config, split: str | None, is_own: bool) -> tuple[str, list[Any]]:
    """What to score of the settings' data, and what to call that. `is_own` says that it lies where the run's did."""
    rows, found, noun = config.examples, load(config.settings), config.settings.noun
    if not rows and (is_own or split != "all"):
        raise UserError(
            f"The run has no whole held_out.csv and trained_on.csv, so the {noun} that it trained on cannot be told "
            "from others. `zoo train --resume` writes them from the original data. For new data, give --split all."
        )
    if split == "all":
        name, chosen = split, found.everything
    elif own := _listed_split(rows, found, split, is_own, noun):
        name, chosen = own
    else:
        name = split or (TEST if found.test else VALIDATION if found.validation else "all")
        if not (chosen := found.parts.get(name, found.train)):
            raise UserError(f"The data has no {name} split. Leave --split out.")
        console.print(f"These are not the run's {noun}, so {'all' if name == 'all' else 'those held out'} are scored.")
        groups = {row.group for row in rows if row.split == TRAIN} - {""}
        chosen = _without(chosen, [hashed(each.group) in groups for each in chosen], f"{noun} are of groups that")
    trained = {row.sha256 for row in rows if row.split == TRAIN}
    chosen = _without(chosen, [each.sha256 in trained for each in chosen], f"{noun} are ones that")
    if names := config.resolved.get("class_names"):
        labels.require_known((example.label for example in chosen), names, noun)
    return name, chosen


def _without(examples: list[E], are_seen: Sequence[bool], what: str) -> list[E]:
    if all(are_seen):
        way_out = " If the groups only have the same names, give --split all." if "groups" in what else ""
        raise UserError(f"All of these {what} the run was trained on, so there is nothing to score.{way_out}")
    if any(are_seen):
        console.print(f"Note: {sum(are_seen):,} of the {what} the run was trained on, and are left out.")
    return [example for example, is_seen in zip(examples, are_seen, strict=True) if not is_seen]


def _listed_split(
    listed: Sequence[Listed], found: Splits[E], split: str | None, is_own: bool, noun: str
) -> tuple[str, list[E]] | None:
    """The run's own held-out examples. None if this is other data."""
    name = split or (TEST if any(row.split == TEST for row in listed) else VALIDATION)
    rows, present = [row for row in listed if row.split == name], {key(each): each for each in found.everything}
    if rows and all(row.key in present for row in rows):
        if more := len({each.sha256 for each in found.everything} - {row.sha256 for row in listed}):
            console.print(f"Note: the run's own {name} {noun} are scored, and not the {more:,} new ones.")
        return name, [present[row.key] for row in rows]
    if not (is_own or _is_a_copy(listed, found.everything)):
        return None
    if not rows:
        raise UserError(f"The run has no {split or 'held-out'} split, so there is nothing to score.")
    raise UserError(
        f"The data has changed since the run began, so its {name} {noun} cannot be scored: "
        f"{next(row.source for row in rows if row.key not in present)} is missing or has changed. "
        f"Give --data the original {noun} or new ones only; or give --split all to take what has changed for new."
    )


def _is_a_copy(listed: Sequence[Listed], examples: Sequence[E]) -> bool:
    """Whether most of what was trained on is there. After a conversion, only the names and labels are the same."""
    trained, present = [row for row in listed if row.split == TRAIN], {example.sha256 for example in examples}
    if 2 * sum(row.sha256 in present for row in trained) > len(trained):
        return True
    ours = {(row.label, _name(row.source)) for row in listed}
    theirs = {(cell(example.label), _name(example.source)) for example in examples}
    return len(ours & theirs) > _ALIKE * len(ours | theirs)


def _name(source: str) -> str:
    """A file's name without its suffix, or the line of a table."""
    return source.rpartition(", ")[2] if ", line " in source else Path(source).stem
