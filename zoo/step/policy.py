"""The values of `checkpoint=` and `policy=`."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from zoo.backend import keras_private
from zoo.step.budget import Budget

Policy = bool | str | Sequence[str] | Budget
StoredPolicy = bool | str | tuple[str, ...] | Budget

NAMED = ("speed", "memory")


def check_policy(policy: Any) -> StoredPolicy:
    """The policy in its one stored form. Anything else is an error: a typo must not turn checkpointing off."""
    if isinstance(policy, bool | Budget) or (isinstance(policy, str) and policy in NAMED):
        return policy
    if isinstance(policy, list | tuple) and policy and all(isinstance(name, str) for name in policy):
        return tuple(policy)
    hint = suggestion(policy, NAMED) if isinstance(policy, str) else ""
    raise ValueError(
        f"Unknown checkpoint policy {policy!r}.{hint} "
        'Use False, True, "speed", "memory", a list of layer names or a zoo.Budget.'
    )


def require_names(names: Sequence[str], model: keras.Model) -> None:
    known = _names(model) if names else set()
    for name in names:
        if name not in known:
            raise ValueError(f"The model has no layer named {name!r} to end a segment.{suggestion(name, known, 0)}")


def _names(layer: keras.Layer) -> set[str]:
    """Each sublayer's name, alone and after those of the layers around it."""
    graph = keras_private.functional_of(layer)
    names = {operation.name for operation in graph.operations} if graph else set()  # with those of `keras.ops`
    for child in keras_private.children(layer):
        inner = _names(child)
        names |= {child.name, *inner, *(f"{child.name}/{name}" for name in inner)}
    return names


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence with the nearest known words, after a space; empty if none is near."""
    nearest = difflib.get_close_matches(word, sorted(set(known)), cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
