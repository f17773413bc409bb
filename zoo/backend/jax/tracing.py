"""The trace that operations go to now."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import keras
from jax.extend import core

_T = TypeVar("_T")


def current_graph() -> Any:
    """JAX's innermost trace; None when operations run at once."""
    trace = core.find_top_trace(())
    with jax.core.eval_context():
        return None if trace is core.find_top_trace(()) else trace


def is_tracing() -> bool:
    return current_graph() is not None


def here() -> Callable[[], contextlib.AbstractContextManager[None]]:
    return functools.partial(core.set_current_trace, core.find_top_trace(()))


def dry_run(code: Callable[[Any], _T], inputs: Any) -> _T:
    results: list[_T] = []
    shapes = [None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in keras.tree.flatten(inputs)]
    with keras.StatelessScope(collect_losses=True):
        jax.eval_shape(lambda flat: results.append(code(keras.tree.pack_sequence_as(inputs, flat))), shapes)
    return results[0]


def shape_of(x: Any) -> Sequence[int | None] | None:
    return [size if isinstance(size, int) else None for size in x.shape] if isinstance(x, jax.Array) else None
