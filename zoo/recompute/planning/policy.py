"""The values of `checkpoint=` and `policy=`."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from zoo.recompute.step_spec.budget import Budget

Policy = bool | str | Sequence[str] | Budget

NAMED = ("speed", "memory")


def check_policy(policy: Any) -> Policy:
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


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence with the nearest known words, after a space; empty if none is near."""
    nearest = difflib.get_close_matches(word, sorted(set(known)), cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
