"""Which examples a run trains on and holds out: deciding it once, listing them, and knowing them again later."""

import collections
import contextlib
import csv
import dataclasses
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from training.data import labels
from training.data.images.labelled import Item
from training.data.reading import Reading
from training.data.splits import TEST, TRAIN, VALIDATION, E, Example, Splits, group_key
from training.data.text import sentences
from training.errors import UserError
from training.output import cell, console, print_csv
from training.run import Run
from training.settings import Classifier, OwnData, Settings

SHARES = "held_out_shares"  # in `resolved`: those drawn for validation and for testing. Version 0.1.0 stored none.

Resolved = Mapping[str, Any] | None
_Row = Mapping[str, str]


def is_released(resolved: Resolved) -> bool:
    """Whether version 0.1.0 began the run."""
    return resolved is not None and SHARES not in resolved


def reading(settings: Settings, resolved: Resolved, other_data: str | None = None) -> Reading:
    given = dataclasses.asdict(settings)
    headings = {name.removesuffix("_column"): value for name, value in given.items() if name.endswith("_column")}
    return Reading(**headings, as_released=is_released(resolved), may_lack_columns=other_data is not None)


@dataclasses.dataclass(frozen=True)
class Study(Generic[E]):
    data: Splits[E]
    class_names: list[str]
    resolved: dict[str, Any]  # its part of the run's
    files: dict[str, str]  # for the run folder


def begin(
    found: Splits[E],
    class_names: list[str],
    settings: Classifier,
    resolved: Resolved,
    digest: Callable[[Splits[E]], str],
    noun: str,
) -> Study[E]:
    """Split a classifier's examples, as the run did before if it resumes."""
    shares = _shares(found, settings, resolved)
    data = found.drawn(*shares, settings.seed, noun)
    require_same(data, digest(data), resolved, noun)
    data.check(class_names, noun)
    if not data.validation and settings.patience:
        raise UserError("--patience needs a validation split, and this run began without one. Start a new run.")
    if not data.validation and isinstance(settings, OwnData):
        console.print("Note: the test split may not choose the best epoch. Give --validation or --patience for that.")
    return Study(
        data, class_names, {"class_names": class_names, "data_sha256": digest(data), SHARES: shares}, lists(data)
    )


def _shares(found: Splits[E], settings: Classifier, resolved: Resolved) -> tuple[float | None, float | None]:
    if resolved is not None:
        return (
            (None if found.held_out else settings.validation, None)
            if is_released(resolved)
            else tuple(resolved[SHARES])
        )
    usual = settings.usual_validation if settings.patience or not found.test else None
    return settings.validation or usual, settings.test if isinstance(settings, OwnData) else None


def lists(data: Splits[E]) -> dict[str, str]:
    """The contents of held_out.csv and trained_on.csv."""
    files = {}
    for name, splits in (("held_out.csv", (VALIDATION, TEST)), ("trained_on.csv", (TRAIN,))):
        if rows := [_row(example, split) for split in splits for example in data.parts[split]]:
            print_csv(rows, text := io.StringIO())
            files[name] = "\ufeff" + text.getvalue()  # by which Excel knows UTF-8
    return files


def _row(example: Example, split: str) -> dict[str, str]:
    row = {"path" if isinstance(example, Item) else "source": example.source}
    if isinstance(example, sentences.Example) and split != TRAIN:
        row |= dict(zip(("text", "pair"), example.texts, strict=False))
    return row | {"label": example.label, "split": split, "group": example.group, "sha256": example.sha256}


def _listed(run: Run) -> list[_Row]:
    rows: list[_Row] = []
    for path in filter(Path.exists, (run.trained_on_path, run.held_out_path)):
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            own = [{"source": row.get("path", ""), **row} for row in csv.DictReader(file)]
        if not own or any(row.get(name) is None for row in own for name in ("label", "split", "group", "sha256")):
            raise UserError(f"{path} is damaged. `zoo train --resume` writes it again.")
        rows += own
    return rows


def _key(example: Example) -> tuple[str, str]:
    return cell(example.label), example.sha256


def _listed_key(row: _Row) -> tuple[str, str]:
    return row["label"], row["sha256"]


class _ChangedData(UserError):
    data: Splits[Any]


def require_same(data: Splits[E], digest: str, resolved: Resolved, noun: str) -> None:
    """A run resumes only on the data that it began with."""
    if resolved is not None and resolved["data_sha256"] != digest:
        error = _ChangedData(f"These are not the {noun} that the run was started on. Give --data the original ones.")
        error.data = data
        raise error


@contextlib.contextmanager
def naming_changes(run: Run) -> Iterator[None]:
    """Add to the refusal of `require_same` what has changed. Not every rank need see the run's lists."""
    try:
        yield
    except _ChangedData as error:
        if not (before := _listed(run)):
            raise
        raise UserError(f"{error} {_first_change(before, error.data)}.") from None


