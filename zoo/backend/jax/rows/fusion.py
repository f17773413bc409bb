"""One loop over tiles of tokens for a loss, its gradient and the metrics, so that the logits are computed once.

We get a whole step after JAX has differentiated it. The gradient's equations treat the tokens apart as the loss's do,
so a tile can run both. They share a loop if the gradient that comes back to each token is known beforehand, as that of
a weighted mean is. If it is not and the head is frozen, the loop pulls back ones, and each token's result is scaled
when the real gradient arrives. Otherwise a second loop makes the logits again.
"""

import collections
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import keras
import numpy as np
from jax.extend import core

from zoo.backend import row_sizes
from zoo.backend.interface import Tensor, TokenLoop
from zoo.backend.jax import choices, equations, order
from zoo.backend.jax.equations import Equation, Values
from zoo.backend.jax.rows import axes, counted, tokens
from zoo.backend.jax.rows.region import End, Region
from zoo.backend.jax.rows.tile import Tile

Run = Callable[[TokenLoop], list[Tensor]]


class Fusion:
    """`equations` has loops in place of the matrices that the `tiled` products make."""

    def __init__(
        self, every: Sequence[Equation], outputs: Sequence[Any], products: Collection[core.Var], run: Run
    ) -> None:
        self.equations, self.tiled, self.needing_whole = list(every), set(products), list[Equation]()
        self._outputs, self._run = equations.variables(outputs), run
        while self.tiled:
            self._region = Region(every, self.tiled)
            ends, whole = self._ends()
            if not (whole := whole or self._choosing_twice(ends)):
                self.equations = self._with_loops(ends)
                break
            self.needing_whole += filter(None, whole.values())
            self.tiled = self.tiled.difference(*map(self._region.origins, whole))

    def _ends(self) -> tuple[list[End], dict[core.Var, Equation | None]]:
        """Those that the step needs. And the matrices that it needs whole, each with an equation that uses it."""
        region, ends, whole = self._region, list[End](), dict[core.Var, Equation | None]()
        self._users = users = collections.defaultdict[core.Var, list[Equation | None]](list)
        users.update({y: [None] for y in self._outputs})
        for equation in reversed(region.equations):
            needed = [y for y in equation.outvars if y in users]
            if any(map(region.is_matrix, needed)):
                whole |= {y: users[y][-1] for y in needed}
            elif needed and (end := region.end_of(needed[0])):
                ends.append(end)
                for x, _ in end.leaves:
                    users[x].append(None)
            elif needed or equation.effects:
                for x in equations.variables(equation.invars):
                    users[x].append(equation)
        for end in ends:
            self._advance(end, ends)
        return ends[::-1], whole

    def _advance(self, end: End, ends: Sequence[End]) -> None:
        """Move a frozen head's gradient into the loop of its loss."""
        region, others = self._region, [each for each in ends if each.stage == end.stage - 1 and _share(each, end)]
        late = [use for use in end.leaves if region.stages.get(use[0], 0) >= end.stage]
        if (
            not others
            or len(late) != 1
            or any(each.tokens is None for each in ends if each.stage == end.stage and _share(each, end))
        ):
            return
        x, own = late[0]
        # In float16, a gradient that is not scaled yet would lose its small values.
        is_narrow = any(y.aval.dtype == jnp.float16 for y, _ in end.steps)
        if (
            own
            and own.width(x) == 1
            and equations.is_float(x)
            and not is_narrow
            and counted.is_multiple_of(end, late[0])
        ):
            end.stage, end.late = end.stage - 1, late[0]

    def _choosing_twice(self, ends: Sequence[End]) -> dict[core.Var, Equation | None]:
        """A second loop might make another choice than the first one did. A maximum's winner is found in each."""
        stages, whole = dict[core.Var, int](), dict[core.Var, Equation | None]()
        for end in ends:
            steps = [equation for equation, _ in end.steps.values()] + [end.equation]
            for equation, is_choice in zip(steps, choices.among(steps, self.tiled), strict=True):
                y, matrices = equation.outvars[0], list(filter(self._region.is_matrix, equation.invars))
                if is_choice and matrices and stages.setdefault(y, end.stage) != end.stage:
                    whole[matrices[0]] = equation
        return whole

    def _with_loops(self, ends: Sequence[End]) -> list[Equation]:
        """Each loop stands where the first of its results was made, after all that it needs."""
        groups: list[list[End]] = []
        for end in ends:
            joined = [own for own in groups if any(each.stage == end.stage and _share(each, end) for each in own)]
            groups = [*(own for own in groups if own not in joined), [*(each for own in joined for each in own), end]]
        makers = dict(self._region.makers)
        for group in groups:
            demand = counted.Demand(self._region, self._users, group[0].stage)
            makers |= {
                y: each for each in _Loop(self._region, group, demand, self._run).equations() for y in each.outvars
            }
            makers |= {y: counted.guarded(self._region.makers[y], known) for y, known in demand.factors.items()}
        live = (each for each in self._region.equations if each.effects or any(y in self._users for y in each.outvars))
        done: dict[int, Equation] = {}
        for equation in live:
            waiting = [makers[equation.outvars[0]] if equation.outvars else equation]
            while waiting:
                before = (makers[x] for x in equations.variables(waiting[-1].invars) if x in makers)
                if (first := next((each for each in before if id(each) not in done), None)) is None:
                    done[id(waiting[-1])] = waiting[-1]
                    waiting.pop()
                else:
                    waiting.append(first)
        return list(done.values())


