"""Attention and logits in tiles, in code that was not written for it. The backend finds them, and `tiled` runs them."""

import contextlib
import contextvars
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from zoo.backend import Tensor, segments, tiler, tracing
from zoo.engine import replay
from zoo.engine.errors import KeptLayerWarning
from zoo.engine.grid import Axis, Grid
from zoo.engine.tiled import KEY, ORIGIN, tiled
from zoo.engine.weights import Weights

_current = contextvars.ContextVar["tiler.Tiler | None"]("tiler", default=None)


@contextlib.contextmanager
def attention(enabled: bool = True, is_dry: bool = False) -> Iterator["tiler.Tiler | None"]:
    """A context in which traced attention runs in tiles. It yields None where the backend finds none.

    A dry run only finds the tiles, and traces no loop over them.
    """
    if not (enabled and tiler and tracing.is_tracing() and replay.is_enabled()):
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


@contextlib.contextmanager
def logits(outputs: Any, enabled: bool = True) -> Iterator[None]:
    """A context in which traced code uses the logits among `outputs` in tiles. It warns of code that cannot."""
    needing_whole: dict[str, None] = {}
    with attention(enabled) as found:
        if found is None or not sum(map(found.add_logits, keras.tree.flatten(outputs))):
            yield
            return
        before, found.on_whole = found.on_whole, lambda: needing_whole.update({_running(): None})
        try:
            yield
        finally:
            found.on_whole = before
    for name in needing_whole:
        message = f"{name} is not a sum over rows that zoo can compute apart, so the whole logits are computed for it."
        warnings.warn(message, KeptLayerWarning, stacklevel=3)


def paused() -> contextlib.AbstractContextManager[None]:
    """For a layer that makes its own tiles."""
    return contextlib.nullcontext() if (active := _active()) is None else active.paused()


def _active() -> "tiler.Tiler | None":
    found = _current.get()
    return found if found is not None and found.graph is tracing.current_graph() else None


def _run(loop: "tiler.Loop") -> Tensor:
    def step(inputs: replay.Tensors) -> replay.Tensors:
        return {KEY: loop.step(inputs[KEY], inputs, inputs[ORIGIN][0])}

    grid, weights = Grid([Axis(loop.shape[1], loop.rows)]), Weights([], "attention or logits")
    # The result grows with the length and the loop's work with its square, so no replay runs the loop again.
    return segments.keep(tiled(step, weights, {KEY: loop.x}, grid, loop.shape, loop.dtype, loop.shared))


def _running() -> str:
    """The loss or metric whose code runs now."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(owner := frame.f_locals.get("self"), keras.Loss | keras.Metric):
            return f"The {'loss' if isinstance(owner, keras.Loss) else 'metric'} {owner.name!r}"
    return "The code of the loss or the metrics"
