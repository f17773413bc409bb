"""Code that reads and changes Keras's variables, as a function that XLA compiles for this device or for a card."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import io_callback

from zoo.backend.interface import Tensor
from zoo.backend.jax import cards, devices, fused, state, work

NAME, VERSION = "JAX", jax.__version__
HAVE_PLANS = True


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


class Program:
    """It is traced and compiled anew for each shape of its inputs. As in `fit`, the variables' memory is reused."""

    def __init__(
        self, fn: Callable[..., Any], inputs: Sequence[Any], variables: Sequence[keras.Variable], card: str | None
    ) -> None:
        self.inputs, self.variables = inputs, list({id(variable): variable for variable in variables}.values())
        self._fn, self._card = fn, card
        self._traced: dict[Any, Any] = {}
        self._compiled: dict[Any, Any] = {}
        self._own = weakref.WeakValueDictionary[int, Tensor]()  # the values that we made, by their variables' ids

    def traced(self, inputs: Sequence[Any]) -> Any:
        """As a function from the variables' values and the inputs, to the results and the new values."""

        def pure(values: list[Tensor], *inputs: Tensor) -> tuple[Any, list[Tensor]]:
            with state.scope(self.variables, values):
                return self._fn(*inputs), state.values_of(self.variables)

        def symbol(x: Any) -> jax.ShapeDtypeStruct:
            there = self._card and jax.sharding.SingleDeviceSharding(cards.device(self._card))
            return jax.ShapeDtypeStruct(tuple(x.shape), jax.dtypes.canonicalize_dtype(x.dtype), sharding=there)

        if (key := _key(inputs)) not in self._traced:
            function = jax.jit(pure, donate_argnums=0, keep_unused=True)
            # Leaving the scope gives values to the variables that the code has made.
            with self._as_on_card(), keras.StatelessScope():
                self._traced[key] = function.trace([*map(symbol, self.variables)], *map(symbol, inputs))
        return self._traced[key]

    @devices.raising_memory_error()
    def compiled(self, inputs: Sequence[Any]) -> Any:
        if (key := _key(inputs)) not in self._compiled:
            with self._as_on_card():
                self._compiled[key] = self.traced(inputs).lower().compile(self._card and cards.WITHOUT_RUNNING)
        return self._compiled[key]

    def __call__(self, *inputs: Tensor) -> Any:
        if jax.config.jax_disable_jit:
            traced = self.traced(inputs)
            flat = jax.core.eval_jaxpr(
                traced.jaxpr.jaxpr, traced.jaxpr.consts, *state.values_of(self.variables), *inputs
            )
            results, values = jax.tree.unflatten(traced.out_tree, flat)
        else:
            for variable in (each for each in self.variables if each.value is not self._own.get(id(each))):
                variable.assign(jnp.array(variable.value))  # the call uses it up, and the user may hold it too
            results, values = self.compiled(inputs)(state.values_of(self.variables), *inputs)
        state.assign(self.variables, jax.block_until_ready(values))
        self._own.update({id(variable): variable.value for variable in self.variables})
        return jax.block_until_ready(results)

    def _as_on_card(self) -> contextlib.AbstractContextManager[None]:
        return fused.as_on(cards.CARDS[self._card].capability) if self._card else contextlib.nullcontext()


def _key(inputs: Sequence[Any]) -> Any:
    return tuple(tuple(x.shape) for x in inputs), jax.config.jax_default_matmul_precision


def trace(
    fn: Callable[..., Any],
    inputs: Sequence[keras.KerasTensor],
    xla: bool,
    variables: Sequence[keras.Variable] = (),
    card: str | None = None,
) -> Program:
    """Its changes to other variables than these are lost. Where a size is open, it is traced when that is known."""
    program = Program(fn, inputs, variables, card)
    if not any(None in x.shape for x in inputs):
        program.traced(inputs)
    return program


def planned_bytes(program: Program, inputs: Sequence[keras.KerasTensor]) -> int | None:
    return total_bytes(program.compiled(inputs).memory_analysis())


def multiplications(program: Program, inputs: Sequence[keras.KerasTensor]) -> float | None:
    return work.of(program.compiled(inputs).as_text()).multiplications or None


def total_bytes(plan: Any) -> int:
    """The variables, the inputs, the results, and the one buffer in which XLA lays out everything else."""
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes


def compiled(fn: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """Whatever calls it is compiled as a whole."""
    return fn


def on_host(fn: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    """`fn(x)`, which has the shape and type of `x`."""
    return io_callback(lambda given: fn(np.asarray(given)), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def held_by(program: Program, also: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return program.variables, []


def resources(model: keras.Model, captured: Sequence[Any]) -> list[Any]:
    return []
