"""Running ranges of a finished step in slices of its batch, as `zoo/plan/slices/` has planned them.

The gradients have been taken already, so the loops only repeat operations, and nothing differentiates them.
"""

import functools
import itertools
from collections.abc import Sequence

from keras import ops

from zoo.backend import Size, Tensor, order, replay_count, windows
from zoo.backend.interface import FinishedStep
from zoo.plan.slices.loops import Loop, Sliced
from zoo.plan.slices.search import Slicing
from zoo.plan.slices.step import Combine, Split
from zoo.plan.trace import Value

_Slices = dict[tuple[int, int | None], Tensor]  # by a tensor's number, and the axis along which it was cut


def run(step: FinishedStep, slicing: Slicing) -> None:
    position = 0
    for sliced, rows in slicing.ranges:
        for index in range(position, sliced.start):
            step.run(index)
        _Range(step, slicing.splits, sliced, rows).run()
        position = sliced.stop
    for index in range(position, len(step.described.instructions)):
        step.run(index)


class _Range:
    def __init__(self, step: FinishedStep, splits: Sequence[Split | None], sliced: Sliced, rows: int) -> None:
        self._step, self._sliced, self._rows, self._instructions = step, sliced, rows, step.described.instructions
        own = range(sliced.start, sliced.stop)
        self._splits = {index: split for index in own if (split := splits[index])}
        self._makers = {y.number: index for index in own for y in self._instructions[index].operation.outputs}
        self._of_one_example: _Slices = {}
        by_barrier = itertools.groupby(self._instructions[sliced.start : sliced.stop], lambda each: each.barrier)
        self._barriers = {first: list(views) for first, views in by_barrier}
        # Without something to wait for, a replay's loops would all start with the step.
        earlier = (each.operation for each in self._instructions[: sliced.start][::-1] if not each.is_view)
        used = {x.number for each in self._instructions[sliced.start :] for x in each.operation.inputs}
        latest = (y for op in earlier for y in op.outputs if y.is_float and y.number in used and y.size > 1)
        self._after = [step.tensor(y) for y in itertools.islice(filter(step.is_whole, latest), 2)]

    def run(self) -> None:
        step = self._step
        for part in self._sliced.parts:
            if isinstance(part, Loop):
                self._loop(part)
                continue
            each, op = self._instructions[part], self._instructions[part].operation
            if each.barrier is not None:
                step.assign(op.outputs[0], step.wait(part, [step.tensor(op.inputs[0])], self._after)[0])
            elif each.reads_shape and not all(map(step.is_whole, op.inputs)):
                step.run_on_shape(part, self._shape(op.inputs[0]))
            else:
                step.run(part)
        step.end_range(range(self._sliced.start, self._sliced.stop), self._after)

    def _loop(self, loop: Loop) -> None:
        replay_count.add(self)
        step, axes, size = self._step, self._sliced.axes, self._step.batch_size
        combine = [self._splits[self._makers[y.number]].combine for y in loop.results]
        dtypes = [step.dtype(y) for y in loop.results]
        # In 16 bits, a sum over hundreds of slices would lose the later ones.
        wide = [
            "float32" if y.is_float and y.itemsize < 4 and y.number not in axes else dtype
            for y, dtype in zip(loop.results, dtypes, strict=True)
        ]
        neutral = [ops.full((1,), how is Combine.ALL, dtype) for how, dtype in zip(combine, wide, strict=True)]
        pairs = zip(order.firmly_after(neutral, self._after), loop.results, strict=True)
        totals = [ops.broadcast_to(value[0], self._shape(y)) for value, y in pairs]

        def turn(offset: Size, rows: Size, index: Tensor, totals: list[Tensor]) -> list[Tensor]:
            first, slices, found = offset + index * rows, _Slices(), []
            count = rows if step.needs_fixed_sizes else windows.least(rows, size - first)
            self._evaluate(loop.body, first, count, slices)
            for y, how, total in zip(loop.results, combine, totals, strict=True):
                part = ops.cast(slices[y.number, axis := axes.get(y.number)], total.dtype)
                if axis is not None:
                    found.append(step.with_slice(total, part, axis, first))
                elif how is Combine.MEAN:
                    found.append(total + part * (ops.cast(count, total.dtype) / ops.cast(size, total.dtype)))
                else:
                    found.append(
                        total + part if how is Combine.SUM else total | part if how is Combine.ANY else total & part
                    )
            return found

        with order.not_before(self._after):
            for offset, rows, count in self._stretches():
                totals = windows.loop(count, functools.partial(turn, offset, rows), totals)
        for y, total, dtype in zip(loop.results, totals, dtypes, strict=True):
            step.assign(y, ops.cast(total, dtype))
        self._after = [step.tensor(y) for y in loop.results if y.is_float][-2:] or self._after

    def _stretches(self) -> list[tuple[Size, Size, Size]]:
        """The first example, the examples in a slice and the number of slices, for each size that slices have."""
        size = self._step.batch_size
        count = -(-size // self._rows)
        large, small = -(-size // count), size // count
        if not self._step.needs_fixed_sizes:
            return [(0, large, -(-size // large))]
        both = [(0, large, size % count), (size % count * large, small, count - size % count)]
        return [each for each in both if not isinstance(each[2], int) or each[2]]

    def _evaluate(self, body: Sequence[int], first: Size, count: Size, slices: _Slices) -> None:
        step = self._step

        def inputs(index: int) -> list[Tensor]:
            keys = list(zip(self._instructions[index].operation.inputs, self._splits[index].inputs, strict=True))
            for x, axis in keys:
                if axis is not None and (x.number, axis) not in slices:
                    slices[x.number, axis] = step.slice(x, axis, first, count)
            return [step.shared(x) if axis is None else slices[x.number, axis] for x, axis in keys]

        def note(index: int, results: Sequence[Tensor]) -> None:
            outputs = zip(self._instructions[index].operation.outputs, self._splits[index].outputs, strict=True)
            slices.update(zip(((y.number, axis) for y, axis in outputs), results, strict=True))

        for barrier, group in itertools.groupby(body, lambda index: self._instructions[index].barrier):
            if barrier is None:
                for index in group:
                    note(index, step.run_on_slice(index, self._splits[index], inputs(index), first, count))
                continue
            passing = list(group)
            every = self._barriers[barrier]
            keys = ((x.number, self._sliced.axes.get(x.number)) for each in every for x in each.operation.inputs)
            late = step.wait(barrier, [inputs(at)[0] for at in passing], [slices[key] for key in keys if key in slices])
            for index, x in zip(passing, late, strict=True):
                note(index, [x])

    def _shape(self, y: Value) -> list[Size]:
        """Of a tensor that does not exist whole. Where sizes are open, only computing one example can tell."""
        step, axis = self._step, self._sliced.axes.get(y.number)
        if (known := step.shape(y)) is not None:
            return known
        stack, body = [y], set[int]()
        while stack:
            x = stack.pop()
            is_known = (x.number, self._sliced.axes.get(x.number)) in self._of_one_example or step.is_whole(x)
            if not is_known and (index := self._makers[x.number]) not in body:
                body.add(index)
                stack += self._instructions[index].operation.inputs
        self._evaluate(sorted(body), 0, 1, self._of_one_example)
        sizes = step.sizes(self._of_one_example[y.number, axis], len(y.shape))
        return [size * step.batch_size if at == axis else size for at, size in enumerate(sizes)]
