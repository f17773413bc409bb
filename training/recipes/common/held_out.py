"""Which examples `zoo evaluate` scores: never, silently, any that the run was trained on."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from training.data import labels
from training.data.splits import TEST, TRAIN, VALIDATION, E, Splits, group_key
from training.errors import UserError
from training.output import cell, console
from training.recipes.common import example_lists
from training.recipes.common.example_lists import Row, key, key_of_row
from training.recipes.common.study import shares
from training.run import Run
from training.settings import Classifier

_ALIKE = 0.8  # of all names, that two sets of examples share if one is a copy. Cohorts may both count from 1.png.


def to_score(
    run: Run, data: str | None, found: Splits[E], split: str | None, digest: Callable[[Splits[E]], str], noun: str
) -> tuple[str, list[E]]:
    """What `evaluate` scores of `found`, and what to call that: the run's held-out examples, or those of other data."""
    config, listed = run.config(), example_lists.read(run)
    is_own = Path(data or "").resolve() == Path(config.settings.data or "").resolve()
    trained = {row["sha256"] for row in listed if row["split"] == TRAIN}
    assert isinstance(config.settings, Classifier)
    if split == "all":
        name, chosen = split, found.everything
    elif listed:
        name, chosen = _by_lists(listed, trained, is_own, found, split, noun)
    else:
        name, chosen = _by_digest(config.settings, config.resolved, is_own, found, split, digest, noun)
    labels.require_known((example.label for example in chosen), config.resolved["class_names"], noun)
    if seen := [example.source for example in chosen if example.sha256 in trained]:
        console.print(f"Note: {len(seen):,} of the {len(chosen):,} {noun} were trained on, such as {seen[0]}.")
    if name == VALIDATION and run.best():
        console.print("Note: the validation split chose the best epoch, so its score is optimistic (see --test).")
    return name, chosen


def _by_lists(
    listed: Sequence[Row], trained: set[str], is_own: bool, found: Splits[E], split: str | None, noun: str
) -> tuple[str, list[E]]:
    name = split or (TEST if any(row["split"] == TEST for row in listed) else VALIDATION)
    rows = [row for row in listed if row["split"] == name]
    wanted, chosen = collections.Counter(map(key_of_row, rows)), []
    for example in [
        *found.parts[name],
        *(each for other, part in found.parts.items() if other != name for each in part),
    ]:
        if wanted[key(example)]:
            wanted[key(example)] -= 1
            chosen.append(example)
    if rows and len(chosen) == len(rows):
        if more := max(len(found.everything) - len(listed), 0):
            console.print(f"Note: the run's own {name} {noun} are scored, and not the {more:,} new ones.")
        return name, chosen
    if is_own or _is_a_copy(listed, found.everything):
        if not rows:
            raise UserError(f"The run has no {name} split. Leave --split out.")
        gone = next(row["source"] for row in rows if wanted[key_of_row(row)])
        raise UserError(
            f"The data has changed since the run began, so its {name} {noun} cannot be scored: {gone} is missing or "
            f"has changed. Give --data the original {noun} or new ones only; or give --split all to score everything."
        )
    name, chosen = _own_split(found, split, noun)
    if not (new := [example for example in chosen if example.sha256 not in trained]):
        raise UserError(f"The run was trained on all of these {noun}. Give --split all to score them anyway.")
    if len(new) < len(chosen):
        console.print(f"Note: {len(chosen) - len(new):,} of them were trained on, and are left out (see --split all).")
    groups = {group_key(row["group"]) for row in listed if row["split"] != TEST} - {""}
    if shared := [example.group for example in new if group_key(cell(example.group)) in groups]:
        console.print(f"Note: {len(shared):,} of them are of groups that the run has seen, such as {shared[0]!r}.")
    return name, new


def _is_a_copy(listed: Sequence[Row], examples: Sequence[E]) -> bool:
    """Whether most of what was trained on is there. After a conversion, only the names and labels are the same."""
    trained, present = [row for row in listed if row["split"] == TRAIN], {example.sha256 for example in examples}
    if 2 * sum(row["sha256"] in present for row in trained) > len(trained):
        return True
    ours = {(row["label"], _name(row["source"])) for row in listed}
    theirs = {(cell(example.label), _name(example.source)) for example in examples}
    return len(ours & theirs) > _ALIKE * len(ours | theirs)


def _name(source: str) -> str:
    """A file's name without its suffix, or the line of a table."""
    return source.rpartition(", ")[2] if ", line " in source else Path(source).stem


def _by_digest(
    settings: Classifier,
    resolved: Mapping[str, Any],
    is_own: bool,
    found: Splits[E],
    split: str | None,
    digest: Callable[[Splits[E]], str],
    noun: str,
) -> tuple[str, list[E]]:
    """For a run without lists, whose data can be known again only as a whole."""
    with contextlib.suppress(UserError):  # other data may be too small to split
        again = found.drawn(*shares(found, settings, resolved), settings.seed, noun)
        found = again if digest(again) == resolved["data_sha256"] else found
    if not found.held_out and is_own:
        raise UserError(
            f"The data has changed since the run began, so its held-out {noun} cannot be told from the others. "
            f"Give --data the original {noun}, or new ones only."
        )
    if not found.held_out:
        console.print(
            f"Warning: the run has no held_out.csv, so {noun} that it was trained on cannot be told from others. "
            "If this is a changed copy of its data, the score is far too good."
        )
    return _own_split(found, split, noun)


def _own_split(found: Splits[E], split: str | None, noun: str) -> tuple[str, list[E]]:
    if split is None and not found.held_out:
        console.print(f"These are not the run's {noun}, so all {len(found.train):,} are scored.")
        return "all", found.train
    name = split or (TEST if found.test else VALIDATION)
    if not found.parts[name]:
        raise UserError(f"The data has no {name} split. Leave --split out.")
    return name, found.parts[name]
