"""A jaxpr as a flat list of equations, and evaluating some of them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from zoo.backend.interface import Tensor
from zoo.backend.jax import extremes

Equation: TypeAlias = core.JaxprEqn
Values = dict[core.Var, Tensor]

# Functions of `jax.nn` that stay one equation. They compare values, but their results do not jump.
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "hard_tanh", "softplus", "log_sigmoid", "sparse_plus"),
    *("logaddexp", "xlogy", "xlog1py"),
}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}


class _Call(core.Primitive):
    """Stands for a function of ours, among equations that only we evaluate."""

    multiple_results = True

    def bind(self, *inputs: Tensor, function: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        return function(*inputs)


_call = _Call("zoo_call")


def calling(
    function: Callable[..., Sequence[Tensor]], like: Equation, inputs: Sequence[Any], outputs: Sequence[core.Var]
) -> Equation:
    """An equation to take the place of another."""
    return like.replace(primitive=_call, invars=list(inputs), outvars=list(outputs), params={"function": function})


def like(aval: Any, shape: Sequence[int]) -> core.Var:
    """A new variable of the same type."""
    return core.Var(jax.core.ShapedArray(tuple(shape), aval.dtype))


def is_float(atom: core.Var) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def activation_of(equation: Equation) -> str | None:
    """The name of the activation function that it calls, if it does."""
    if equation.primitive.name not in ("jit", "custom_jvp_call"):
        return None
    info = next(core.jaxprs_in_params(equation.params)).debug_info
    return info.func_name if info.func_name in _ACTIVATIONS and "jax" in (info.func_filename or "") else None


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """Without the literals, and each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def read(values: Values, atom: Any) -> Tensor:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def inputs_of(equations: Sequence[Equation]) -> list[core.Var]:
    made = {y for equation in equations for y in equation.outvars}
    return [x for x in variables(x for equation in equations for x in equation.invars) if x not in made]


def pruned(equations: Sequence[Equation], results: Sequence[Any]) -> list[Equation]:
    """Those that the results do not need are emptied, so that the others keep their positions."""
    needed, found = set(variables(results)), list[Equation]()
    for equation in reversed(equations):
        is_needed = equation.effects or not needed.isdisjoint(equation.outvars)
        needed.update(variables(equation.invars) if is_needed else ())
        found.append(equation if is_needed else calling(list, equation, (), ()))
    return found[::-1]


def apply(equation: Equation, inputs: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    """Like `bind`, with a safe derivative for a maximum or a minimum."""
    name = equation.primitive.name
    if name in extremes.NAMES and is_float(equation.outvars[0]):
        return [extremes.with_safe_derivative(name, lambda *given: bind(equation, given, **changes)[0])(*inputs)]
    return bind(equation, inputs, **changes)


def bind(equation: Equation, inputs: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    """Under the names and the source lines that it was traced with."""
    info, primitive = equation.source_info, equation.primitive
    names = source_info_util.current_name_stack() + info.name_stack
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(source_info_util.user_context(info.traceback, name_stack=names))
        contexts.enter_context(equation.ctx.manager)
        results = primitive.bind(*inputs, **primitive.get_bind_params({**equation.params, **changes}))
    return list(results) if primitive.multiple_results else [results]


def evaluated(equations: Sequence[Equation], results: Sequence[Any], given: Values) -> list[Tensor]:
    """Exactly as they stand."""
    values = dict(given)
    for equation in equations:
        values.update(zip(equation.outvars, bind(equation, [read(values, x) for x in equation.invars]), strict=True))
    return [jnp.asarray(read(values, y)) for y in results]


def flattened(
    traced: core.ClosedJaxpr, is_final: bool = False, inputs: Sequence[Any] | None = None
) -> tuple[list[Equation], list[Any], Values]:
    """Its equations, its results and its constants. Many of `jax.numpy`'s functions are compiled, and are opened.

    If it `is_final`, nobody will differentiate it, and so functions with derivatives of their own are opened too.
    """
    constants: Values = {}

    def opened(closed: core.ClosedJaxpr, given: Sequence[Any], results: list[Any]) -> Iterator[Equation]:
        names = dict(zip(closed.jaxpr.invars, given, strict=True))  # the same function may be called twice

        def named(atoms: Iterable[Any], are_new: bool = False) -> list[Any]:
            atoms = list(atoms)
            names.update({atom: core.Var(atom.aval) for atom in atoms if are_new})
            return [names[atom] if isinstance(atom, core.Var) else atom for atom in atoms]

        constants.update(zip(named(closed.jaxpr.constvars, True), closed.consts, strict=True))
        for equation in closed.jaxpr.eqns:
            if _is_plain_call(equation) or (is_final and equation.primitive.name in _CUSTOM):
                made: list[Any] = []
                body = equation.params["call_jaxpr" if equation.primitive.name in _CUSTOM else "jaxpr"]
                for inner in opened(body, named(equation.invars), made):
                    info = equation.source_info
                    yield inner.replace(
                        source_info=info.replace(name_stack=info.name_stack + inner.source_info.name_stack)
                    )
                names.update(zip(equation.outvars, made, strict=True))
            else:
                yield equation.replace(invars=named(equation.invars), outvars=named(equation.outvars, True))
        results += named(closed.jaxpr.outvars)

    results: list[Any] = []
    return list(opened(traced, inputs or traced.jaxpr.invars, results)), results, constants


def _is_plain_call(equation: Equation) -> bool:
    """One that says where its tensors lie must stay as it is."""
    if equation.primitive is not core.primitives.jit_p or activation_of(equation):
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return all(type(each).__name__ == "UnspecifiedValue" for each in shardings)
