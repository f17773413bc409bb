"""Running a traced program in float64, to see what it computes when rounding is taken away.

We evaluate the finished equations, and run none of the model's Python again. So the copy has the operations that were
chosen for the model's own types, its replays, tiles and gradients included, and any mistake that is in them.

Every float tensor that passes between two equations becomes float64. An equation that cannot take it, or whose meaning
depends on its type, gets casts around it. Random draws are made from bits by such a one, so dropout keeps its masks.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax import equations, state
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.programs import Program

RunError = TypeError, NotImplementedError, jax.errors.JaxRuntimeError
unoptimized = jax.disable_jit  # a context in which a program runs the very kernels that its code runs eagerly

_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
_TIED_TO_TYPE = re.compile("bitcast_convert_type|nextafter|random_.*|rng_.*")
_NARROW = re.compile(".*callback|ffi_call|custom_.*|pallas_call|shard_map|dot_product_attention.*|rnn_.*")
_TYPES = {"dtype", "new_dtype", "preferred_element_type"}


class Widened:
    """A function from `programs.trace`, in float64. It uses the same variables. Call it inside its context."""

    def __init__(self, program: Program) -> None:
        self.narrow_ops: set[str] = set()  # the names of those that have no float64 kernel, and so still round
        self._variables, self._traced = program.variables, program.traced(program.inputs)

    def __enter__(self) -> "Widened":
        self._function = jax.jit(functools.partial(self._evaluate, self._traced.jaxpr))
        return self

    def __exit__(self, *_: object) -> None:
        del self._function

    def __call__(self, *inputs: Tensor) -> Any:
        with jax.enable_x64():
            flat = self._function(*map(_wide, (*state.values_of(self._variables), *inputs)))
        results, values = jax.tree.unflatten(self._traced.out_tree, [*map(np.asarray, flat)])
        state.assign(
            self._variables, (value.astype(each.dtype) for value, each in zip(values, self._variables, strict=True))
        )
        return results

    def _evaluate(self, body: Any, *inputs: Tensor) -> list[Tensor]:
        jaxpr, constants = (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_wide, constants), *inputs], strict=True))

        def read(atoms: Sequence[Any]) -> list[Tensor]:
            return [_wide(np.asarray(x.val, x.aval.dtype)) if isinstance(x, core.Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Equation, inputs: list[Tensor]) -> Sequence[Tensor]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._evaluate(params.get("jaxpr") or params["call_jaxpr"], *inputs)
        if name == "reduce_precision":  # with which `jax.checkpoint` rounds what it keeps to its own type
            return inputs
        if _TIED_TO_TYPE.fullmatch(name) or _NARROW.fullmatch(name):
            self.narrow_ops |= {name} if _NARROW.fullmatch(name) else set()
            pairs = zip(inputs, equation.invars, strict=True)
            own = [x.astype(atom.aval.dtype) if equations.is_float(atom) else x for x, atom in pairs]
            return [*map(_wide, equations.apply(equation, own))]
        return equations.apply(equation, inputs, **{key: self._parameter(key, value) for key, value in params.items()})

    def _parameter(self, key: str, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):  # the body of a loop, a branch or a scatter
            symbols = (jax.ShapeDtypeStruct(x.aval.shape, _widest(x.aval.dtype)) for x in value.invars)
            wide = jax.make_jaxpr(functools.partial(self._evaluate, value))(*symbols)
            return wide if isinstance(value, core.ClosedJaxpr) else wide.jaxpr
        if key == "branches":
            return tuple(self._parameter("", each) for each in value)
        if key in _TYPES and value is not None:
            return _widest(value)
        return {"precision": None, "weak_type": False}.get(key, value)


def _widest(dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype("complex128" if jnp.issubdtype(dtype, jnp.complexfloating) else "float64")


def _wide(x: Tensor) -> Tensor:
    return x.astype(_widest(x.dtype)) if jnp.issubdtype(x.dtype, jnp.inexact) else x
