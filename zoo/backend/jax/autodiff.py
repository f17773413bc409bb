"""Defining gradients, and taking them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from keras import ops

from zoo.backend.interface import Gradients, Tensor
from zoo.backend.jax import equations, state
from zoo.backend.jax.replay import Evaluator

detach, read = jax.lax.stop_gradient, ops.convert_to_tensor


def is_differentiable(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def may_need_gradient(x: Tensor) -> bool:
    return is_differentiable(x) and isinstance(x, jax.core.Tracer)


def has_tangents(*tensors: Tensor) -> bool:
    """JAX itself refuses forward mode where it meets a gradient of ours."""
    return False


def copy(tensor: Tensor) -> Tensor:
    return tensor


def attach(
    output: Tensor,
    inputs: Sequence[Tensor],
    saved: Callable[[], Sequence[Tensor]],
    backward: Callable[[Sequence[Tensor], Tensor], Gradients],
) -> Tensor:
    @jax.custom_vjp
    def attached(output: Tensor, inputs: list[Tensor], kept: list[Tensor]) -> Tensor:
        return output

    def with_kept(*primals: Any) -> tuple[Tensor, list[Tensor]]:
        given = custom_vjp_primal_tree_values(primals)
        return attached(*given), given[2]

    def pulled_back(kept: list[Tensor], upstream: Tensor) -> tuple[None, Gradients | None, None]:
        """JAX also asks about an output that has no gradient, and `backward` would do all its work on zeros."""
        return None, None if isinstance(upstream, SymbolicZero) else backward(kept, upstream), None

    attached.defvjp(with_kept, pulled_back, symbolic_zeros=True)
    return attached(output, list(inputs), list(saved()))


def vjp(fn: Callable[..., Sequence[Tensor]], sources: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> Gradients:
    """Its equations are evaluated as a segment's are, so that a maximum has the same derivative here."""

    def wanted(*given: Tensor) -> list[Tensor]:
        traced = jax.make_jaxpr(lambda: [y for y, g in zip(fn(*given), upstream, strict=True) if g is not None])()
        every, results, constants = equations.flattened(traced)
        return Evaluator(every, results, ()).run((), constants)

    return list(jax.vjp(wanted, *sources)[1]([g for g in upstream if g is not None]))


def gradients_of(
    fn: Callable[..., tuple[Tensor, Any]], variables: Sequence[Any], inputs: Sequence[Tensor] = ()
) -> tuple[Gradients, Any]:
    """The variables that `fn` changes are changed afterwards, as if it had run outside `jax.grad`."""
    changed: dict[int, Any] = {}

    def pure(values: list[Tensor], given: list[Tensor]) -> tuple[Tensor, Any]:
        with state.scope(variables, values) as scope:
            update = scope.add_update
            scope.add_update = lambda pair: changed.update({id(pair[0]): pair[0]}) or update(pair)
            loss, other = fn(*given)
            return loss, (other, state.values_of(changed.values()))

    (of_variables, of_inputs), (other, new) = jax.grad(pure, (0, 1), True)(state.values_of(variables), list(inputs))
    state.assign(changed.values(), new)
    return [*of_variables, *of_inputs], other


def recompute_grad_disabled() -> contextlib.AbstractContextManager[None]:
    """`jax.checkpoint` runs no Python twice, so it is left on."""
    return contextlib.nullcontext()
