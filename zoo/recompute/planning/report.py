"""A plan, for people to read."""

import dataclasses
from collections.abc import Iterator, Sequence

from zoo.recompute.engine.plan import CompositeSegment, Keep, Replay, Segment
from zoo.recompute.planning import planner
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.step_spec.workload import StepMemory
from zoo.units import format_bytes

ACTIONS = {False: "keep", "speed": "recompute the cheap operations", True: "recompute", "memory": "recompute, nested"}
_UNLESS_LAST = "or keep if the loss follows directly"


@dataclasses.dataclass(frozen=True)
class Row:
    layers: str
    action: str
    plain_bytes: float | None = None  # what the segment would hold between the two passes if nothing were recomputed
    held_bytes: float | None = None
    depth: int = 0  # inside this many replays


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What a checkpointed model does with each of its parts. Print it."""

    rows: tuple[Row, ...]
    batch_size: int | None = None  # for which the bytes are estimated
    extra_passes: float | None = None  # the repeated work, in forward passes
    peak_bytes: int | None = None  # of the whole training step, under a Budget
    share_of_plain: float | None = None  # the estimated peak of the activations, over that with no recomputation
    measured_at: int | None = None  # the batch at which that peak was measured, if it is not an estimate
    open_size: int | None = None  # that the estimates take for a length or a side that the model leaves open

    def __repr__(self) -> str:
        cells = [("layers", "plain", "held", "action")]
        for row in self.rows:
            sizes = ["" if size is None else format_bytes(size) for size in (row.plain_bytes, row.held_bytes)]
            cells.append(("  " * row.depth + row.layers, sizes[0], sizes[1], row.action))
        width = max(len(row[0]) for row in cells)
        lines = [f"{layers:<{width}}  {plain:>10}  {held:>10}  {action}" for layers, plain, held, action in cells]
        if self.extra_passes is not None:
            peak = f", with a peak of {format_bytes(self.peak_bytes)} for the whole step" if self.peak_bytes else ""
            peak += f", measured at batch {self.measured_at}" if self.measured_at else ""
            open_size = f" and {self.open_size} for each open size" if self.open_size else ""
            passes = f"{self.extra_passes:.2f} extra forward passes"
            lines.append(f"Estimated at batch {self.batch_size}{open_size}: {passes}{peak}.")
        return "\n".join(lines)


def of(
    passes: Sequence[Estimator], plans: Sequence[Sequence[Segment]], batch_size: int, memory: StepMemory | None
) -> Plan:
    """For the plans of the passes of one step."""
    pairs = list(zip(passes, plans, strict=True))
    costs = [estimator.cost(segments) for estimator, segments in pairs]
    forward = sum(estimator.work(0, estimator.count) + estimator.repeated for estimator in passes)
    plain = max((each.cost(planner.by_name(each, False)).working for each in passes), default=0)
    repeated = sum(estimator.repeated for estimator in passes)
    return Plan(
        tuple(row for estimator, segments in pairs for row in rows(estimator, segments)),
        batch_size=memory.budget.batch_size if memory else batch_size,
        extra_passes=(sum(cost.extra for cost in costs) + repeated) / (forward or 1),
        share_of_plain=max(cost.working for cost in costs) / plain if plain and not repeated else None,
        peak_bytes=memory.peak(max((cost.working for cost in costs), default=0)) if memory else None,
    )


def rows(estimator: Estimator, segments: Sequence[Segment], depth: int = 0) -> Iterator[Row]:
    for segment in segments:
        if isinstance(segment, Replay) and segment.is_tail:
            for row in rows(estimator, segment.inside, depth):
                is_replay = row.depth == depth and row.action.startswith(ACTIONS[True])
                action, *rest = row.action.split("; ")
                marked = "; ".join([f"{action} ({_UNLESS_LAST})", *rest])
                yield dataclasses.replace(row, action=marked) if is_replay else row
            continue
        nodes = estimator.graph.nodes[segment.start : segment.stop]
        layers = " to ".join(dict.fromkeys([nodes[0].name.split(" to ")[0], nodes[-1].name.split(" to ")[-1]]))
        sizes = [estimator.cost([way]).held for way in (Keep(segment.start, segment.stop), segment)]
        own = estimator.node_costs[segment.start : segment.stop]
        nested = isinstance(segment, Replay) and not all(isinstance(inner, Keep) for inner in segment.inside)
        notes = () if nested else dict.fromkeys(note for cost in own for note in cost.notes)
        action = "; ".join([_action(estimator, segment, nested), *notes])
        yield Row(layers, action, sizes[0] + sum(cost.in_tiles for cost in own), sizes[1], depth)
        if isinstance(segment, Replay) and nested:
            yield from rows(estimator, segment.inside, depth + 1)


def _action(estimator: Estimator, segment: Segment, nested: bool) -> str:
    node_costs = estimator.node_costs[segment.start : segment.stop]
    if isinstance(segment, Replay):
        if segment.keeps_products:
            return ACTIONS["speed"]
        cheap = not any(own.heavy for own in node_costs[:-1]) and (
            not node_costs[-1].heavy or estimator.pruned(segment.stop)
        )
        return ACTIONS["memory" if nested else "speed" if cheap else True]
    if isinstance(segment, CompositeSegment):
        own = "recompute, a few rows at a time" if segment.policy == "memory" else ACTIONS[segment.policy]
        return getattr(estimator.graph.nodes[segment.start].operation, "action", own)
    why_kept = next((own.why_kept for own in node_costs if own.why_kept), None)
    return f"keep: it {why_kept}" if why_kept else ACTIONS[False]
