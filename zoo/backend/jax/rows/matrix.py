"""Following a large matrix through the equations that treat its rows apart, to the small results that come of it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from zoo.backend import row_sizes
from zoo.backend.interface import Loop, Tensor
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.rows import axes
from zoo.backend.jax.rows.axes import Layout
from zoo.backend.jax.rows.subgraph import Subgraph

_IN_TWO_STEPS = {"reduce_sum", "reduce_and", "reduce_or"}  # in each row and then over the rows, with the same gradient


class Code:
    """Equations in their order, with the positions of those that are `kept`, and the tensors that leave them."""

    def __init__(self, every: Sequence[Equation], kept: Collection[int], outputs: Sequence[Any]) -> None:
        self.equations, self.outputs = every, equations.variables(outputs)
        self.makers = {y: equation for equation in every for y in equation.outvars}
        self.positions = {y: at for at, equation in enumerate(every) for y in equation.outvars}
        self.kept = {y for at in kept for y in every[at].outvars}

    def is_large(self, x: core.Var, layout: Layout, columns: int) -> bool:
        """Whether it has the rows and the columns, as a mask does, and could be made again in each tile."""
        return x not in self.kept and any(size == columns for at, size in enumerate(x.aval.shape) if at != layout.axis)


class Place(NamedTuple):
    rows: Layout
    columns: int | None  # their axis, unless they have been summed away


@dataclasses.dataclass
class Matrix:
    """What becomes of `start`, whose `columns` are along that axis. `before` has the tensors that lead to it."""

    code: Code
    start: core.Var
    rows: Layout
    columns: int
    before: Collection[core.Var] = ()
    depth: int | None = None  # see `row_sizes.rows_in_tile`

    def __post_init__(self) -> None:
        self.places = {self.start: Place(self.rows, self.columns)}
        self.needing_whole: list[Equation] = []
        self._ends: set[core.Var] = set()  # that we follow no further
        self._results: dict[core.Var, None] = {}  # the small tensors that other code uses
        self._sums: list[Equation] = []  # over the rows and the columns at once
        for equation in self.code.equations[self.code.positions[self.start] + 1 :]:
            if used := [x for x in equations.variables(equation.invars) if x in self.places]:
                self._follow(equation, used)
        small = (x for x in self.code.outputs if x in self.places and self.places[x].columns is None)
        self._results |= dict.fromkeys(small)

    def in_tiles(self, run: Callable[[Loop], Tensor]) -> dict[int, Equation]:
        """For each equation that gives a small result, by its position: one that runs loops over tiles instead.

        There is none if the whole matrix is needed anyway.
        """
        code, found = self.code, dict[int, Equation]()
        for position in dict.fromkeys(code.positions[y] for y in self._results):
            own = code.equations[position]
            found[position] = self._looped(run, own, own, self.places[own.outvars[0]].rows, lambda y: y)
        for own in self._sums:
            rows, aval = self.places[own.invars[0]].rows, own.invars[0].aval
            others = tuple(axis for axis in own.params["axes"] if axis != rows.axis)
            rows = rows._replace(axis=rows.axis - sum(axis < rows.axis for axis in others))
            shape = [size for axis, size in enumerate(aval.shape) if axis not in others]
            of_rows = own.replace(params={**own.params, "axes": others}, outvars=[equations.like(aval, shape)])
            finish = functools.partial(own.primitive.bind, **{**own.params, "axes": (rows.axis,)})
            found[code.positions[own.outvars[0]]] = self._looped(run, own, of_rows, rows, finish)
        return {} if self.needing_whole else found

    def _looped(
        self,
        run: Callable[[Loop], Tensor],
        own: Equation,
        last: Equation,
        layout: Layout,
        finish: Callable[..., Tensor],
    ) -> Equation:
        makers = {**self.code.makers, **dict.fromkeys(last.outvars, last)}
        subgraphs = [Subgraph(y, layout, makers, self._is_inside) for y in last.outvars]
        inside, shape = subgraphs[0].inside, self.start.aval.shape
        # The backward pass's tiles might make another choice than the forward pass's did.
        if equations.is_float(last.outvars[0]) and not self.code.kept.isdisjoint(inside.keys() - last.outvars):
            self.needing_whole.append(own)
        across = self.start.aval.size // shape[self.columns] // self.rows.length
        return looped(own, subgraphs, run, row_sizes.rows_in_tile(shape[self.columns], across, self.depth), finish)

    def _is_inside(self, x: core.Var, layout: Layout) -> bool:
        if x in self.places or x in self.before:
            return x not in self._ends
        is_operand = x in equations.variables(self.code.makers[self.start].invars)
        is_early = self.before and self.code.positions[x] < self.code.positions[self.start]
        return not (is_operand or is_early) and self.code.is_large(x, layout, self.start.aval.shape[self.columns])

    def _follow(self, equation: Equation, used: Sequence[core.Var]) -> None:
        matrices = [x for x in used if self.places[x].columns is not None]
        followed = {x: self.places[x].rows for x in used if x not in self._ends}
        is_choice = not matrices and not self.code.kept.isdisjoint(equation.outvars)
        rows = None if is_choice or not followed else _layout_of_result(equation, followed)
        self._results |= dict.fromkeys(x for x in used if x not in matrices and (rows is None or x in self._ends))
        if rows is None:
            is_sum = (
                equation.primitive.name in _IN_TWO_STEPS and self.places[used[0]].columns in equation.params["axes"]
            )
            (self._sums if is_sum else self.needing_whole).extend([equation] * bool(matrices))
            return
        columns = next(filter(None, (_layout_of_result(equation, {x: self._columns_of(x)}) for x in matrices)), None)
        if equation.primitive.name in ("concatenate", "pad") and matrices:  # more columns, such as a sink's
            columns = self._columns_of(matrices[0])
        self.places |= dict.fromkeys(equation.outvars, Place(rows, columns and columns.axis))
        # A loop ends with the product of attention's weights and values, or with a choice such as an argmax.
        is_end = equation.primitive.name == "dot_general" or not all(map(equations.is_float, equation.outvars))
        self._ends.update(equation.outvars if matrices and columns is None and is_end else ())

    def _columns_of(self, x: core.Var) -> Layout:
        axis = self.places[x].columns or 0
        return Layout(axis, x.aval.shape[axis])


def looped(
    equation: Equation,
    subgraphs: Sequence[Subgraph],
    run: Callable[[Loop], Tensor],
    rows: int,
    finish: Callable[[Tensor], Tensor] = lambda y: y,
) -> Equation:
    """An equation with the same results, each of which comes from a loop over tiles of its subgraph."""
    leaves = subgraphs[0].leaves

    def loops(*given: Tensor) -> list[Tensor]:
        return [finish(each.in_tiles(run, rows, dict(zip(leaves, given, strict=True)))) for each in subgraphs]

    return equations.calling(loops, equation, leaves, equation.outvars)


def _layout_of_result(equation: Equation, given: dict[core.Var, Layout]) -> Layout | None:
    """Where its results have the axis that these inputs have, if it treats that axis's positions apart."""
    length = next(iter(given.values())).length
    for axis, size in enumerate(getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()):
        for layout in _layouts(axis, size, length):
            pairs = zip(equation.invars, axes.of_inputs(equation, layout) or [None] * len(equation.invars), strict=True)
            if all(own and own[:2] == given[x][:2] for x, own in pairs if isinstance(x, core.Var) and x in given):
                return layout
    return None


def _layouts(axis: int, size: int, length: int) -> Iterable[Layout]:
    """The rows stay as many, perhaps merged with the examples, or else they were sliced."""
    return (Layout(axis, each) for each in dict.fromkeys((length, size)) if size and not size % each)
