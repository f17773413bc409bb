"""Making operations wait for others.

XLA's GPU compiler obeys an optimization barrier. Its CPU compiler drops them before it orders the work, and would then
start every replay at once, so that nothing is saved. There the work also depends on a condition on the others,
which is always false, although XLA cannot prove that.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import ad_checkpoint
from jax.interpreters import mlir

from zoo.backend import slicing
from zoo.backend.interface import Tensor

CERTAIN = "zoo_certain"  # the scope of a comparison that no rounding can change
_ONCE = "zoo_computed_once"


def barrier(tensors: Sequence[Tensor], after: Sequence[Tensor | None] = ()) -> list[Tensor]:
    """The same values, once all of `after` have been computed."""
    return on_cpu_after(*lax.optimization_barrier((list(tensors), [x for x in after if x is not None])))


firmly_after = barrier


def on_cpu_after(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    if slicing.is_expected():
        return list(tensors)
    return lax.platform_dependent(list(tensors), list(others), cpu=_conditioned, default=lambda own, _: own)


def computed_once(x: Tensor) -> Tensor:
    """Without its gradient. XLA cannot compute it anew for each reader, which might round it differently."""

    def carried(x: Tensor) -> Tensor:  # through a loop that never runs
        return lax.while_loop(lambda own: _never([own]), jnp.negative, x)

    if slicing.is_expected():  # its place is marked, and it is made once the slices are known
        with jax.named_scope(_ONCE):
            return lax.optimization_barrier(lax.stop_gradient(x))
    return lax.platform_dependent(lax.stop_gradient(x), cpu=carried, default=lax.optimization_barrier)


def is_computed_once(equation: Any) -> bool:
    return equation.primitive is lax.optimization_barrier_p and _ONCE in str(equation.source_info.name_stack)


def not_before(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def checkpointed(function: Callable[..., Any], is_saved: Callable[..., bool]) -> Callable[..., Any]:
    """`jax.checkpoint`, whose replay waits for its gradient on a CPU too.

    There its seeds also wait for its other inputs. Otherwise all segments would draw their noise at the step's start.
    """

    def run(*given: Tensor) -> Any:
        seeds = {at: x for at, x in enumerate(given) if x.dtype == jnp.uint32}
        late = dict(zip(seeds, on_cpu_after([*seeds.values()], lax.stop_gradient(given)), strict=True)) if seeds else {}
        return function(*(late.get(at, x) for at, x in enumerate(given)))

    _register()
    return jax.checkpoint(run, policy=_Policy(is_saved))


@dataclasses.dataclass(frozen=True, eq=False)
class _Policy:
    """By this we know our own replays when they are compiled."""

    is_saved: Callable[..., bool]

    def __call__(self, *args: Any, **params: Any) -> bool:
        return self.is_saved(*args, **params)


@functools.cache
def _register() -> None:
    """Anyone else's `jax.checkpoint` is compiled as before."""

    def lower(context: Any, *inputs: Any, **params: Any) -> Any:
        if not (params["differentiated"] and isinstance(params["policy"], _Policy)):
            return ad_checkpoint._remat_lowering(context, *inputs, **params)

        def zeros(*_: Tensor) -> list[Tensor]:
            return [jnp.zeros(y.aval.shape, y.aval.dtype) for y in params["jaxpr"].outvars]

        def replay(*given: Tensor) -> list[Tensor]:  # a branch starts only when all of its inputs exist
            return lax.cond(_never(given), zeros, functools.partial(jax.core.eval_jaxpr, params["jaxpr"], ()), *given)

        return mlir.lower_fun(replay)(context, *inputs)

    mlir.register_lowering(ad_checkpoint.remat_p, lower, platform="cpu")


def _conditioned(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    with jax.named_scope(CERTAIN):  # as a choice it would end the segment, which would then keep its tensors
        never = _never(others)
    return [jnp.where(never, jnp.ones_like(x), x) if jnp.issubdtype(x.dtype, jnp.number) else x for x in tensors]


def _never(tensors: Sequence[Tensor]) -> Tensor:
    floats = (x for x in tensors if jnp.issubdtype(x.dtype, jnp.floating) and x.size)
    return jnp.square(sum(x[(0,) * x.ndim].astype("float32") for x in floats)) < -1
