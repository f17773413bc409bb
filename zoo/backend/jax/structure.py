"""Taking the tensors out of a nested value, and putting others in their place."""

from collections.abc import Sequence
from typing import Any

import jax

from zoo.backend.interface import Tensor


def split(value: Any) -> tuple[Any, list[Tensor]]:
    """A skeleton of `value` that holds no tensor, and its tensors. Other leaves stay in the skeleton."""
    leaves, tree = jax.tree.flatten(value)
    others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    return (tree, others), [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def join(skeleton: Any, tensors: Sequence[Tensor]) -> Any:
    """The inverse of `split`."""
    (tree, others), remaining = skeleton, iter(tensors)
    return jax.tree.unflatten(tree, [next(remaining) if leaf is None else leaf for leaf in others])
