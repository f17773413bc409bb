"""JAX's equations in the planner's terms: their kind, their work, and what their gradients need."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend import core

from zoo.backend.jax import choices, stretches
from zoo.backend.jax.equations import Equation, activation_of, flattened, is_float, variables
from zoo.plan import loops
from zoo.plan.trace import Kind, Loop, Needs, Operation, Value, nominal

_KINDS = {
    **dict.fromkeys(("reshape", "squeeze", "copy", "sharding_constraint", "name"), Kind.VIEW),
    **{"stop_gradient": Kind.DETACH, "add": Kind.SUM, "relu": Kind.IN_PLACE, "scan": Kind.LOOP, "while": Kind.LOOP},
}
_NEED_NOTHING = (
    *("add", "add_any", "sub", "neg", "convert_element_type", "transpose", "concatenate", "split", "pad", "rev"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "broadcast_in_dim"),
    *("reduce_sum", "reduce_window_sum"),
)
_NEEDS = {
    **dict.fromkeys(_NEED_NOTHING, Needs.NOTHING),
    **dict.fromkeys(("relu", "relu6", "exp", "tanh", "logistic", "sqrt", "rsqrt"), Needs.OUTPUTS),
    **dict.fromkeys(("reduce_max", "reduce_min", "pow"), Needs.BOTH),
    **{"select_n": Needs.CONDITION, "mul": Needs.FACTORS, "div": Needs.DIVISOR},
}
_numbers = itertools.count()


def bytes_of(tensor: Any) -> int:
    """Of a tensor or a variable, symbolic or not."""
    return math.prod(nominal(tensor.shape)) * (0 if tensor.dtype == "string" else np.dtype(tensor.dtype).itemsize)


class Describer:
    """It numbers the tensors as it meets them."""

    def __init__(self) -> None:
        self._values: dict[core.Var, Value] = {}
        self._exponentials: set[int] = set()

    def value(self, atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(next(_numbers), (), 0, False)
        if atom not in self._values:
            shape = nominal(size if isinstance(size, int) else None for size in getattr(atom.aval, "shape", ()))
            itemsize = getattr(getattr(atom.aval, "dtype", None), "itemsize", 0)
            self._values[atom] = Value(next(_numbers), shape, itemsize, is_float(atom))
        return self._values[atom]

    def given(self, atom: core.Var) -> Operation:
        return Operation(Kind.GIVEN, (), [self.value(atom)])

    def operations(self, equation: Equation, is_inner: bool = False) -> Iterator[Operation]:
        """Those of its bodies, and then its own."""
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if activation := activation_of(equation):
            name, bodies = activation, []
        for inner in (inner for body in bodies for inner in body.eqns if inner.outvars):
            yield from self.operations(inner, is_inner=True)
        inputs, outputs = [*map(self.value, equation.invars)], [*map(self.value, equation.outvars)]
        kind = _KINDS.get(name, Kind.OTHER)
        if name == "broadcast_in_dim" and inputs[0].size == outputs[0].size:
            kind = Kind.VIEW
        self._exponentials |= {outputs[0].number} if name == "exp" else set()
        if name == "div" and inputs[0].number in self._exponentials:
            kind = Kind.SOFTMAX
        op = Operation(kind, inputs, outputs, _NEEDS.get(name, Needs.INPUTS), is_inner=is_inner)
        if bodies and not is_inner:
            op = op._replace(loops=tuple(self.loops_in(equation)))
        if name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            op = op._replace(multiplications=outputs[0].size * math.prod(inputs[0].shape[axis] for axis in summed))
        elif name == "conv_general_dilated":
            filters = inputs[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
            count = outputs[0].size * inputs[1].size / max(filters * math.prod(equation.params["lhs_dilation"]), 1)
            op = op._replace(multiplications=count, workspace=sum(x.bytes for x in (*inputs, *outputs)))
        yield op

    def loops_in(self, equation: Equation) -> Iterator[Loop]:
        """The one that it is, or those in the functions that it calls. No gradient can pass through a `while`."""
        if equation.primitive.name == "scan":
            yield self._loop(equation)
        elif kernel := stretches.fused_kernel(equation):
            x, state, _, weights, _ = map(self.value, equation.invars)
            loop = loops.of_fused_kernel(x.shape[1], state, weights, is_lstm=True)
            yield loop._replace(is_divisible=kernel.params["num_layers"] == 1 and not kernel.params["dropout"])
        elif equation.primitive.name != "while":
            for inner in (inner for body in core.jaxprs_in_params(equation.params) for inner in body.eqns):
                yield from (loop._replace(is_divisible=False) for loop in self.loops_in(inner))

    def _loop(self, scan: Equation) -> Loop:
        """What follows from its constants alone is computed once, and what it reads step by step is not copied."""
        body, first = scan.params["jaxpr"].jaxpr, scan.params["num_consts"]
        every = flattened(scan.params["jaxpr"])[0]
        state = [*map(self.value, body.invars[first : first + scan.params["num_carry"]])]
        operations, changing = [Operation(Kind.OTHER, state, state, Needs.NOTHING)], set(body.invars[first:])
        for equation in every:
            if equation.outvars and not changing.isdisjoint(variables(equation.invars)):
                changing.update(equation.outvars)
                operations += self.operations(equation)
                operations += _slopes(operations[-1])
        is_divisible = not (scan.effects or any(choices.among(every, body.invars)))
        return Loop(scan.params["length"], operations, sum(x.bytes for x in state), is_divisible=is_divisible)


def _slopes(op: Operation) -> list[Operation]:
    """A scan also keeps the slope of each nonlinear function, which XLA computes again anywhere else."""
    if op.needs not in (Needs.INPUTS, Needs.OUTPUTS, Needs.BOTH) or op.multiplications or op.loops:
        return []
    if op.kind in (Kind.VIEW, Kind.DETACH) or not op.outputs[0].is_float:
        return []
    slope = max([*op.inputs, op.outputs[0]], key=lambda x: x.size)._replace(number=next(_numbers))
    return [Operation(Kind.OTHER, op.outputs, [slope], Needs.OUTPUTS)]
