"""The equations whose results are kept, because a replay could give others.

A replay may round otherwise than the first run did, since XLA fuses it with other code. So a choice that is made from
rounded values, such as the indices of a top-k, is never made again. Nor is anything that leaves XLA.
"""

from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
from jax.extend import core

from zoo.backend.jax.equations import Equation, variables

# These hand out places, which their derivatives work out again by themselves.
RANKING = {"top_k", "approx_top_k", "sort", "argmax", "argmin"}
_JUMPS = {
    *(*RANKING, "eq", "ne", "gt", "ge", "lt", "le", "eq_to", "le_to", "lt_to"),
    *("floor", "ceil", "round", "sign", "rem", "atan2", "bitcast_convert_type"),
}
_FOREIGN = {"pure_callback", "ffi_call", "custom_call", "pallas_call"}
_LOOPS = {"scan", "while", "cond"}


def is_float(atom: core.Var) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def among(equations: Sequence[Equation], rounded: Collection[core.Var]) -> Iterator[bool]:
    """For each equation, whether it is one. `rounded` are the inputs that are neither constants nor noise."""
    rounded = set(rounded)
    for equation in equations:
        name, varies = equation.primitive.name, not rounded.isdisjoint(variables(equation.invars))
        is_choice = name in _JUMPS or (name == "convert_element_type" and not is_float(equation.outvars[0]))
        if name in _LOOPS:
            bodies = core.jaxprs_in_params(equation.params)
            is_choice = any(any(among(body.eqns, [*filter(is_float, body.invars)])) for body in bodies)
        if varies:
            rounded.update(filter(is_float, equation.outvars))
        yield (varies and is_choice) or name in _FOREIGN or bool(equation.effects)
