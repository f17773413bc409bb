"""The equations whose results are kept, because a replay could give others.

A replay may round otherwise than the first run did, since XLA fuses it with other code. So a choice that is made from
rounded values, such as the indices of a top-k, is never made again. Nor is anything that leaves XLA.
"""

from collections.abc import Collection, Iterator, Sequence

from jax.extend import core

from zoo.backend.jax.equations import Equation, activation_of, is_float, variables
from zoo.backend.jax.order import CERTAIN

# These hand out places, which their derivatives work out again by themselves.
RANKING = {"top_k", "approx_top_k", "sort", "argmax", "argmin"}
_JUMPS = {
    *(*RANKING, "eq", "ne", "gt", "ge", "lt", "le", "eq_to", "le_to", "lt_to"),
    *("floor", "ceil", "round", "sign", "rem", "atan2", "bitcast_convert_type"),
}
_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "stop_gradient", "convert_element_type"),
    *("slice", "dynamic_slice", "gather", "split", "concatenate", "pad", "select_n"),
}
_FOREIGN = {"pure_callback", "ffi_call", "custom_call", "pallas_call"}


def among(equations: Sequence[Equation], given: Collection[core.Var], are_rounded: bool = True) -> Iterator[bool]:
    """For each equation, whether it is one. The `given` tensors are neither constants nor noise.

    Unless they `are_rounded`, they are the same in every run, and so is a choice from them that no arithmetic precedes.
    """
    varying = set(filter(is_float, given))
    rounded = set(varying if are_rounded else ())
    for equation in equations:
        name, inputs = equation.primitive.name, variables(equation.invars)
        varies, is_rounded = not varying.isdisjoint(inputs), not rounded.isdisjoint(inputs)
        jumps = name in _JUMPS or (name == "convert_element_type" and not is_float(equation.outvars[0]))
        jumps = jumps and CERTAIN not in str(equation.source_info.name_stack)
        if varies:
            varying.update(filter(is_float, equation.outvars))
            rounded.update(filter(is_float, equation.outvars) if is_rounded or name not in _MOVES else ())
        is_choice = (is_rounded and jumps) or (varies and _has_choice_inside(equation))
        yield is_choice or name in _FOREIGN or bool(equation.effects)


def _has_choice_inside(equation: Equation) -> bool:
    if equation.primitive.name == "remat2" or activation_of(equation):  # the former has marked its own
        return False
    return any(any(among(body.eqns, body.invars)) for body in core.jaxprs_in_params(equation.params))
