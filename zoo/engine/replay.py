"""Recomputation (Chen et al. 2016, arXiv:1604.06174) of code that marks its own segments.

That code runs once, exactly as it does in the plain model, and the gradient is the plain model's too. The backend notes
the operations that it ran. When the backward pass needs one of their results, it runs those operations again. So
nothing that Python does afterwards can change a replay.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from zoo.backend import Tensor, keras_private, segments

Tensors = dict[Any, Tensor]  # by any hashable name
Step = Callable[[Tensors], Tensors]
# For one step: the inputs that are channel slices of its outputs, each with that output's name and its first channel.
Slices = Mapping[Any, tuple[Any, int]]

_T = TypeVar("_T")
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
    return is_enabled() and segments.is_wanted(keras_private.CallState.current().arguments.get("training"))


def replayed(code: Callable[[], _T], has_noise: bool = False) -> _T:
    """`code()`, whose activations are dropped, apart from those that later code uses. It can be nested."""
    return segments.replayed(code, has_noise) if is_wanted() else code()


def one_by_one(
    steps: Sequence[Step], x: Tensors, slices: Sequence[Slices] | None = None, has_noise: bool = False
) -> Tensors:
    """Run `steps` one after the other on `x`. The backward pass replays them in reverse, one at a time."""

    def run(step: Step, inputs: Tensors, own: Slices) -> Tensors:
        outputs = step(inputs)
        for key, (source, start) in own.items() if is_wanted() else ():
            if key in inputs and inputs[key] is not outputs[source]:
                segments.note_slice(inputs[key], outputs[source], start)
        return outputs

    for step, own in zip(steps, slices or [{}] * len(steps), strict=True):
        x = replayed(functools.partial(run, step, x, own), has_noise)
    return x
