"""A `scan` on slices of the batch: the same loop, with a body that runs on slices.

That holds if the body treats the examples apart. It may also sum over them, as a weight's gradient does, if it only
adds such sums up: each slice's loop then gives its share of the total.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax import splits
from zoo.backend.jax.equations import Equation
from zoo.plan.slices.step import Combine, Split, follow_batch

# Each is linear in all of its inputs together.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "transpose", "reshape", "squeeze", "broadcast_in_dim", "rev"),
    *("pad", "slice", "split", "concatenate", "copy"),
}


class _State(enum.Enum):
    """Of a tensor that is not sliced."""

    WHOLE = enum.auto()  # it is the same for every slice
    SHARE = enum.auto()  # the slices' values add up to it


class _Way(NamedTuple):
    splits: Sequence[Split | None]  # of the body's instructions
    states: Mapping[int, int | _State]  # of its tensors, by number. A sliced one has its axis


class Scan:
    """`body` is a `FinishedStep` of the scan's body, whose `batch` is all that the body takes."""

    def __init__(self, equation: Equation, body: Any, makers: Mapping[core.Var, Equation], used: Callable) -> None:
        self._equation, self._body, self.ways = equation, body, dict[Split, _Way]()
        self._first, self._carried = equation.params["num_consts"], equation.params["num_carry"]
        self._is_zero = [splits.is_zero(x, makers) for x in equation.invars]
        self._is_used = [*map(used, equation.outvars)]
        tried = set[tuple[int, Any]]()
        for x in body.described.batch:
            for axis in (axis for axis, size in enumerate(x.shape) if size and size % body.batch_size == 0):
                if (x.number, axis) not in tried:
                    tried |= self._try({x.number: axis}).items()

    def on_slice(self, split: Split, inputs: Sequence[Tensor], first: Tensor, count: int) -> list[Tensor]:
        body, way, params = self._body, self.ways[split], self._equation.params
        step, moving = body.described, self._first + self._carried

        def turn(carry: list[Tensor], given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            for x, tensor in zip(step.batch, [*inputs[: self._first], *carry, *given], strict=True):
                body.assign(x, tensor)
            for index, (each, own) in enumerate(zip(step.instructions, way.splits, strict=True)):
                if own is None or each.barrier is not None:
                    body.run(index)
                    continue
                parts = [
                    body.tensor(x) if axis in (None, way.states.get(x.number)) else body.slice(x, axis, first, count)
                    for x, axis in zip(each.operation.inputs, own.inputs, strict=True)
                ]
                for y, tensor in zip(
                    each.operation.outputs, body.run_on_slice(index, own, parts, first, count), strict=True
                ):
                    body.assign(y, tensor)
            results = body.results()
            return results[: self._carried], results[self._carried :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(turn, [*inputs[self._first : moving]], [*inputs[moving:]], **options)
        return [*last, *stacked]

    def _try(self, axes: dict[int, int]) -> dict[int, int]:
        """Follow these axes through the body and around the loop. Returns them with all that they lead to."""
        step, size = self._body.described, self._body.batch_size
        carried = list(zip(step.batch[self._first :], step.results[: self._carried], strict=False))
        while True:
            chosen, known = follow_batch(step, axes, size), len(axes)
            for pair in ([x.number for x in pair] for pair in carried):
                for one, other in (pair, pair[::-1]):
                    axes.update({other: axes[one]} if one in axes and other not in axes else {})
            if len(axes) == known:
                break
        given: dict[int, int | _State] = {x.number: axes.get(x.number, _State.WHOLE) for x in step.batch}
        states = self._states(chosen, given, is_final=False)
        shares = [at for at, (_, y) in enumerate(carried) if states and states.get(y.number) is _State.SHARE]
        given |= {carried[at][0].number: _State.SHARE for at in shares if self._is_zero[self._first + at]}
        if not (states := self._states(chosen, given, is_final=True)):
            return axes
        inputs, outputs = ([states.get(x.number, _State.WHOLE) for x in each] for each in (step.batch, step.results))
        is_steady = inputs[self._first :][: self._carried] == outputs[: self._carried]
        if is_steady and not any(
            state is _State.WHOLE and used for state, used in zip(outputs, self._is_used, strict=True)
        ):
            self.ways[Split(_outside(inputs, self._first + self._carried), _outside(outputs, self._carried))] = _Way(
                chosen, states
            )
        return axes

    def _states(
        self, chosen: Sequence[Split | None], given: Mapping[int, int | _State], is_final: bool
    ) -> dict[int, int | _State] | None:
        """None if the body needs a sliced tensor or a sum whole. Until it `is_final`, any state may yet be a share."""
        body, states = self._body, dict(given)
        for index, (each, split) in enumerate(zip(body.described.instructions, chosen, strict=True)):
            equation, op = body.equation(index), each.operation
            inputs = [states.get(x.number, _State.WHOLE) for x in op.inputs]
            if each.barrier is not None:
                outputs = inputs
            elif _State.SHARE in inputs:
                others = (x for x, state in zip(equation.invars, inputs, strict=True) if state is not _State.SHARE)
                is_cast = equation.primitive.name == "convert_element_type" and op.outputs[0].is_float
                if split or not (is_cast or equation.primitive.name in _LINEAR):
                    return None
                if is_final and not all(splits.is_zero(x, body.makers) for x in others):
                    return None
                outputs = [_State.SHARE] * len(op.outputs)
            else:
                axes = split.inputs if split else [None] * len(inputs)
                if any(state not in (_State.WHOLE, axis) for state, axis in zip(inputs, axes, strict=True)):
                    return None
                if split and split.combine is not Combine.SUM:
                    return None
                outputs = [_State.SHARE if axis is None else axis for axis in split.outputs] if split else []
            states.update(zip((y.number for y in op.outputs), outputs, strict=False))
        return states


def _outside(states: Sequence[int | _State], stacked: int) -> tuple[int | None, ...]:
    """The axes that the loop's own tensors have. From the number `stacked` on, their first axis is the steps'."""
    return tuple(state + (at >= stacked) if isinstance(state, int) else None for at, state in enumerate(states))
