"""What each node of a trace costs. The figures come from its operations, so custom layers are costed like Keras's."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from zoo.plan.layers import Run
from zoo.plan.loops import Stretches
from zoo.plan.trace import Cost, Key, Kind, LayerPolicy, Node, Operation, Path, RowTiles, Trace, Value, work
from zoo.plan.usage import Usage, usage

TILED_ATTENTION, TILED_LOGITS, WHOLE_ATTENTION = "attention in tiles", "logits in tiles", "attention whole"
OWN_PLAN = "recompute inside its loop or function"
_FILLS_SEQUENCE = "fills a sequence, of which XLA would hold one more for each replay"
_KEPT_LOOP = "runs a loop that changes state or makes a choice"
_MOST_STEPS = 1024  # a chain's tables grow with the square of this


@dataclasses.dataclass(frozen=True)
class Device:
    """What a step is planned for."""

    gpu: bool = False
    xla: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    """One node, or several that no cut divides. Costs are in bytes and in the unit of `work`."""

    keys: Sequence[Key]
    ends: Sequence[Path]
    weights: Mapping[int, float]
    inputs: Mapping[int, float]  # the bytes of each, by its number
    outputs: Mapping[int, float]  # only those that later steps use
    work: float = 0
    heavy: bool = False  # it holds a convolution or a matrix product
    inner: float = 0  # what its backward pass needs besides its inputs and outputs
    largest: float = 0  # its largest intermediate tensor
    scratch: float = 0  # what its kernels take for themselves
    needs: frozenset[int] = frozenset()  # the inputs and outputs that its backward pass needs
    why_kept: str | None = None  # why it cannot be recomputed, as a phrase about it
    ways: Mapping[LayerPolicy, Cost] | None = None  # of a composite layer, or of a run in tiles
    run: Run | None = None
    notes: tuple[str, ...] = ()
    in_loop: float = 0  # what its loops over tiles take for themselves
    pinned: float = 0  # their results, and others that no replay drops
    in_tiles: float = 0  # what its backward pass would need besides, without tiles
    repeated: float = 0  # the work of its tiles, which is not in `work`: it is repeated once under any plan
    is_unbounded: bool = False  # what it keeps depends on a number of steps that is not known
    stretches: Stretches | None = None  # in which its loops can be replayed
    through_time: Cost | None = None  # what it then costs, apart from its inputs and outputs


def grouped(trace: Trace, names: Sequence[str] = ()) -> list[int]:
    """The index of each step's first node. In a very long trace, a step ends where the fewest bytes pass on."""
    count, stride = len(trace.nodes), math.ceil(len(trace.nodes) / _MOST_STEPS)
    if stride <= 1:
        return list(range(count))
    crossing = np.zeros(count + 2)
    for (maker, value), last in _last_uses(trace.nodes, trace.outputs).items():
        crossing[[maker + 1, last + 1]] += value.bytes, -value.bytes
    crossing = np.cumsum(crossing)[:count]
    starts = {0, *(first + int(np.argmin(crossing[first : first + stride])) for first in range(0, count, stride))}
    for index, node in enumerate(trace.nodes):
        starts |= {index, index + 1} if node.own_costs else set()
        starts |= {index + 1} if any(is_named(path, name) for path in node.ends for name in names) else set()
        starts |= {index} if trace.layers and node.key.layer != trace.nodes[index - 1].key.layer else set()
    return sorted(starts - {count})


def is_named(path: Path, name: str) -> bool:
    """A name matches at any depth, and `outer/inner` narrows it."""
    return f"/{'/'.join(path)}".endswith(f"/{name}")


def steps_of(trace: Trace, starts: Sequence[int], device: Device, rows: RowTiles | None) -> list[Step]:
    """With `rows`, attention and logits run a few rows at a time."""
    nodes = [_joined(trace.nodes[start:stop]) for start, stop in itertools.pairwise([*starts, len(trace.nodes)])]
    keys = [[node.key for node in trace.nodes[a:b]] for a, b in itertools.pairwise([*starts, len(trace.nodes)])]
    outputs: list[list[Value]] = [[] for _ in nodes]
    for maker, value in _last_uses(nodes, trace.outputs):
        outputs[maker].append(value)
    given = {y.number for node in nodes for op in node.operations if op.kind is Kind.GIVEN for y in op.outputs}
    steps = []
    for node, own_keys, made in zip(nodes, keys, outputs, strict=True):
        known = given.intersection(x.number for op in node.operations for x in op.inputs)
        known |= {y.number for op in node.operations for y in op.outputs}
        used = {x for op in node.operations if not op.is_inner for x in op.inputs if x.number not in known}
        ends = ([x for x in used if len(x.shape) > 1], made)
        inputs, results = ({x.number: (rows.sizes if rows else {}).get(x.number, x.bytes) for x in own} for own in ends)
        step = Step(own_keys, node.ends, node.weights, inputs, results)
        if node.own_costs:
            steps.append(dataclasses.replace(step, work=node.own_costs[0], heavy=True, ways=node.own_costs[1]))
        else:
            steps.append(_costed(step, node, [*ends[0], *made], device, rows))
    return steps


