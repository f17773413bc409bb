"""A finished step as a flat list of equations, which the engine runs whole or on slices of the batch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import keras
import numpy as np
from jax import lax
from jax.extend import core

from zoo.backend import slicing
from zoo.backend.interface import Tensor
from zoo.backend.jax import choices, equations, extremes, fused, order, splits, staging
from zoo.backend.jax.costs import Describer
from zoo.backend.jax.equations import Equation, Values
from zoo.backend.jax.replay import KEPT
from zoo.backend.jax.scans import Scan
from zoo.plan.slices.step import Instruction, Scratch, Split, Step
from zoo.plan.trace import Kind, Operation, Value

_T = TypeVar("_T")
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def rewritten(
    code: Callable[[], _T], batch: Sequence[Tensor], shapes: Sequence[Any], rewrite: Callable[["FinishedStep"], bool]
) -> _T:
    def traced() -> _T:
        with slicing.expected():
            return code()

    def evaluate(staged: staging.Staged, _: Any) -> list[Tensor]:
        size = len(batch[0])
        own = [x for x, value in staged.values.items() if any(value is each and len(each) == size for each in batch)]
        step = FinishedStep(staged.equations, own, staged.outputs, staged.values, size)
        for index in () if own and rewrite(step) else range(len(step.described.instructions)):
            step.run(index)
        return step.results()

    return staging.staged(traced, evaluate)


class FinishedStep:
    """See `interface.FinishedStep`."""

    needs_fixed_sizes = True

    def __init__(
        self, given: Sequence[Equation], batch: Sequence[core.Var], results: Sequence[Any], constants: Values, size: int
    ) -> None:
        self.batch_size, self._results, self._values, describer = size, list(results), dict(constants), Describer()
        every = list(_opened(given, self._results, self._values))
        every = [each for each in equations.pruned(every, self._results) if each.outvars or each.effects]
        self.makers = {y: each for each in every for y in each.outvars}
        self._atoms, self._equations, instructions = dict[int, Any](), list[Equation](), list[Instruction]()
        self._scans, with_effects = dict[int, Scan](), list[int]()
        used = {*equations.variables(x for each in every for x in each.invars), *equations.variables(self._results)}
        # New weights and states take the memory of the old ones.
        donated = {y for y in equations.variables(self._results) if size not in y.aval.shape[:1]}
        for equation in every:
            for number, each in enumerate(_instructions(equation, describer, len(instructions), size, self.makers)):
                op = each.operation
                if op.kind is Kind.IN_PLACE and donated.issuperset(equation.outvars):
                    each = dataclasses.replace(each, operation=op._replace(kind=Kind.GIVEN))
                if equation.primitive.name == "scan" and not equation.effects:
                    self._scans[len(instructions)] = scan = self._scan(equation, used.__contains__)
                    each = dataclasses.replace(each, splits=list(scan.ways))
                if equation.effects:
                    each, with_effects = dataclasses.replace(each, after=with_effects), [len(instructions)]
                instructions.append(each)
                self._equations.append(equation)
                self._atoms.update(zip((x.number for x in op.inputs), equation.invars[number:], strict=False))
                self._atoms.update(zip((y.number for y in op.outputs), equation.outvars[number:], strict=False))
        self._atoms |= {describer.value(x).number: x for x in batch}
        ends = [*map(describer.value, batch)], [*map(describer.value, self._results)]
        self.described = Step(instructions, *ends, changes_layouts=fused.is_before_ampere())

    def _scan(self, equation: Equation, is_used: Callable[[core.Var], bool]) -> Scan:
        every, results, constants = equations.flattened(closed := equation.params["jaxpr"])
        body = FinishedStep(every, closed.jaxpr.invars, results, constants, self.batch_size)
        return Scan(equation, body, self.makers, is_used)

    def equation(self, index: int) -> Equation:
        return self._equations[index]

    def results(self) -> list[Tensor]:
        return [jnp.asarray(equations.read(self._values, y)) for y in self._results]

    def run(self, index: int) -> None:
        equation = self._equations[index]
        if self.described.instructions[index].barrier in (None, index):
            inputs = [equations.read(self._values, x) for x in equation.invars]
            is_once = order.is_computed_once(equation)
            found = [*map(order.computed_once, inputs)] if is_once else equations.apply(equation, inputs)
            self._values.update(zip(equation.outvars, found, strict=True))

    def run_on_shape(self, index: int, shape: Sequence[int]) -> None:
        raise AssertionError("No equation reads a shape.")

    def run_on_slice(self, index: int, split: Split, inputs: list[Tensor], first: Tensor, count: int) -> list[Tensor]:
        if index in self._scans:
            return self._scans[index].on_slice(split, inputs, first, count)
        return splits.on_slice(self._equations[index], split, inputs, self.batch_size, first, count)

    def wait(self, index: int, tensors: list[Tensor], after: Sequence[Tensor]) -> list[Tensor]:
        if order.is_computed_once(self._equations[index]):
            return [*map(order.computed_once, tensors)]
        return lax.optimization_barrier((tensors, list(after)))[0]

    def end_range(self, indices: range, last: Sequence[Tensor]) -> None:
        """Equations wait only for what they read."""

    def is_whole(self, x: Value) -> bool:
        return isinstance(atom := self._atoms[x.number], core.Literal) or atom in self._values

    def tensor(self, x: Value) -> Tensor:
        return equations.read(self._values, self._atoms[x.number])

    shared = tensor

    def assign(self, y: Value, tensor: Tensor) -> None:
        self._values[self._atoms[y.number]] = tensor

    def dtype(self, y: Value) -> str:
        return keras.backend.standardize_dtype(np.dtype(self._atoms[y.number].aval.dtype))

    def shape(self, y: Value) -> list[int] | None:
        return list(y.shape)

    def sizes(self, x: Tensor, rank: int) -> list[int]:
        return list(x.shape)

    def slice(self, x: Value, axis: int, first: Tensor, count: int) -> Tensor:
        each = x.shape[axis] // self.batch_size
        return lax.dynamic_slice_in_dim(self.tensor(x), first * each, count * each, axis)

    def with_slice(self, whole: Tensor, part: Tensor, axis: int, first: Tensor) -> Tensor:
        return lax.dynamic_update_slice_in_dim(whole, part, first * (whole.shape[axis] // self.batch_size), axis)


def _opened(every: Sequence[Equation], results: list[Any], constants: Values) -> Iterator[Equation]:
    """With the bodies of calls in their place, since no derivative will be taken any more. It renames `results`."""
    names: dict[core.Var, Any] = {}

    def named(atoms: Sequence[Any]) -> list[Any]:
        return [names.get(x, x) if isinstance(x, core.Var) else x for x in atoms]

    for equation in every:
        inputs, body = named(equation.invars), equation.params.get(_CALLS.get(equation.primitive.name, ""))
        if body is None:
            yield equation.replace(invars=inputs)
            continue
        if equation.params.get("differentiated") and (own := equations.variables(inputs)):  # a replay
            late = {x: core.Var(x.aval) for x in own}
            ends = {"invars": own, "outvars": [*late.values()], "params": {}, "effects": core.no_effects}
            yield equation.replace(primitive=lax.optimization_barrier_p, **ends)
            inputs = [late[x] if isinstance(x, core.Var) else x for x in inputs]
        closed = body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, ())
        inner, made, held = equations.flattened(closed, inputs=inputs)
        constants.update(held)
        yield from _opened(inner, made, constants)
        names.update(zip(equation.outvars, made, strict=True))
    results[:] = named(results)


def _instructions(
    equation: Equation, describer: Describer, index: int, size: int, makers: dict[core.Var, Equation]
) -> Iterator[Instruction]:
    name = equation.primitive.name
    if equation.primitive is lax.optimization_barrier_p:
        for x, y in zip(map(describer.value, equation.invars), map(describer.value, equation.outvars), strict=True):
            own = [Split((axis,), (axis,)) for axis in range(len(x.shape))]
            yield Instruction(Operation(Kind.VIEW, [x], [y]), own, barrier=index)
        return
    if not equation.outvars:
        yield Instruction(Operation(Kind.OTHER, [*map(describer.value, equation.invars)], ()))
        return
    *inner, op = describer.operations(equation)
    is_kept = name in choices.RANKING or (name == "name" and equation.params["name"] == KEPT)
    is_view = op.kind in (Kind.VIEW, Kind.DETACH) and not is_kept and len(op.inputs) == 1
    kind = Kind.VIEW if is_view else Kind.IN_PLACE if name in splits.ELEMENTWISE else Kind.OTHER
    scratch = op.workspace + sum(y.bytes for each in inner if each.kind is not Kind.VIEW for y in each.outputs)
    op = op._replace(kind=kind, is_kept=is_kept)
    is_winner = name in extremes.NAMES or name.startswith("reduce_window_m")
    yield Instruction(
        op, splits.of(equation, size, makers), picks_winner=is_winner, scratch=Scratch(scratch, 0, scratch)
    )
