"""The equations that make a tensor from a large matrix, as a function that makes only some of its rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from zoo.backend.interface import Loop, Tensor
from zoo.backend.jax import equations, fused
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.rows import axes, threefry
from zoo.backend.jax.rows.axes import Layout

_Use = tuple[core.Var, Layout | None]
_Make = Callable[[Tensor, int, Sequence[Tensor]], Sequence[Tensor]]  # from the first row, their number and the inputs


class Subgraph:
    """Walks back from a result through the tensors for which `is_inside` holds, as far as their rows are apart.

    It stops at *leaves*, such as the queries and the keys. A tile takes its rows of the leaves that have any, and
    repeats the equations in between on those.
    """

    def __init__(
        self, result: core.Var, layout: Layout, makers: Mapping[core.Var, Equation], is_inside: Callable[..., bool]
    ) -> None:
        self.inside: dict[core.Var, Layout] = {}  # in the order of their equations
        self._result, self._layout, self._makers, self._is_inside = result, layout, makers, is_inside
        self._leaves: dict[_Use, None] = {}
        self._steps: dict[_Use, tuple[_Make, list[Any], int]] = {}  # with its inputs, and which of its results it is
        self._add(result, layout)

    @property
    def leaves(self) -> list[core.Var]:
        return equations.variables(x for x, _ in self._leaves)

    def in_tiles(self, run: Callable[[Loop], Tensor], rows: int, values: equations.Values) -> Tensor:
        """The result, from the `values` of the leaves."""
        layout, aval = self._layout, self._result.aval
        outer, length, inner = layout.around(aval.shape)
        windowed, shared = dict[Any, Tensor](), dict[Any, Tensor]()
        for number, (x, own) in enumerate(self._leaves):
            if own is None:
                is_key = jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key)
                shared[number] = jax.random.key_data(values[x]) if is_key else jnp.asarray(values[x])
            else:
                windowed[number] = jnp.reshape(values[x], own.around(x.aval.shape))[:, own.offset : own.offset + length]
        windowed[None] = jnp.zeros((1, length, 1), "int32")  # whose window says how many rows a tile has
        dtype = "int32" if aval.dtype == bool else aval.dtype.name

        def step(given: Mapping[Any, Tensor], first: Tensor) -> Tensor:
            count, made = given[None].shape[1], dict[_Use, Tensor]()
            for number, (x, own) in enumerate(self._leaves):
                made[x, own] = given[number] if own is None else given[number].reshape(own.of_tile(x.aval.shape, count))
            for use, (make, inputs, index) in self._steps.items():
                made[use] = make(first, count, [made[x] if isinstance(x, tuple) else x.val for x in inputs])[index]
            return made[self._result, layout].reshape(outer, count, inner).astype(dtype)

        return (
            run(Loop(step, windowed, shared, (outer, length, inner), dtype, rows))
            .reshape(aval.shape)
            .astype(aval.dtype)
        )

    def _add(self, x: Any, layout: Layout | None) -> Any:
        if isinstance(x, core.Literal) and layout is None:
            return x
        if (use := (x, layout)) in self._steps or use in self._leaves:
            return use
        is_inside = layout is not None and x in self._makers and (x is self._result or self._is_inside(x, layout))
        if layout is None or not is_inside or (found := self._computed(self._makers[x], layout)) is None:
            self._leaves[use] = None
            return use
        self._steps[use] = found[0], [self._add(*each) for each in found[1]], self._makers[x].outvars.index(x)
        self.inside[x] = layout
        return use

    def _computed(self, equation: Equation, layout: Layout) -> tuple[_Make, Sequence[_Use]] | None:
        name, params, inputs, aval = equation.primitive.name, equation.params, equation.invars, equation.outvars[0].aval
        shape, axis = aval.shape, layout.axis

        def places(first: Tensor, count: int, groups: int) -> Tensor:
            return jnp.ravel(jnp.arange(groups)[:, None] * layout.length + first + layout.offset + jnp.arange(count))

        def numbered(first: Tensor, count: int, _: Any = ()) -> list[Tensor]:
            own = places(first, count, shape[axis] // layout.length).astype(aval.dtype)
            return [lax.broadcast_in_dim(own, layout.of_tile(shape, count), [axis])]

        def noise(first: Tensor, count: int, key: Sequence[Tensor]) -> list[Tensor]:
            outer, _, inner = layout.around(shape)
            found = threefry.bits(key[0], params["bit_width"], places(first, count, outer), inner)
            return [found.reshape(layout.of_tile(shape, count))]

        def attended(scale: float, causal: bool, first: Tensor, count: int, given: Sequence[Tensor]) -> list[Tensor]:
            queries, keys, values, bias = given
            if causal:  # the kernel would count the tile's rows from 0
                is_earlier = jnp.arange(keys.shape[1]) <= places(first, count, 1)[:, None]
                bias = jnp.where(is_earlier, bias, jnp.finfo(bias.dtype).min)
            return [fused.attend(queries, keys, values, bias, scale, causal=False)]

        if name == "iota" and params["dimension"] == axis:
            return numbered, []
        if name == "cumsum" and params["axis"] == axis and self._counts_rows(equation, layout):
            return lambda first, count, x: [x[0] * (numbered(first, count)[0] + 1)], [(inputs[0], layout)]
        if name == "random_bits" and threefry.can_start_anywhere(inputs[0].aval, params["bit_width"]):
            return noise, [(inputs[0], None)]
        if (options := fused.with_bias(equation)) and equation.outvars[0] is self._result:
            layouts = (layout, None, None, layout._replace(axis=2))
            return functools.partial(attended, *options), list(zip(inputs, layouts, strict=False))
        if (found := axes.of_inputs(equation, layout)) is None:
            return None
        return lambda _, count, given: axes.on_tile(equation, layout, count, given), list(
            zip(inputs, found, strict=True)
        )

    def _counts_rows(self, equation: Equation, layout: Layout) -> bool:
        """Keras numbers the rows of a causal mask by adding up ones."""
        source, is_whole = self._makers.get(equation.invars[0]), not equations.is_float(equation.outvars[0])
        if source is None or source.primitive.name != "broadcast_in_dim" or equation.params["reverse"]:
            return False
        return is_whole and axes.of_inputs(source, layout) == [None]
