"""What some consecutive operations allocate, and which tensors their gradients hold on to."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from zoo.plan.loops import Stretches, steps_of
from zoo.plan.trace import Kind, Loop, Needs, Operation, Value, work

SMALLEST_BUFFER = 256
_TILE_COPIES = 5  # the scores, their softmax, a mask, and two gradients


@dataclasses.dataclass(frozen=True)
class LoopUsage:
    loop: Loop
    each: float  # the bytes that it keeps of a step
    work: float  # of all steps

    @property
    def kept(self) -> float:
        return steps_of(self.loop) * self.each

    @property
    def stretches(self) -> Stretches | None:
        return Stretches.best(self.loop, self.each)


@dataclasses.dataclass
class Usage:
    """Tensors are named by their buffer: a reshape shares its input's."""

    made: dict[int, float] = dataclasses.field(default_factory=dict)  # bytes of each new activation
    saved: set[int] = dataclasses.field(default_factory=set)
    loops: list[LoopUsage] = dataclasses.field(default_factory=list)
    is_unbounded: bool = False  # a loop keeps something of each step, and their number is not known
    early: float = 0  # this and the next two are those of `Operation`
    scratch: float = 0
    workspace: float = 0
    in_loop: float = 0  # the most that a loop, or one over tiles, takes for itself
    pinned: float = 0  # bytes of such loops' results, and of what cannot be repeated, which are kept under any plan
    zeros: float = 0  # bytes of the lists that XLA holds for the gradients of loops, under any plan
    in_tiles: float = 0  # bytes that would be saved, were they not made in such loops
    multiplications: float = 0
    repeated: float = 0  # those of them that the loops repeat in the backward pass
    rewritten: float = 0  # the bytes that they write again there
    overwritten: set[int] = dataclasses.field(default_factory=set)
    views: dict[int, int] = dataclasses.field(default_factory=dict)

    def buffer(self, value: Value) -> int:
        return self.views.get(value.number, value.number)

    def kept(self, besides: Collection[int] = ()) -> float:
        """The bytes of the new activations that the backward pass needs."""
        in_loops = self.zeros + sum(each.kept + each.loop.sequences for each in self.loops)
        return in_loops + sum(self.made.get(buffer, 0) for buffer in self.saved if buffer not in besides)

    @property
    def work(self) -> float:
        """Without that of tiles."""
        own = work(self.multiplications - self.repeated, sum(self.made.values()) - self.rewritten)
        return own + sum(each.work for each in self.loops)


def usage(operations: Sequence[Operation], xla: bool = False, tiles: Mapping[int, float] | None = None) -> Usage:
    """`tiles` has the tensors that exist only a few rows at a time, by number, each with the bytes of a tile."""
    found, tiles = Usage(), tiles or {}
    constants: set[int] = set()  # tensors that no gradient reaches: numbers, masks, noise, and what is made of those
    widened: dict[int, int] = {}  # with their originals
    sums: dict[int, Sequence[Value]] = {}  # with what each was before its bias

    def varies(value: Value) -> bool:
        return value.is_float and value.number not in constants

    for op in operations:
        if op.kind is Kind.GIVEN:
            continue
        if op.kind is Kind.DETACH or not any(map(varies, op.inputs)):
            constants.update(y.number for y in op.outputs)
        if op.kind in (Kind.VIEW, Kind.DETACH):
            found.views[op.outputs[0].number] = found.buffer(op.inputs[0])
            continue
        written = sum(y.bytes for y in op.outputs)
        found.made.update({y.number: y.bytes for y in op.outputs})
        found.multiplications += op.multiplications
        copies = sum(x.bytes for x in op.inputs if found.buffer(x) in widened) if op.multiplications else 0
        found.scratch, found.workspace = max(found.scratch, op.scratch + copies), max(found.workspace, op.workspace)
        found.early += op.early
        for loop in op.loops:
            _add_loop(found, loop, xla, has_gradient=any(map(varies, op.inputs)))
        if op.kind is Kind.IN_PLACE:
            found.overwritten.update(map(found.buffer, [op.inputs[0], *sums.get(op.inputs[0].number, ())]))
        if op.kind is Kind.SUM:
            sums[op.outputs[0].number] = op.inputs[:1]
        if op.kind is Kind.WIDEN and not xla:  # XLA's CPU compiler keeps the wide copy, whatever the gradient asks for
            widened[op.outputs[0].number] = found.buffer(op.inputs[0])
        found.saved.update(widened.get(buffer, buffer) for buffer in map(found.buffer, _needed(op, varies)))
        if in_tiles := [tiles[x.number] for x in (*op.inputs, *op.outputs) if x.number in tiles]:
            # A loop holds the sums of its inputs' gradients, and a tile's share of them.
            totals = sum(x.bytes for x in op.inputs if x.number not in tiles and x.is_float)
            found.in_loop = max(found.in_loop, _TILE_COPIES * max(in_tiles) + 2 * totals)
            found.pinned += 0 if op.outputs[0].number in tiles else op.outputs[0].bytes
            found.repeated += op.multiplications
            found.rewritten += written
        elif op.is_kept:
            found.pinned += written
    found.in_tiles = sum(found.made.get(buffer, 0) for buffer in found.saved & tiles.keys())
    found.saved -= tiles.keys()
    return found


def loop_usage(loop: Loop, xla: bool) -> LoopUsage:
    found = Usage()
    _add_loop(found, loop, xla, has_gradient=True)
    return found.loops[0]


def _add_loop(found: Usage, loop: Loop, xla: bool, has_gradient: bool) -> None:
    body = usage(loop.body, xla)
    # A graph's allocator rounds each small tensor up, and with an open batch size the gradient keeps shapes too.
    besides = loop.weights if xla else SMALLEST_BUFFER * sum(op.makes_activation for op in loop.body)
    each = body.kept() + besides if has_gradient and body.saved else 0
    found.loops.append(LoopUsage(loop, each, steps_of(loop) * body.work))
    found.zeros += xla * loop.gradient_lists * has_gradient
    found.is_unbounded |= bool(each) and (loop.steps is None or body.is_unbounded)
    scratch = min(1.5 * body.scratch, sum(op.scratch for op in loop.body))  # a third kernel may run beside a pair
    found.scratch, found.workspace = max(found.scratch, scratch), max(found.workspace, body.workspace)
    # Its gradient needs room for one step, and for the gradients of its sequences.
    found.in_loop = max(found.in_loop, body.in_loop + sum(body.made.values()) + (1 + xla) * loop.sequences)


def _needed(op: Operation, varies: Callable[[Value], bool]) -> Sequence[Value]:
    if op.needs is Needs.NOTHING or not any(map(varies, op.outputs)):
        return []
    if op.needs in (Needs.FACTORS, Needs.DIVISOR) and not varies(op.inputs[1]):
        return op.inputs[1:]
    if op.needs is Needs.CONDITION or (op.needs is Needs.FACTORS and not varies(op.inputs[0])):
        return op.inputs[:1]
    return {Needs.OUTPUTS: op.outputs, Needs.BOTH: [*op.inputs, *op.outputs]}.get(op.needs, op.inputs)
