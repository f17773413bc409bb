"""A budget for a subclassed model: its calls of its parts form a chain, in which each is kept or recomputed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from zoo.backend import allocator, costs, structure, tracing
from zoo.recompute import adapters, planner, subclassed, twins
from zoo.recompute.audit import audit
from zoo.recompute.composite import Composite, Cost, UnitPolicy, work
from zoo.recompute.estimate import Estimator
from zoo.recompute.graph import graph_of
from zoo.recompute.survey import survey
from zoo.recompute.turns import InTurns
from zoo.recompute.workload import Room

Ways = dict[UnitPolicy, Cost]


@dataclasses.dataclass(frozen=True)
class _Call:
    part: int | None  # its id; None for the operations between parts
    forward: float  # work
    ways: Ways


def choose(model: keras.Model, room: Room) -> tuple[subclassed.Choices, int, float]:
    """A policy for each part, the step's peak, and the repeated work in forward passes.

    From the plain model, it takes whichever change frees the most for its work until the step fits. The order of the
    changes does not depend on the budget, so more memory never buys more work.
    """
    passes = _passes(model, room)
    calls = [call for chain in passes for call in chain]
    choices: dict[Any, UnitPolicy] = dict.fromkeys((call.part for call in calls), False)
    least = float("inf")
    while True:
        now = _total(passes, choices)
        working = _working(model, room, passes, choices)
        if room.fits(working):
            return choices, room.peak(working), now.extra / (sum(call.forward for call in calls) or 1)
        least = min(least, working)
        gains = {}
        for change in {(call.part, way): None for call in calls for way in call.ways}:
            then = _total(passes, {**choices, change[0]: change[1]})
            if (freed := now.held + now.working - then.held - then.working) > 0:
                gains[change] = freed / max(then.extra - now.extra, 1)
        if not gains:
            raise room.refusal(least)
        choices.update([max(gains, key=gains.__getitem__)])


def peak(model: keras.Model, room: Room, policy: UnitPolicy) -> int:
    """Of a step in which every part has this policy."""
    passes = _passes(model, room)
    choices = {call.part: policy if policy in call.ways else bool(policy) for chain in passes for call in chain}
    return room.peak(_working(model, room, passes, choices))


def _working(
    model: keras.Model, room: Room, passes: Sequence[Sequence[_Call]], choices: dict[Any, UnitPolicy]
) -> float:
    gradients = sum(map(costs.bytes_of, model.trainable_weights))
    return max(_total([chain], choices).working for chain in passes) + gradients + room.workload.loss_bytes


def _total(passes: Sequence[Sequence[_Call]], choices: dict[Any, UnitPolicy]) -> Cost:
    """Summed over the passes, so that a change counts even while another pass is as high."""
    own = [Cost.in_turn(call.ways.get(choices[call.part], call.ways[False]) for call in chain) for chain in passes]
    return Cost(*(sum(values) for values in zip(*map(dataclasses.astuple, own), strict=True)))


def _passes(model: keras.Model, room: Room) -> list[list[_Call]]:
    """The calls between one backward pass and the next. Most models have one such chain."""
    planned = functools.cache(functools.partial(_planned, room))  # a part is often called again at the same size
    with tracing.scratch_graph(), adapters.Ambience({"training": True}).restored():
        inputs = keras.tree.map_structure(lambda x: tracing.placeholder(x.shape, x.dtype), room.workload.inputs)
        if not isinstance(model, InTurns):
            return [_calls(model, lambda traced: traced(inputs), room, planned)]
        values = model.named(inputs)

        def take(index: int, traced: InTurns) -> None:
            values.update(traced.turns()[index].fn(values))

        return [_calls(model, functools.partial(take, index), room, planned) for index in range(len(model.turns()))]


def _calls(model: keras.Model, use: Callable[[Any], Any], room: Room, plans: Callable[..., Ways]) -> list[_Call]:
    """Trace `use(model)`, and note which operations each call of a part emits."""
    parts = {id(part) for part in subclassed.parts_of(model)}
    ops: list[tracing.Op] = []
    marks: list[tuple[keras.Layer, int, int, Any, Any]] = []

    def noting(layer: keras.Layer) -> keras.Layer:
        base: Any = type(layer)
        if id(layer) not in parts:
            return twins.with_children(layer, base, noting)

        def call(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            start = len(ops)
            outputs = base.call(self, *args, **kwargs)
            marks.append((layer, start, len(ops), args[:1], outputs))
            return outputs

        return adapters.alias(layer, type(base.__name__, (base,), {"call": call}))

    def run() -> None:
        ops.clear()
        marks.clear()
        with tracing.Watch(ops.append):
            use(traced)

    traced = twins.with_children(model, type(model), noting)
    audit(run, [model])
    whole, calls, done = costs.usage(ops, room.workload.xla), [], 0
    for layer, start, stop, inputs, outputs in marks:
        calls.append(_Call(None, *_costs(ops[done:start], whole, None, room)))
        forward, ways = _costs(ops[start:stop], whole, outputs, room)
        shapes = tuple((tuple(x.shape), x.dtype.name) for x in structure.split(inputs)[1])
        planned = plans(layer, shapes) if inputs and adapters.functional_of(layer) else None
        if inputs and isinstance(layer, Composite):
            forward, planned = layer.costs(costs.nominal(inputs[0].shape))
        calls.append(_Call(id(layer), forward, planned or ways))
        done = stop
    return [*calls, _Call(None, *_costs(ops[done:], whole, None, room))]


def _costs(ops: list[tracing.Op], whole: costs.Usage, outputs: Any, room: Room) -> tuple[float, Ways]:
    """Of keeping these operations and, if they are a part's and have `outputs`, of replaying them."""
    own = costs.usage(ops, room.workload.xla)
    forward = work(own.multiplications, sum(own.made.values()))
    held = own.hidden + sum(size for buffer, size in own.made.items() if buffer in whole.saved)
    working = 3 * max(own.made.values(), default=0)  # gradients in and out, and a temporary
    if not room.workload.xla:
        held, working = held + own.early, working + (0 if allocator.on_gpu() else own.scratch)
    ways: Ways = {False: Cost(held, held + working, 0)}
    if outputs is not None and not any(map(tracing.side_effect, ops)):
        ways[True] = Cost(sum(map(costs.bytes_of, structure.split(outputs)[1])), held + working, forward)
    return forward, ways


def _planned(room: Room, model: keras.Model, shapes: Sequence[tuple[Any, str]]) -> Ways:
    """The cost of the plan that each policy gives a Functional part, at the size at which it is called."""
    graph = graph_of(model)
    workload = dataclasses.replace(room.workload, inputs=[keras.KerasTensor(*each) for each in shapes], loss_bytes=0)
    nominal, sized = Estimator(graph, survey(graph)), Estimator(graph, survey(graph, workload))
    policies: list[UnitPolicy] = [False, "speed", True, "memory"]
    return {policy: sized.cost(planner.by_name(nominal, policy)) for policy in policies}
