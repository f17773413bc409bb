"""A plan, for people to read."""

import dataclasses
from collections.abc import Iterator, Sequence

from zoo.plan import policies
from zoo.plan.chain import Chain
from zoo.plan.costs import OWN_PLAN, WHOLE_ATTENTION, Step
from zoo.plan.planner import Plan
from zoo.plan.policies import Memory
from zoo.plan.segments import CheapReplay, Delegated, Group, Keep, Replay, Segment, Tail, ThroughTime, walk
from zoo.plan.slices.loops import Loop
from zoo.plan.slices.search import Slicing
from zoo.units import format_bytes

_ACTIONS = {False: "keep", "speed": "recompute the cheap operations", True: "recompute", "memory": "recompute, nested"}
_STEP_PASSES = 3  # a plain step has the work of this many forward passes
_UNLESS_LAST = " (or keep if the loss follows directly)"


@dataclasses.dataclass(frozen=True)
class Row:
    layers: str
    action: str
    plain_bytes: float | None = None  # what the segment would hold between the two passes if nothing were recomputed
    held_bytes: float | None = None
    depth: int = 0  # inside this many replays


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a checkpointed model does with each of its parts. Print it."""

    rows: tuple[Row, ...]
    batch_size: int | None = None  # for which the bytes are estimated
    extra_passes: float | None = None  # the repeated work, in forward passes
    peak_bytes: int | None = None  # of the whole training step, under a Budget
    share_of_plain: float | None = None  # the estimated peak of the activations, over that with no recomputation
    open_size: int | None = None  # that the estimates take for a length or a side that the model leaves open
    drops_anything: bool = True
    has_runs: bool = False  # of layers in tiles

    @property
    def work(self) -> float:
        """The estimated work of a step, against the plain step's."""
        return 1 + (self.extra_passes or 0) / _STEP_PASSES

    def __repr__(self) -> str:
        cells = [("layers", "plain", "held", "action")]
        for row in self.rows:
            sizes = ["" if size is None else format_bytes(size) for size in (row.plain_bytes, row.held_bytes)]
            cells.append(("  " * row.depth + row.layers, sizes[0], sizes[1], row.action))
        width = max(len(row[0]) for row in cells)
        lines = [f"{layers:<{width}}  {plain:>10}  {held:>10}  {action}" for layers, plain, held, action in cells]
        if self.extra_passes is not None:
            peak = f", with a peak of {format_bytes(self.peak_bytes)} for the whole step" if self.peak_bytes else ""
            open_size = f" and {self.open_size} for each open size" if self.open_size else ""
            passes = f"{self.extra_passes:.2f} extra forward passes"
            lines.append(f"Estimated at batch {self.batch_size}{open_size}: {passes}{peak}.")
        return "\n".join(lines)


def of(plans: Sequence[Plan], batch_size: int, open_size: int | None = None, memory: Memory | None = None) -> Report:
    """For the plans of the passes of one step."""
    chains, costs = [plan.chain for plan in plans], [plan.chain.cost(plan.segments) for plan in plans]
    repeated, working = sum(chain.repeated for chain in chains), max((cost.working for cost in costs), default=0)
    plain = max((chain.cost(policies.segments_for(chain, False)).working for chain in chains), default=0)
    is_known = not repeated and not any(OWN_PLAN in step.notes for chain in chains for step in chain.steps)
    forward = sum(chain.work(0, chain.count) for chain in chains) + repeated
    return Report(
        tuple(row for plan in plans for row in _rows(plan.chain, plan.segments)),
        batch_size=batch_size,
        extra_passes=(sum(cost.extra for cost in costs) + repeated) / (forward or 1),
        share_of_plain=working / plain if plain and is_known else None,
        peak_bytes=memory.peak(working) if memory else None,
        open_size=open_size,
        drops_anything=any(map(drops_anything, plans)),
        has_runs=any(step.run for chain in chains for step in chain.steps),
    )


