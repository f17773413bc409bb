"""Running a region's equations on some of its tokens."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import ad_checkpoint
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax import equations, order
from zoo.backend.jax.equations import Equation, Values
from zoo.backend.jax.rows import heads, tokens
from zoo.backend.jax.rows.region import End, Region
from zoo.backend.jax.rows.tokens import Tokens, Use


class Tile:
    """Has the tokens of these `numbers`. Its sums count those that are its own."""

    def __init__(self, numbers: Tensor, is_own: Tensor, compared: Collection[core.Var]) -> None:
        self._numbers, self._is_own, self._compared, self._given = numbers, is_own, compared, dict[Use, Tensor]()

    def give(self, use: Use, whole: Tensor, rows: Tensor | None) -> None:
        x, own = use
        if own is not None and rows is None:
            rows = own.flat(whole)[jnp.maximum(self._positions(own), 0)]
        self._given[use] = whole if own is None or rows is None else rows.reshape(-1, *own.of_one(x))

    def results(self, ends: Sequence[End]) -> Values:
        found, made = dict[core.Var, Tensor](), self._given
        for end in ends:
            if end.late and end.late[1]:
                made[end.late] = jnp.ones(
                    (len(self._numbers), *end.late[1].of_one(end.late[0])), end.late[0].aval.dtype
                )
            for use, (equation, uses) in end.steps.items():
                if use not in made and use[1]:
                    made[use] = self._computed(equation, use[1], uses)[equation.outvars.index(use[0])]
                    made[use] = order.computed_once(made[use]) if use[0] in self._compared else made[use]
            if end.tokens:
                found |= zip(end.results, self._computed(end.equation, end.tokens, end.uses), strict=True)
            else:
                counts = self._is_own & (self._positions(end.uses[0][1]) >= 0)
                found[end.results[0]] = tokens.summed(end.equation, self._inputs(end.uses), counts)
        return found

    def _computed(self, equation: Equation, own: Tokens, uses: Sequence[Use]) -> list[Tensor]:
        given = self._inputs(uses)
        results = tokens.on_tile(equation, own, uses, given, len(self._numbers))
        is_padded = equation.primitive.name == "pad" and uses[0][1] not in (own, None)
        return [tokens.masked(self._positions(uses[0][1]) >= 0, results[0], given[1])] if is_padded else results

    def _inputs(self, uses: Sequence[Use]) -> list[Tensor]:
        found = [self._given[x, own] if isinstance(x, core.Var) else x.val for x, own in uses]
        pairs = zip(found, uses, strict=True)
        return [
            value
            if isinstance(x, core.Var) or own is None
            else jnp.broadcast_to(value, (len(self._numbers), *own.of_one(x)))
            for value, (x, own) in pairs
        ]

    def _positions(self, own: Any) -> Tensor:
        return self._numbers if own.is_in_order else jnp.asarray(own.positions)[self._numbers]


def picked(region: Region, equation: Equation) -> Equation | None:
    """If it gathers whole rows of logits, one that makes only those rows. A step's loop can take them from there."""
    if equation.primitive.name != "gather" or not region.is_matrix(x := equation.invars[0]):
        return None
    if x.aval.ndim - 1 in (own := region.tokens[x]).axes:
        return None
    y, numbers, sizes = equation.outvars[0], equation.params["dimension_numbers"], equation.params["slice_sizes"]
    columns, last = x.aval.shape[-1], x.aval.ndim - 1
    if not own.width(x) == sizes[-1] == y.aval.shape[-1] == columns or y.aval.ndim - 1 not in numbers.offset_dims:
        return None
    if last in numbers.start_index_map:
        return None
    end = region.leading_to(x)
    leaves = equations.variables(leaf for leaf, _ in end.leaves)

    def rows(indices: Tensor, *given: Tensor) -> list[Tensor]:
        of_tokens = own.whole(jnp.arange(len(own.positions))[:, None], equations.like(x.aval, [*x.aval.shape[:-1], 1]))
        taken = equations.bind(equation, [of_tokens, indices], slice_sizes=(*sizes[:-1], 1), fill_value=-1)[0].ravel()
        tile, values = Tile(jnp.maximum(taken, 0), taken >= 0, ()), dict(zip(leaves, given, strict=True))
        for use in end.leaves:
            tile.give(use, values[use[0]], None)
        ad_checkpoint.checkpoint_name(found := tile.results([end])[x], heads.MARK)
        fill = equation.params["fill_value"]
        return [tokens.masked(taken >= 0, found, math.nan if fill is None else fill).reshape(y.aval.shape)]

    return equations.calling(rows, equation, [equation.invars[1], *leaves], [y])
