"""Attention and logits in tiles, in code that was not written for it. The backend finds them, and `tiled` runs them."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras import ops

from zoo.backend import Tensor, segments, tiler, tracing
from zoo.backend.interface import Loop, Outcome, Tiler
from zoo.engine import replay, tokens
from zoo.engine.errors import KeptLayerWarning
from zoo.engine.grid import Axis, Grid
from zoo.engine.tiled import KEY, ORIGIN, tiled
from zoo.engine.weights import Weights

_T = TypeVar("_T")
_current = contextvars.ContextVar[Tiler | None]("tiler", default=None)


@contextlib.contextmanager
def finding(attention: bool = True, logits: bool = True, is_dry: bool = False) -> Iterator[Tiler | None]:
    """A context in which traced attention runs in tiles, and logits can. It yields None if there is nothing to find.

    A dry run only finds the tiles, and traces no loop over them.
    """
    if not ((attention or logits) and tracing.is_tracing() and replay.is_enabled()):
        yield None
        return
    with contextlib.ExitStack() as contexts:
        if (found := _active()) is None:
            found = tiler.Tiler((lambda loop: ops.zeros(loop.shape, loop.dtype)) if is_dry else _run, tokens.run)
            contexts.callback(_current.reset, _current.set(found))
            contexts.enter_context(found.watching())
        contexts.callback(vars(found).update, finds_attention=found.finds_attention, finds_logits=found.finds_logits)
        found.finds_attention, found.finds_logits = found.finds_attention or attention, logits
        yield found


def in_step(code: Callable[[], _T], tell: Callable[[Outcome], None], attention: bool, logits: bool) -> _T:
    """Run a whole step, with tiles if it is traced. `tell` learns what came of that."""
    with finding(attention, logits) as found:
        result, needing_whole = found.step(code, tell) if found else (code(), [])
    if not found and replay.is_enabled():
        tell(tiler.UNTRACED)
    _warn_of(needing_whole if attention else ())
    return result


def on_logits(outputs: Any, code: Callable[[], _T], enabled: bool = True, attention: bool = True) -> _T:
    """Run code that uses the logits among `outputs`, in tiles if it is traced."""
    with finding(enabled and attention, enabled) as found:
        result, needing_whole = found.on_logits(keras.tree.flatten(outputs), code) if found else (code(), [])
    _warn_of(needing_whole if attention else ())
    return result


def add_logits(outputs: Any) -> None:
    """The rest of the step that is being traced may use the logits among a model's outputs in tiles."""
    if (found := _active()) is not None:
        found.add_logits(keras.tree.flatten(outputs))


def _warn_of(needing_whole: Sequence[str]) -> None:
    for name in needing_whole:
        message = f"{name} is not a sum over rows that zoo can compute apart, so the whole logits are computed for it."
        warnings.warn(message, KeptLayerWarning, stacklevel=4)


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