def in_slices(report: Report, slicing: Slicing | None, batch_size: int, memory: Memory) -> Report:
    """For a step in slices, whose model runs as this report says. The bytes of its rows are for another batch."""
    rows = [Row(row.layers, row.action, depth=row.depth + 1) for row in report.rows if report.drops_anything]
    if slicing is None:
        return Report((Row("the whole step", "in slices of the batch, which are planned at the first step"), *rows))
    sizes = sorted({size for _, size in slicing.ranges}) or [batch_size]
    each = f"{sizes[0]} to {sizes[-1]}" if sizes[1:] else str(sizes[0])
    loops = sum(isinstance(part, Loop) for sliced, _ in slicing.ranges for part in sliced.parts)
    action = f"in slices of {each} of the {batch_size} examples, in {loops} loop{'s' * (loops > 1)}"
    count = len(slicing.ranges)
    where = "the whole step" if slicing.is_whole_step else f"{count} part{'s' * (count > 1)} of the step"
    own = report.extra_passes or 0
    return dataclasses.replace(
        report,
        rows=(*[Row(where, action)] * bool(loops), *rows),
        batch_size=batch_size,
        extra_passes=own + slicing.extra * (_STEP_PASSES + own),
        peak_bytes=memory.peak(slicing.working),
        share_of_plain=None,
        open_size=None,
        drops_anything=True,
    )


def drops_anything(plan: Plan) -> bool:
    """Whether it recomputes any activation, or computes one in tiles."""
    own = (each for each in walk(plan.segments) if not isinstance(each, Keep) and each != Delegated(each.start, False))
    return any(own) or any(set(step.notes) - {WHOLE_ATTENTION} for step in plan.chain.steps)


def name_of(chain: Chain, start: int, stop: int) -> str:
    """Some steps, by their first and their last layer, each of which is the outermost that lies wholly among them."""
    steps, before = chain.steps[start:stop], chain.steps[start - 1] if start else None
    ended = {path for step in steps for path in step.ends}
    if before is not None:
        begun = before.keys[-1].path
        ended -= {begun[:depth] for depth in range(1, len(begun) + 1)} - set(before.ends)

    def names(step: Step) -> list[str]:
        if step.run:
            return [layer.name for layer in step.run.layers]
        paths = (key.path for key in step.keys)  # the model's own code between its layers has none
        return ["/".join(next((p[:at] for at in range(len(p)) if p[:at] in ended), p)) for p in paths if p]

    found = [name for step in steps for name in names(step)]
    return " to ".join(dict.fromkeys(found[:1] + found[-1:])) or "call"


def _rows(chain: Chain, segments: Sequence[Segment], depth: int = 0, remark: str = "") -> Iterator[Row]:
    for segment in segments:
        if isinstance(segment, Tail):
            yield from _rows(chain, segment.inside, depth, _UNLESS_LAST)
            continue
        steps = chain.steps[segment.start : segment.stop]
        plain, held = (chain.cost([way]).held for way in (Keep(segment.start, segment.stop), segment))
        inside = segment.inside if isinstance(segment, Group) else ()
        nested = not all(isinstance(inner, Keep) for inner in inside)
        action = _action(chain, segment, nested)
        notes = () if nested else dict.fromkeys(note for step in steps for note in step.notes)
        action = "; ".join(
            [action + remark * (action.startswith(_ACTIONS[True]) and not isinstance(segment, ThroughTime)), *notes]
        )
        yield Row(
            name_of(chain, segment.start, segment.stop),
            action,
            plain + sum(step.in_tiles for step in steps),
            held,
            depth,
        )
        yield from _rows(chain, inside if nested else (), depth + 1)


def _action(chain: Chain, segment: Segment, nested: bool) -> str:
    steps = chain.steps[segment.start : segment.stop]
    if isinstance(segment, CheapReplay):
        return _ACTIONS["speed"]
    if isinstance(segment, Replay):
        cheap = not any(step.heavy for step in steps[:-1]) and (not steps[-1].heavy or chain.pruned(segment.stop))
        return _ACTIONS["memory" if nested else "speed" if cheap else True]
    if isinstance(segment, Delegated):
        return "recompute, a few rows at a time" if segment.policy == "memory" else _ACTIONS[segment.policy]
    if isinstance(segment, ThroughTime) and (stretches := steps[0].stretches):
        return f"recompute through time, {stretches.length:,} of {stretches.steps:,} steps at once"
    if run := steps[0].run:
        return f"stream in tiles of {run.tile}, which overlap by {run.overlap}"
    why_kept = next((step.why_kept for step in steps if step.why_kept), None)
    return f"keep: it {why_kept}" if why_kept else _ACTIONS[False]
