"""The tensors that leave some code by other ways than its result.

Keras's layers update variables, add losses and set attributes as they run. What they store there belongs to our own
trace, which JAX would refuse afterwards. So we find those tensors, and put the evaluated ones in their place.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import keras

from zoo.backend.interface import Tensor

_HOLDERS = (keras.Layer, keras.Variable, keras.Metric, keras.StatelessScope, keras.random.SeedGenerator)


def replace(roots: list[Any], substitute: Callable[[Tensor], Tensor]) -> list[keras.Layer]:
    """Put `substitute(x)` for each tracer that the roots hold or close over. Returns the layers among the holders."""
    seen: dict[int, Any] = {}  # with each object, or its id could be reused

    def mapped(value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return substitute(value)
        if isinstance(value, tuple):
            new = [*map(mapped, value)]
            is_same = all(a is b for a, b in zip(new, value, strict=True))
            return value if is_same else getattr(value, "_make", tuple)(new)
        if id(value) not in seen:
            seen[id(value)] = value
            waiting.append(value)
        return value

    waiting: list[Any] = [roots]
    while waiting:
        if isinstance(holder := waiting.pop(), list | dict):
            base: Any = dict if isinstance(holder, dict) else list  # Keras's own would track what is set
            for key, old in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if (new := mapped(old)) is not old:
                    base.__setitem__(holder, key, new)
        elif isinstance(holder, types.FunctionType):
            for cell in holder.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    cell.cell_contents = mapped(cell.cell_contents)
        elif isinstance(holder, functools.partial):
            mapped((holder.func, holder.args, holder.keywords))
        elif isinstance(holder, types.MethodType):
            mapped(holder.__self__)
        elif isinstance(holder, (*_HOLDERS, types.SimpleNamespace)) or dataclasses.is_dataclass(type(holder)):
            mapped(getattr(holder, "__dict__", None))
    return [holder for holder in seen.values() if isinstance(holder, keras.Layer)]
