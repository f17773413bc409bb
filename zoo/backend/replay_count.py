"""Counting the segments that are really recomputed, so that a check can tell whether it checked anything."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator

_replayed = contextvars.ContextVar[set[Hashable] | None]("replayed", default=None)


class Loop:
    """Stands for one that is replayed through time."""


@contextlib.contextmanager
def counting() -> Iterator[set[Hashable]]:
    """Collects the segments whose replay is run or traced inside."""
    segments: set[Hashable] = set()
    token = _replayed.set(segments)
    try:
        yield segments
    finally:
        _replayed.reset(token)


def add(segment: Hashable) -> None:
    if (segments := _replayed.get()) is not None:
        segments.add(segment)
