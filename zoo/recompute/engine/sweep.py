"""Recomputation (Chen et al. 2016, arXiv:1604.06174): keep what passes between steps, and drop what is inside them.

Each step's Python runs once, exactly as it does in the plain model, and the gradient is the plain model's too. The
backend notes the operations that the step ran. When the backward pass needs one of the step's activations, it runs
those operations again. So nothing that Python does afterwards can change a replay.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zoo.backend import Tensor, autodiff, keras_private, segments

Tensors = dict[Any, Tensor]  # by any hashable name
Step = Callable[[Tensors], Tensors]
# For one step: the inputs that are channel slices of its outputs, each with that output's name and its first channel.
Slices = Mapping[Any, tuple[Any, int]]

_enabled = contextvars.ContextVar("recomputation", default=True)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run everything plainly, whatever its policy."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_enabled() -> bool:
    return _enabled.get() and not keras_private.in_symbolic_scope()


def is_wanted() -> bool:
    """Whether a gradient may be taken of what runs now. If not, as in `predict`, there is nothing to recompute."""
    # A traced function can be differentiated later, from outside.
    training = keras_private.CallState.current().arguments.get("training")
    wanted = is_enabled() and (autodiff.tape_is_open() or (autodiff.is_tracing() and training is True))
    if wanted:
        segments.require_replays()
    return wanted


def recomputed(options: segments.Options | None = None) -> contextlib.AbstractContextManager[None]:
    """A context whose activations are dropped, apart from those that later code uses. It can be nested."""
    return segments.segment(options or segments.Options()) if is_wanted() else contextlib.nullcontext()


def sweep(steps: Sequence[Step], x: Tensors, slices: Sequence[Slices] | None = None, firm: bool = False) -> Tensors:
    """Run `steps` one after the other on `x`. The backward pass replays them in reverse, one at a time.

    Code with loops or random masks needs a `firm` barrier before its replay: see `order.barrier`.
    """
    for step, own in zip(steps, slices or [{}] * len(steps), strict=True):
        with recomputed(segments.Options(firm)):
            inputs, x = x, step(x)
            for key, (source, start) in own.items() if is_wanted() else ():
                if key in inputs and inputs[key] is not x[source]:
                    segments.note_slice(inputs[key], x[source], start)
    return x
