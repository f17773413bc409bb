"""Attention and logits in tiles, in code that was not written for it. The backend finds them, and `tiled` runs them."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
from keras import ops

from zoo.backend import Tensor, segments, tiler, tracing
from zoo.backend.interface import Loop, Tiler
from zoo.engine import replay
from zoo.engine.errors import KeptLayerWarning
from zoo.engine.grid import Axis, Grid
from zoo.engine.tiled import KEY, ORIGIN, tiled
from zoo.engine.weights import Weights

_T = TypeVar("_T")
_current = contextvars.ContextVar[Tiler | None]("tiler", default=None)


@contextlib.contextmanager
def attention(enabled: bool = True, is_dry: bool = False) -> Iterator[Tiler | None]:
    """A context in which traced attention runs in tiles. It yields None where nothing is traced.

    A dry run only finds the tiles, and traces no loop over them.
    """
    if not (enabled and tracing.is_tracing() and replay.is_enabled()):
        yield None
    elif (active := _active()) is not None:
        yield active
    else:
        token = _current.set(new := tiler.Tiler((lambda loop: ops.zeros(loop.shape, loop.dtype)) if is_dry else _run))
        try:
            with new.watching():
                yield new
        finally:
            _current.reset(token)


def on_logits(outputs: Any, code: Callable[[], _T], enabled: bool = True) -> _T:
    """Run code that uses the logits among `outputs`, in tiles if it is traced. It warns of code that cannot."""
    with attention(enabled) as found:
        result, needing_whole = found.on_logits(keras.tree.flatten(outputs), code) if found else (code(), [])
    for name in needing_whole:
        message = f"{name} is not a sum over rows that zoo can compute apart, so the whole logits are computed for it."
        warnings.warn(message, KeptLayerWarning, stacklevel=3)
    return result


def paused() -> contextlib.AbstractContextManager[None]:
    """For a layer that makes its own tiles."""
    return contextlib.nullcontext() if (active := _active()) is None else active.paused()


def _active() -> Tiler | None:
    found = _current.get()
    return found if found is not None and found.graph is tracing.current_graph() else None


def _run(loop: Loop) -> Tensor:
    def step(inputs: replay.Tensors) -> replay.Tensors:
        return {KEY: loop.step(inputs, inputs[ORIGIN][0])}

    grid, weights = Grid([Axis(loop.shape[1], loop.rows)]), Weights([], "attention or logits")
    # The result grows with the length and the loop's work with its square, so no replay runs the loop again.
    return segments.keep(tiled(step, weights, loop.windowed, grid, loop.shape, loop.dtype, loop.shared))
