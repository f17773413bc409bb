"""The activations of a traced training step, read from its equations."""

from collections.abc import Sequence

import keras
from jax.extend import core

from zoo.backend.interface import Activation
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.programs import Program


def activations(program: Program, batch: Sequence[keras.KerasTensor]) -> list[Activation]:
    """What a loop keeps of its steps is among its results."""
    traced = program.traced(batch).jaxpr
    every, outputs, _ = equations.flattened(traced, is_final=True)
    of_batch, of_backward = set(traced.jaxpr.invars[len(program.variables) :]), set[core.Var]()  # with the update
    makers, readers, kept = dict[core.Var, Equation](), dict[core.Var, set[str]](), set[core.Var]()
    for equation in equations.pruned(every, outputs):
        inputs = equations.variables(equation.invars)
        if "transpose(" in str(equation.source_info.name_stack) or not of_backward.isdisjoint(inputs):
            of_backward.update(equation.outvars)
            kept.update(inputs)
        elif not of_batch.isdisjoint(inputs):
            of_batch.update(equation.outvars)
            makers |= dict.fromkeys(equation.outvars, equation)
            for x in inputs:
                readers.setdefault(x, set()).update(_scopes(equation)[:1] or [""])

    def described(x: core.Var) -> Activation:
        size, users = x.aval.size * x.aval.dtype.itemsize, frozenset(readers.get(x, ()))
        return Activation(_scopes(makers[x]), users, x.aval.shape, x.aval.dtype.name, size, x in kept)

    used = {*readers, *kept, *equations.variables(outputs)}  # a replay also returns logits that only tiles use
    return [described(x) for x in makers if x in used and getattr(x.aval, "ndim", 0) > 0]


def _scopes(equation: Equation) -> tuple[str, ...]:
    return tuple(each.name for each in equation.source_info.name_stack.stack if type(each).__name__ == "Scope")
