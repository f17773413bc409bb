"""Which examples a run trains on and holds out: deciding that once, and holding a resumed run to it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic

from training.data.reading import Reading
from training.data.splits import E, Splits
from training.errors import UserError
from training.output import console
from training.recipes.common import example_lists
from training.run import Run
from training.settings import Classifier, OwnData, Settings

SHARES = "held_out_shares"  # in `resolved`: those drawn for validation and for testing. Version 0.1.0 stored none.

Resolved = Mapping[str, Any] | None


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
    drawn = shares(found, settings, resolved)
    data = found.drawn(*drawn, settings.seed, noun)
    sha256 = digest(data)
    require_same(data, sha256, resolved, noun)
    data.check(class_names, noun)
    if not data.validation and settings.patience:
        raise UserError("--patience needs a validation split, and this run began without one. Start a new run.")
    if not data.validation and isinstance(settings, OwnData):
        console.print("Note: the test split may not choose the best epoch. Give --validation or --patience for that.")
    return Study(
        data,
        class_names,
        {"class_names": class_names, "data_sha256": sha256, SHARES: drawn},
        example_lists.contents(data),
    )


def shares(found: Splits[E], settings: Classifier, resolved: Resolved) -> tuple[float | None, float | None]:
    """Of the training examples, to hold out for validation and for testing."""
    if resolved is not None:
        return (
            (None if found.held_out else settings.validation, None)
            if is_released(resolved)
            else tuple(resolved[SHARES])
        )
    usual = settings.usual_validation if settings.patience or not found.test else None
    return settings.validation or usual, settings.test if isinstance(settings, OwnData) else None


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
        if not (before := example_lists.read(run)):
            raise
        raise UserError(f"{error} {example_lists.first_change(before, error.data)}.") from None
