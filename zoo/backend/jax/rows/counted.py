"""Which tokens a loop must compute: those whose results are not zero anyway, and are not dropped afterwards."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation, Values
from zoo.backend.jax.rows import axes
from zoo.backend.jax.rows.region import End, Region
from zoo.backend.jax.rows.tokens import Use

Mask = Callable[[Values], Tensor]  # from the values of the tensors that it reads

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
# These are linear in their first input, and these in all that can be floats.
_OF_FIRST = {*_RESHAPES, "neg", "div", "transpose", "slice", "reduce_sum", "convert_element_type", "copy", "gather"}
_OF_ALL = {"add", "add_any", "sub", "select_n", "pad", "concatenate", "scatter-add"}
_PRODUCTS = {"mul", "dot_general"}
_ZERO, _LINEAR, _OTHER, _MIXED = range(4)


class Demand:
    """Reads the code after a loop. `users` has the equations outside loops that use a tensor, and None for all else."""

    def __init__(self, region: Region, users: Mapping[core.Var, Sequence[Equation | None]], stage: int) -> None:
        self._region, self._users, self._stage = region, users, stage
        self.reads: dict[core.Var, None] = {}
        self.factors: dict[core.Var, int] = {}  # for the result of each product that we rely on, its known input

    def of(self, x: core.Var) -> Mask | None:
        """The values that a mask does not drop and no zero multiplies. None stands for all."""
        parts = [user and self._by(user, x) for user in self._users.get(x, ())]
        if None in parts:
            return None
        return lambda values: functools.reduce(
            jnp.logical_or, [part(values) for part in parts if part], jnp.zeros(x.aval.shape, bool)
        )

    def _by(self, equation: Equation, x: core.Var) -> Mask | None:
        name, inputs = equation.primitive.name, equation.invars
        if (
            not (name in _RESHAPES or axes.is_elementwise(equation))
            or (y := equation.outvars[0]).aval.size != x.aval.size
        ):
            return None
        if equation.params.get("dimensions") is not None and name == "reshape":
            return None
        later, numbers = self.of(y), [number for number, each in enumerate(inputs) if each is x]
        known = 0 if name == "select_n" and numbers[0] else 1 - numbers[0] if name == "mul" else None
        if known is None or len(numbers) > 1 or not self._is_known(inputs[known]):
            return later and (lambda values: later(values).reshape(x.aval.shape))
        self.reads[inputs[known]] = None
        self.factors |= {y: known} if name == "mul" else {}

        def mask(values: Values) -> Tensor:
            own = values[inputs[known]] != 0 if name == "mul" else values[inputs[0]] == numbers[0] - 1
            return jnp.broadcast_to(own & later(values) if later else own, x.aval.shape)

        return mask

    def _is_known(self, x: Any) -> bool:
        return isinstance(x, core.Var) and x not in self._region.tokens and self._region.stages.get(x, 0) <= self._stage


def guarded(product: Equation, known: int) -> Equation:
    """What follows from a value that was not computed may be infinite, and zero times that is not zero."""

    def multiply(*given: Tensor) -> list[Tensor]:
        other = jnp.where(given[known] == 0, jnp.zeros_like(given[1 - known]), given[1 - known])
        return equations.apply(product, [other, given[1]] if known else [given[0], other])

    return equations.calling(multiply, product, product.invars, product.outvars)


def support(end: End, values: Values) -> Tensor | None:
    """For each token, whether its part of the result may be other than zero, as far as some factors show that."""
    found: dict[Use, Any] = {}

    def of_use(use: Use) -> Any:
        x, own = use
        if not isinstance(x, core.Var):
            return None if x.val != 0 else False
        if use in end.leaves:
            return own.by_token(values[x])[:, 0] != 0 if own and own.width(x) == 1 and use != end.late else None
        return found[use]

    def of_equation(equation: Equation, uses: Sequence[Use]) -> Any:
        name, parts = equation.primitive.name, [*map(of_use, _terms(equation, uses))]
        known = [part for part in parts if part is not None]
        if name in _PRODUCTS:
            return functools.reduce(jnp.logical_and, known) if known else None
        if (
            name not in _OF_FIRST | _OF_ALL
            or len(known) < len(parts)
            or (name == "gather" and equation.params["fill_value"] != 0)
        ):
            return None
        if name == "select_n" and len(parts) == 2 and (condition := of_use(uses[0])) is not None and parts[0] is False:
            return condition & parts[1]
        return functools.reduce(lambda a, b: a | b, parts)

    for use, step in end.steps.items():
        found[use] = of_equation(*step)
    return of_equation(end.equation, end.uses)


def is_multiple_of(end: End, leaf: Use) -> bool:
    """Whether each token's result is that token's value of the leaf, times something that does not depend on it."""
    found = {leaf: _LINEAR}

    def of_use(use: Use) -> int:
        return found.get(use, _OTHER) if isinstance(use[0], core.Var) else _OTHER if use[0].val != 0 else _ZERO

    def of_equation(equation: Equation, uses: Sequence[Use]) -> int:
        name, terms, every = equation.primitive.name, [*map(of_use, _terms(equation, uses))], [*map(of_use, uses)]
        is_linear = name in _OF_FIRST | _OF_ALL and name != "gather" and set(terms) <= {_ZERO, _LINEAR}
        if _LINEAR not in every and _MIXED not in every:
            return _ZERO if is_linear else _OTHER
        if (
            _MIXED in every
            or every.count(_LINEAR) != terms.count(_LINEAR)
            or not equations.is_float(equation.outvars[0])
        ):
            return _MIXED
        return _LINEAR if is_linear or (name in _PRODUCTS and terms.count(_LINEAR) == 1) else _MIXED

    for use, step in end.steps.items():
        found[use] = of_equation(*step)
    return of_equation(end.equation, end.uses) == _LINEAR


def _terms(equation: Equation, uses: Sequence[Use]) -> Collection[Use]:
    """Without a divisor, a condition or indices."""
    name = equation.primitive.name
    return (
        uses[:1]
        if name in _OF_FIRST
        else uses[1:]
        if name == "select_n"
        else uses[::2]
        if name == "scatter-add"
        else uses
    )