def _first_change(before: Sequence[_Row], data: Splits[E]) -> str:
    old, new = collections.Counter(map(_listed_key, before)), collections.Counter(map(_key, data.everything))
    added, gone = new - old, old - new
    known = {row["sha256"] for row in before if _listed_key(row) in gone}
    for example in (example for example in reversed(data.everything) if _key(example) in added):
        return f"{example.source} {'has another label' if example.sha256 in known else 'is new or has changed'}"
    for row in (row for row in before if _listed_key(row) in gone):
        return f"{row['source']} is missing"
    pairs = zip(before, (_row(each, split) for split, part in data.parts.items() for each in part), strict=True)
    moved = (a["source"] for a, b in pairs if (a["sha256"], a["split"]) != (b["sha256"], b["split"]))
    return f"{next(moved, 'An example')} has another place in the order, another group or another split"


def to_score(
    run: Run, data: str | None, found: Splits[E], split: str | None, digest: Callable[[Splits[E]], str], noun: str
) -> tuple[str, list[E]]:
    """What `evaluate` scores of `found`, and what to call that: the run's held-out examples, or those of other data."""
    config, listed = run.config(), _listed(run)
    assert isinstance(config.settings, Classifier)
    if split == "all":
        name, chosen = split, found.everything
    elif listed:
        is_first = is_released(config.resolved) and any(row["split"] == VALIDATION for row in listed)
        name, chosen = _by_lists(listed, found, split or (VALIDATION if is_first else None), noun)
    else:
        name, chosen = _by_digest(config.settings, config.resolved, data, found, split, digest, noun)
    labels.require_known((example.label for example in chosen), config.resolved["class_names"], noun)
    trained = {row["sha256"] for row in listed if row["split"] == TRAIN}
    if seen := [example.source for example in chosen if example.sha256 in trained]:
        console.print(f"Note: {len(seen):,} of the {len(chosen):,} {noun} were trained on, such as {seen[0]}.")
    if name == VALIDATION and run.best():
        console.print("Note: the validation split chose the best epoch, so its score is optimistic (see --test).")
    return name, chosen


def _by_lists(listed: Sequence[_Row], found: Splits[E], split: str | None, noun: str) -> tuple[str, list[E]]:
    name = split or (TEST if any(row["split"] == TEST for row in listed) else VALIDATION)
    rows = [row for row in listed if row["split"] == name]
    wanted, chosen = collections.Counter(map(_listed_key, rows)), []
    for example in [*found.parts[name], *(each for key, part in found.parts.items() if key != name for each in part)]:
        if wanted[_key(example)]:
            wanted[_key(example)] -= 1
            chosen.append(example)
    if rows and len(chosen) == len(rows):
        if more := max(len(found.everything) - len(listed), 0):
            console.print(f"Note: the run's own {name} {noun} are scored, and not the {more:,} new ones.")
        return name, chosen
    if _is_a_copy(listed, found.everything):
        if not rows:
            raise UserError(f"The run has no {name} split. Leave --split out.")
        gone = next(row["source"] for row in rows if wanted[_listed_key(row)])
        raise UserError(
            f"The data has changed since the run began, so its {name} {noun} cannot be scored: {gone} is missing or "
            f"has changed. Give --data the original {noun} or new ones only; or give --split all to score everything."
        )
    name, chosen = _own_split(found, split, noun)
    used = [row for row in listed if row["split"] != TEST]
    trained = {row["sha256"] for row in used if row["split"] == TRAIN}
    if not (new := [example for example in chosen if example.sha256 not in trained]):
        raise UserError(f"The run was trained on all of these {noun}. Give --split all to score them anyway.")
    if len(new) < len(chosen):
        console.print(f"Note: {len(chosen) - len(new):,} of them were trained on, and are left out (see --split all).")
    groups = {group_key(row["group"]) for row in used} - {""}
    if shared := [example.group for example in new if group_key(cell(example.group)) in groups]:
        console.print(f"Note: {len(shared):,} of them are of groups that the run has seen, such as {shared[0]!r}.")
    return name, new


def _is_a_copy(listed: Sequence[_Row], examples: Sequence[E]) -> bool:
    """Whether most of what was trained on is there, or every file is there by name, as after a conversion."""
    trained, present = [row for row in listed if row["split"] == TRAIN], {example.sha256 for example in examples}
    if 2 * sum(row["sha256"] in present for row in trained) > len(trained):
        return True
    names = {(cell(example.label), example.path.stem) for example in examples if isinstance(example, Item)}
    return names == {(row["label"], Path(row["source"]).stem) for row in listed}


def _by_digest(
    settings: Classifier,
    resolved: Mapping[str, Any],
    data: str | None,
    found: Splits[E],
    split: str | None,
    digest: Callable[[Splits[E]], str],
    noun: str,
) -> tuple[str, list[E]]:
    """For a run without lists, whose data can be known again only as a whole."""
    with contextlib.suppress(UserError):  # other data may be too small to split
        again = found.drawn(*_shares(found, settings, resolved), settings.seed, noun)
        found = again if digest(again) == resolved["data_sha256"] else found
    if not found.held_out and Path(data or "").resolve() == Path(settings.data or "").resolve():
        raise UserError(
            f"{data} has changed since the run began, so its held-out {noun} cannot be told from the others. "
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