def _joined(nodes: Sequence[Node]) -> Node:
    return dataclasses.replace(
        nodes[-1],
        operations=[op for node in nodes for op in node.operations],
        weights={key: size for node in nodes for key, size in node.weights.items()},
        has_own_plan=any(node.has_own_plan for node in nodes),
    )


def _last_uses(nodes: Sequence[Node], results: Sequence[Value]) -> dict[tuple[int, Value], int]:
    """For each tensor that passes from node to node, with the index of its maker: that of its last user."""
    makers, uses = dict[int, int](), dict[tuple[int, Value], int]()
    for index, node in enumerate([*nodes, Node(Key(0, (), 0), [Operation(Kind.OTHER, results, ())])]):
        for op in (op for op in node.operations if not op.is_inner and op.kind is not Kind.GIVEN):
            uses |= {(makers[x.number], x): index for x in op.inputs if makers.get(x.number, index) < index}
            makers |= {y.number: index for y in op.outputs if len(y.shape) > 1}
    return uses


def _costed(step: Step, node: Node, ends: Sequence[Value], device: Device, rows: RowTiles | None) -> Step:
    found = usage(node.operations, device.xla, rows.sizes if rows else None)
    boundary = {found.buffer(end): end.number for end in reversed(ends)}
    no_temporaries = {*boundary, *found.overwritten, *(rows.sizes if rows else ())}
    logits = [end for end in ends if rows and end.number in rows.logits and found.buffer(end) in found.made]
    step = dataclasses.replace(
        step,
        work=found.work,
        heavy=found.multiplications > 0 or bool(found.loops),
        inner=found.kept(besides=boundary) + (0 if device.xla else found.early),
        largest=max((size for buffer, size in found.made.items() if buffer not in no_temporaries), default=0),
        scratch=found.workspace if device.gpu else 0 if device.xla else found.scratch,
        needs=frozenset(boundary[buffer] for buffer in found.saved if buffer in boundary),
        why_kept=_KEPT_LOOP if any(op.is_kept and op.kind is Kind.LOOP for op in node.operations) else None,
        notes=(*(_notes(node.operations, rows) if rows else ()), *[OWN_PLAN] * node.has_own_plan),
        in_loop=found.in_loop,
        pinned=found.pinned + found.zeros,
        in_tiles=found.in_tiles + sum(found.made[found.buffer(end)] for end in logits),
        repeated=work(found.repeated, found.rewritten),
        is_unbounded=found.is_unbounded,
    )
    step = _with_stretches(_fused(step) if device.gpu and device.xla else step, found, no_temporaries)
    if device.xla and step.through_time and any(each.loop.result_lists > each.loop.state for each in found.loops):
        return dataclasses.replace(step, why_kept=step.why_kept or _FILLS_SEQUENCE)  # through time is the way to save
    return step


def _with_stretches(step: Step, found: Usage, no_temporaries: Collection[int]) -> Step:
    """The loop that keeps the most sets their length."""
    if not (divisible := [each for each in found.loops if each.stretches]):
        return step
    stretches = max(divisible, key=lambda each: each.kept).stretches
    assert stretches is not None
    divisible = [each for each in found.loops if each.loop.is_divisible]
    own = {buffer: size for buffer, size in found.made.items() if buffer not in no_temporaries}
    spared = {buffer for each in divisible for buffer in each.loop.made_in_stretches} & own.keys()
    held = step.inner + sum(stretches.held(each.loop) - each.kept for each in divisible)
    held -= sum(own[buffer] for buffer in spared & found.saved)
    smaller = step.largest - max((size for buffer, size in own.items() if buffer not in spared), default=0)
    replayed = max(stretches.length_for(each.loop) * each.each for each in divisible)
    cost = Cost(held, held + replayed - 2 * smaller, sum(each.work for each in divisible))
    return dataclasses.replace(step, stretches=stretches, through_time=cost)


def _notes(operations: Sequence[Operation], rows: RowTiles) -> tuple[str, ...]:
    notes = [TILED_LOGITS for op in operations if op.outputs[0].number in rows.logits]
    for y in (
        op.outputs[0] for op in operations if op.kind is Kind.SOFTMAX and op.outputs[0].number not in rows.logits
    ):
        is_square = len(y.shape) > 2 and y.shape[-2] == y.shape[-1] > rows.least_rows
        notes += [TILED_ATTENTION] if y.number in rows.sizes else [WHOLE_ATTENTION] * is_square
    return tuple(dict.fromkeys(notes))


def _fused(step: Step) -> Step:
    """XLA's GPU compiler makes a cheap layer into kernels that read its inputs and write no intermediate tensor."""
    if step.heavy:
        return step
    if step.inner < sum(step.inputs.values()) / 2:  # a dropout mask, which is kept
        return dataclasses.replace(step, largest=0)
    return dataclasses.replace(step, inner=0, largest=0, needs=step.needs | step.inputs.keys())