class _Loop:
    def __init__(self, region: Region, ends: Sequence[End], demand: counted.Demand, run: Run) -> None:
        self._region, self._ends, self._run = region, ends, run
        self._masks = {y: demand.of(y) if end.tokens and not end.late else None for end in ends for y in end.results}
        self._reads = demand.reads
        self._products = [
            region.makers[y] for y in {y: None for end in ends for y, _ in end.steps} if y in region.products
        ]

    def equations(self) -> list[Equation]:
        """The loop's own, and one to scale each result for which it took ones."""
        ends, results = self._ends, [(end, y) for end in self._ends for y in end.results]
        leaves = (use[0] for end in ends for use in end.leaves if use != end.late)
        inputs = equations.variables([*leaves, *self._reads])
        outputs = [equations.like(y.aval, y.aval.shape) if end.late else y for end, y in results]
        found = [
            equations.calling(functools.partial(_scaled, end, y), end.equation, [unscaled, end.late[0]], [y])
            for (end, y), unscaled in zip(results, outputs, strict=True)
            if end.late
        ]

        def loop(*given: Tensor) -> list[Tensor]:
            made = self._results(dict(zip(inputs, given, strict=True)))
            return [end.tokens.whole(made[y], y) if end.tokens else made[y] for end, y in results]

        return [equations.calling(loop, self._products[0], inputs, outputs), *found]

    def _results(self, values: Values) -> Values:
        needs = {end: self._needed(end, values) for end in self._ends}
        of_all = [end for end, needed in needs.items() if needed is None]
        # A metric without weights also needs the tokens that the loss ignores, but it needs no gradient there.
        is_masked = any(self._masks.values())
        if of_all and (not is_masked or any(end.tokens is None or end.late for end in of_all)):
            return self._over(self._ends, values, None)
        needed = functools.reduce(jnp.logical_or, (each for each in needs.values() if each is not None))
        found = self._over(self._ends, values, needed)
        if of_all:
            [late] = order.barrier([(~needed).astype("float32")], list(found.values()))
            found |= {
                y: tokens.masked(needed, found[y], rest) for y, rest in self._over(of_all, values, late > 0).items()
            }
        return found

    def _needed(self, end: End, values: Values) -> Tensor | None:
        own = end.tokens or end.uses[0][1]
        assert own is not None
        parts = [counted.support(end, values)]
        if None not in (masks := [self._masks[y] for y in end.results]):
            parts.append(
                functools.reduce(jnp.logical_or, (own.by_token(mask(values)).any(1) for mask in masks if mask))
            )
        known = [part for part in parts if part is not None]
        return functools.reduce(jnp.logical_and, known, own.positions >= 0) if known else None

    def _over(self, ends: Sequence[End], values: Values, needed: Tensor | None) -> Values:
        leaves = {use: None for end in ends for use in end.leaves if use != end.late}
        count = math.prod(self._products[0].outvars[0].aval.shape[:-1])
        inputs: dict[Any, Tensor] = {None: jnp.arange(count)[:, None]}
        inputs |= {(x, own): own.flat(values[x]) for x, own in leaves if own and own.is_in_order}
        of_tokens = [(end.tokens, y) for end in ends if end.tokens for y in end.results]
        sums = [end.results[0] for end in ends if not end.tokens]

        def step(parts: Mapping[Any, Tensor], is_own: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            tile = Tile(parts[None][:, 0], is_own, _compared(self._region, ends))
            for x, own in leaves:
                tile.give((x, own), values[x], parts.get((x, own)))
            found = tile.results(ends)
            return [found[y].reshape(len(is_own), -1) for _, y in of_tokens], [found[y] for y in sums]

        columns, depth = self._products[0].outvars[0].aval.shape[-1], max(map(axes.depth, self._products))
        rows = row_sizes.rows_in_tile(columns, 1, depth, is_trained=bool(sums))
        results = [(own.width(y), y.aval.dtype.name) for own, y in of_tokens]
        loop = TokenLoop(
            step, inputs, results, [(y.aval.shape, y.aval.dtype.name) for y in sums], rows, needed, _shards(count)
        )
        return dict(zip([*(y for _, y in of_tokens), *sums], self._run(loop), strict=True))


def _share(one: End, other: End) -> bool:
    """Whether they have a product in common."""
    return any(
        use in other.steps for use, (equation, _) in one.steps.items() if equation.primitive.name == "dot_general"
    )


def _compared(region: Region, ends: Sequence[End]) -> set[core.Var]:
    """The matrices in which a gradient looks for a maximum's winner. See `extremes.py`."""
    tests = (each for end in ends for each, _ in end.steps.values() if each.primitive.name == "eq")
    pairs = (each.invars for each in tests if len(equations.variables(each.invars)) == 2)
    return {x for pair in pairs for x in pair if region.is_matrix(x) and equations.is_float(x)}


def _scaled(end: End, like: core.Var, unscaled: Tensor, factor: Tensor) -> list[Tensor]:
    assert end.tokens and end.late and end.late[1]
    rows = end.tokens.by_token(unscaled) * end.late[1].by_token(factor)
    return [end.tokens.whole(rows.astype(unscaled.dtype), like)]


def _shards(count: int) -> int:
    """The number of devices among which the examples are divided."""
    if (distribution := keras.distribution.distribution()) is None:
        return 1
    mesh = distribution.device_mesh
    shards = dict(zip(mesh.axis_names, mesh.shape, strict=True)).get(distribution.batch_dim_name, 1)
    return int(np.gcd(shards, count))
