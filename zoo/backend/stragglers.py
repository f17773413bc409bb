"""The weight gradients that a backward pass has left behind, so that a barrier can wait for them.

No later gradient needs a weight's, so a busy executor puts it off, and each holds two activations until it runs. Left
alone, they pile up under a nested replay, and its peak depends on what else the machine is doing. XLA and eager
execution have a fixed order, and need none of this.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from zoo.backend import autodiff, order, tracing
from zoo.backend.autodiff import Tensor

_waiting = contextvars.ContextVar[list[Tensor] | None]("stragglers", default=None)


@contextlib.contextmanager
def collected() -> Iterator[None]:
    """A context for one forward and backward pass, apart from any pass around it."""
    token = _waiting.set([])
    try:
        yield
    finally:
        _waiting.reset(token)


def followed(weight: Tensor) -> Tensor:
    """The same value. Its gradient is collected when the tape gets to it, one operation after it is made."""
    waiting = _waiting.get()
    if waiting is None or not autodiff.is_tracing() or order.in_xla():
        return weight
    return autodiff.reporting(weight, waiting.append)


def take() -> list[Tensor]:
    """The gradients since the last call. The body of a loop or of a function gets none from outside it."""
    waiting = _waiting.get()
    if not waiting or waiting[0].graph is not tracing.current_graph():
        return []
    taken = list(waiting)
    waiting.clear()
    return taken
