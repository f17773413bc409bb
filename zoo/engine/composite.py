"""Layers that recompute themselves, and how they tell the planner what each policy costs them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from zoo.backend import windows
from zoo.plan.trace import Cost, LayerPolicy

_Source = Callable[["Composite", Any], LayerPolicy | None]
_source = contextvars.ContextVar[_Source]("policy_source", default=lambda *_: False)


@contextlib.contextmanager
def following(source: _Source) -> Iterator[None]:
    """A context in which `source(layer, input)` gives the policy for each call of a composite layer.

    None says that only the shape of its result is needed, since the planner will ask the layer for its costs.
    """
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


class Composite(keras.Layer):
    """A layer that knows a better way to recompute itself than being replayed whole. Its costs follow its first input.

    The policy belongs to the call and is stored nowhere, so that models with different policies can share the layer.
    """

    radius: int | None = None  # if each output depends only on the positions of an image this near, it can be streamed

    @property
    def value_bytes(self) -> int:
        return 2 if self.compute_dtype.endswith("16") else 4

    def under_policy(self, code: Callable[[LayerPolicy], Any], x: Any, given: LayerPolicy | None) -> Any:
        """The body of `call`: `code(policy)`, with the policy that is given, or else that of the model's plan."""
        planned = _source.get()(self, x)
        if planned is None:
            shape = self.compute_output_shape(tuple(windows.sizes(x)))
            return ops.broadcast_to(ops.cast(ops.mean(x), self.compute_dtype), shape)
        return code(planned if given is None else given)

    def costs(self, shape: tuple[int, ...]) -> tuple[float, dict[LayerPolicy, Cost]]:
        """For an input of this shape: the work of a forward pass, and the cost of each policy."""
        raise NotImplementedError
