"""Tracing some code into equations, so that we can evaluate those in our own way."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core

from zoo.backend import keras_private
from zoo.backend.interface import Tensor
from zoo.backend.jax import equations, escapes, tracing
from zoo.backend.jax.equations import Equation, Values

_T = TypeVar("_T")


@dataclasses.dataclass
class Staged:
    equations: list[Equation]
    outputs: list[Any]  # the tensors that the code returned, and then those that it stored somewhere
    returned: int  # how many are of the first kind
    values: Values  # of the tensors that it took from outside
    traced: core.ClosedJaxpr


def staged(code: Callable[[], _T], evaluate: Callable[[Staged, _T], list[Tensor]], is_final: bool = False) -> _T:
    """The result of `code`, with the tensors that `evaluate` gives for the outputs of its equations."""
    escaped, result = dict[int, Tensor](), list[Any]()
    holders = [result, code, keras_private.current_scope()]

    def traced() -> list[Tensor]:
        trace = tracing.current_graph()

        def note(x: Tensor) -> Tensor:
            if isinstance(x, jax.core.Tracer) and x._trace is trace and id(x) not in escaped:
                escaped[id(x)] = x
                note(keras_private.get_keras_mask(x))
            return x

        result.append(code())
        escapes.replace([result], note)
        result.append(len(escaped))
        escapes.replace(holders, note)
        return list(escaped.values())

    every, outputs, values = equations.flattened(closed := jax.make_jaxpr(traced)(), is_final)
    evaluated = dict(
        zip(escaped, evaluate(Staged(every, outputs, result.pop(), values, closed), result[0]), strict=True)
    )
    for key, x in escaped.items():
        if (mask := keras_private.get_keras_mask(x)) is not None:
            keras_private.set_keras_mask(evaluated[key], evaluated.get(id(mask), mask))
    for layer in escapes.replace(holders, lambda x: evaluated.get(id(x), x)):
        keras_private.follow_losses(layer, evaluated)
    return result[0]
