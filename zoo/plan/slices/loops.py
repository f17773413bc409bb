"""A range of a step's instructions as loops over slices of the batch, and what that costs.

Inside the range, a tensor with the batch's axis is *sliced*: each loop that needs it computes it again, a slice at a
time. A loop's results are the sums over the batch, and the sliced tensors that something needs whole. Whatever depends
on such a result belongs to a later loop. So the number of loops follows from the step:

    one     if the examples are independent, and then nothing is repeated
    two     if the loss compares them: one for the outputs, and one for both passes
    more    with live batch norm: two or three for each norm in the range

Each result is made by the last loop that can, so that a metric costs no loop of its own.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zoo.plan.slices import liveness
from zoo.plan.slices.liveness import Access
from zoo.plan.slices.step import Split, Step, follow_batch
from zoo.plan.trace import Kind, Value, work

_DISORDER = 1.3  # a loop's operations do not run quite in their order, and so hold more at once
_SMALL = 1 / 8  # of its largest tensor, up to which a network's outputs are stored
_MOST_TRACED = 12_000  # instructions that a range's loops may repeat, beyond four times its length


class Loop(NamedTuple):
    body: Sequence[int]  # the indices of its instructions
    results: Sequence[Value]


@dataclasses.dataclass(frozen=True)
class Sliced:
    """`instructions[start:stop]`, as loops and the instructions that run whole between them."""

    start: int
    stop: int
    parts: Sequence[Loop | int]
    axes: Mapping[int, int]  # of the sliced tensors, by their numbers
    extra: float  # the work that it repeats
    fixed: np.ndarray  # for each part: the bytes in use whatever the size of a slice, and those for each example
    per_example: np.ndarray

    def working(self, rows: int) -> float:
        return float(np.max(self.fixed + rows * self.per_example, initial=0))

    def most_rows(self, room: float) -> int:
        """That a slice can have in so many bytes."""
        spare = (room - self.fixed) / np.maximum(self.per_example, 1)
        return max(math.floor(np.min(spare, initial=room)), 0)


class Flow:
    """A step, with what makes and uses each tensor, and its memory if nothing is sliced."""

    def __init__(self, step: Step) -> None:
        self.step, self.splits = step, follow_batch(step, {x.number: 0 for x in step.batch}, step.batch_size)
        self.operations = operations = [each.operation for each in step.instructions]
        count = len(operations)
        self.makers = {y.number: at for at, op in enumerate(operations) for y in op.outputs}
        self.last_use = {x.number: at for at, op in enumerate(operations) for x in op.inputs}
        self.last_use |= {y.number: count for y in step.results}
        self._roots: dict[int, int] = {}
        for each in (each.operation for each in step.instructions if each.is_view):
            self._roots[each.outputs[0].number] = self.buffer(each.inputs[0])
        self.work = [
            work(op.multiplications, sum(self.made(at).values())) if self.splits[at] else 0
            for at, op in enumerate(operations)
        ]
        accesses = [self.access(at) for at in range(count)]
        self.sizes = {buffer: size for each in accesses for buffer, size in each.makes.items()}
        self.ends = {buffer: at for at, each in enumerate(accesses) for buffer in (*each.makes, *each.reads)}
        self.ends |= dict.fromkeys(map(self.buffer, step.results), count)
        lives = [(self.makers[buffer], self.ends[buffer], size) for buffer, size in self.sizes.items()]
        self._lives = made, ended, sizes = tuple(np.array(lives, np.int64).reshape(-1, 3).T)
        changes = np.bincount(made + 1, sizes, count + 2) - np.bincount(ended + 1, sizes, count + 2)
        self.crossing = np.cumsum(changes)[: count + 1]  # the bytes that pass each cut
        self.working = liveness.during(accesses, set(map(self.buffer, step.results)))
        self.working += [*map(self.scratch, range(count))]

    def at_both(self, start: int, stop: int) -> float:
        """The bytes that pass one cut or the other."""
        made, ended, sizes = self._lives
        return float(self.crossing[start] + sizes[(made >= start) & (made < stop) & (ended >= stop)].sum())

    def buffer(self, x: Value) -> int:
        return self._roots.get(x.number, x.number)

    def made(self, index: int) -> dict[int, float]:
        op = self.operations[index]
        return {} if op.kind in (Kind.VIEW, Kind.GIVEN) else {y.number: y.bytes for y in op.outputs}

    def access(self, index: int) -> Access:
        op = self.operations[index]
        return Access([*map(self.buffer, op.inputs)], self.made(index), op.kind is Kind.IN_PLACE)

    def scratch(self, index: int) -> float:
        return self.step.instructions[index].scratch.whole


def sliced(flow: Flow, start: int, stop: int) -> Sliced | None:
    """None if its loops would be too long to trace and compile."""
    return _Scheduler(flow, start, stop).result()


class _Scheduler:
    """A *level* counts the loops that are still to run, so the last loop has level 1."""

    def __init__(self, flow: Flow, start: int, stop: int) -> None:
        self._flow, self._start, self._stop = flow, start, stop
        self._axes: dict[int, int] = {}
        self._splits: dict[int, Split] = {}
        for index in range(start, stop):
            each, split = flow.step.instructions[index], flow.splits[index]
            if split and (not each.is_view or self._axes.get(each.operation.inputs[0].number) == split.inputs[0]):
                self._splits[index] = split
                pairs = zip(each.operation.outputs, split.outputs, strict=True)
                self._axes |= {y.number: axis for y, axis in pairs if axis is not None}
        self._whole: dict[int, list[int]] = collections.defaultdict(list)  # by the level of the loop that follows
        self._results: dict[int, list[Value]] = collections.defaultdict(list)
        self._set_levels()

    def result(self) -> Sliced | None:
        flow, stored = self._flow, {y.number for results in self._results.values() for y in results}
        while (loops := self._loops(stored)) is not None:
            runs = collections.Counter(index for loop in loops.values() for index in loop.body)
            if not (more := (self._choices(runs) - stored) or (self._small_outputs(loops) - stored)):
                break
            stored |= more
        if loops is None:
            return None
        parts: list[Loop | int] = []
        for level in range(max([*self._whole, *loops], default=0), -1, -1):
            parts += [*reversed(self._whole[level]), *([loops[level]] if level in loops else ())]
        extra = sum(flow.work[at] for loop in loops.values() for at in loop.body) - sum(flow.work[at] for at in runs)
        return Sliced(self._start, self._stop, parts, self._axes, extra, *self._memory(parts))

    def _choices(self, runs: Mapping[int, int]) -> set[int]:
        """A choice that two loops need is stored, since the second might round otherwise and make another one."""
        repeated = (self._flow.operations[index] for index, count in runs.items() if count > 1)
        return {y.number for op in repeated if op.is_kept for y in op.outputs if y.number in self._flow.last_use}

    def _small_outputs(self, loops: Mapping[int, Loop]) -> set[int]:
        """A loss may take several loops. They can start from the network's outputs, if those are small."""
        runs = collections.Counter(index for level, loop in loops.items() if level > 1 for index in loop.body)
        flow, network = self._flow, {index for index, count in runs.items() if count > 1}
        users = runs.keys() - network
        found = {flow.buffer(x) for index in users for x, is_sliced in self._inputs(index) if is_sliced}
        found = {number for number in found if flow.makers[number] in network}
        largest = max((size for index in network for size in flow.made(index).values()), default=0)
        return found if sum(flow.sizes.get(number, 0) for number in found) <= _SMALL * largest else set()

    def _inputs(self, index: int) -> Iterator[tuple[Value, bool]]:
        """Each with whether a loop can hand it over slice by slice."""
        for x, axis in zip(self._flow.operations[index].inputs, self._splits[index].inputs, strict=True):
            yield x, axis is not None and self._axes.get(x.number) == axis

    def _set_levels(self) -> None:
        flow = self._flow
        whole, in_slices, followed = dict[int, int](), dict[int, int](), dict[int, int]()  # when each is first needed

        def need(levels: dict[int, int], key: int, level: int) -> None:
            levels[key] = max(levels.get(key, 0), level)

        for index in reversed(range(self._start, self._stop)):
            each, outputs = flow.step.instructions[index], flow.operations[index].outputs
            wanted = [y for y in outputs if y.number in whole or flow.last_use.get(y.number, 0) >= self._stop]
            levels = [in_slices[y.number] for y in outputs if y.number in in_slices]
            if index not in self._splits or (each.is_view and wanted):
                level = max([followed.get(index, 0), *(whole.get(y.number, 0) for y in outputs)])
                if wanted or each.barrier is None:
                    self._whole[level].append(index)
                    for x in each.operation.inputs:
                        need(in_slices if each.reads_shape and x.number in self._axes else whole, x.number, level)
                for earlier in each.after:
                    need(followed, earlier, level)
            else:
                for y in wanted:
                    levels.append(whole.get(y.number, 0) + 1)
                    self._results[levels[-1]].append(y)
            for x, is_sliced in self._inputs(index) if levels else ():
                need(in_slices if is_sliced else whole, x.number, max(levels))

    def _loops(self, stored: Collection[int]) -> dict[int, Loop] | None:
        """The tensors in `stored` are results of the first loop that computes them, and later loops read those."""
        flow, loops, done = self._flow, dict[int, Loop](), set[int]()
        allowed = _MOST_TRACED + 4 * (self._stop - self._start)
        for level in sorted(self._results, reverse=True):
            stack = [flow.makers[y.number] for y in self._results[level] if y.number not in done]
            body = set(stack)
            while stack:
                for x, is_sliced in self._inputs(stack.pop()):
                    maker = flow.makers[x.number] if is_sliced else None
                    if maker is None or maker in body:
                        continue
                    if x.number not in done or flow.step.instructions[maker].picks_winner:
                        body.add(maker)
                        stack.append(maker)
            if (allowed := allowed - len(body)) < 0:
                return None
            made = (y for index in sorted(body) for y in flow.operations[index].outputs)
            if results := [y for y in made if y.number in stored and y.number not in done]:
                loops[level] = Loop(sorted(body), results)
                done.update(y.number for y in results)
        return loops

    def _memory(self, parts: Sequence[Loop | int]) -> tuple[np.ndarray, np.ndarray]:
        flow, accesses, own = self._flow, list[Access](), list[tuple[float, float]]()
        for part in parts:
            if isinstance(part, int):
                accesses.append(flow.access(part))
                own.append((flow.scratch(part), 0))
                continue
            inside = set(part.body)
            inputs = (pair for index in part.body for pair in self._inputs(index))
            reads = [flow.buffer(x) for x, is_sliced in inputs if not is_sliced or flow.makers[x.number] not in inside]
            sizes = {y.number: y.bytes if y.number in self._axes else y.size * max(y.itemsize, 4) for y in part.results}
            accesses.append(Access(reads, sizes))
            fixed_bytes, each_example = self._inside(part)
            stored = [y.bytes for y in part.results if y.number in self._axes and not flow.step.is_compiled]
            if flow.step.changes_layouts:
                whole = [x for index in part.body for x, _ in self._inputs(index) if flow.buffer(x) in reads]
                stored += [x.bytes for x in (*whole, *part.results) if len(x.shape) > 3]
            own.append((fixed_bytes + max(stored, default=0), each_example))
        touched = {buffer for each in accesses for buffer in (*each.reads, *each.makes) if buffer in flow.sizes}
        earlier = {buffer: flow.sizes[buffer] for buffer in touched if flow.makers[buffer] < self._start}
        kept = {buffer for buffer in touched if flow.ends[buffer] >= self._stop}
        passing = flow.crossing[self._start] - sum(earlier.values())
        fixed, per_example = np.reshape(own, (-1, 2)).T
        return passing + liveness.during([Access((), earlier), *accesses], kept)[1:] + fixed, per_example

    def _inside(self, loop: Loop) -> tuple[float, float]:
        """The bytes that one turn of it takes whatever the size of a slice, and those for each example."""
        flow, accesses, names = self._flow, list[Access](), dict[int, int]()  # the buffer of each slice
        partial = scratch = workspace = 0.0
        for index in loop.body:
            op, split, own = flow.operations[index], self._splits[index], flow.step.instructions[index].scratch
            cut = [x for x, axis in zip(op.inputs, split.inputs, strict=True) if axis is not None]
            if taken := {x.number: x.bytes for x in cut if x.number not in names}:
                accesses.append(Access((), taken))
                names |= {number: number for number in taken}
            names |= {y.number: names[cut[0].number] if op.kind is Kind.VIEW else y.number for y in op.outputs}
            made = flow.made(index)
            makes = {number: size for number, size in made.items() if number in self._axes}
            accesses.append(Access([names[x.number] for x in cut], makes, op.kind is Kind.IN_PLACE))
            partial += sum(made.values()) - sum(makes.values())
            scratch, workspace = max(scratch, own.fixed), max(workspace, own.growing)
        peak = _DISORDER * np.max(liveness.during(accesses)) + workspace
        return partial + scratch, peak / flow.step.batch_size
