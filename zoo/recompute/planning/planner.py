"""Turning a policy and the costs of a graph into a plan."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from zoo.backend import devices
from zoo.recompute.engine.composite import Cost, LayerPolicy
from zoo.recompute.engine.errors import KeptLayerWarning
from zoo.recompute.engine.plan import CompositeSegment, Keep, Replay, Segment, as_kept
from zoo.recompute.planning import cuts, dynamic_program
from zoo.recompute.planning.cost_analysis import TILED_LOGITS
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.planning.policy import Policy
from zoo.recompute.step_spec.budget import BudgetError
from zoo.recompute.step_spec.workload import StepMemory

_T = TypeVar("_T")
_BY_STRENGTH: tuple[Policy, ...] = (False, "speed", True, "memory")
_CLEARLY = 0.98  # one plan counts as leaner than another below this share of its peak
_TAIL_SHARE = 0.9  # of the peak, up to which the last segments may be kept


def plan(passes: Sequence[Estimator], policy: Policy, memory: StepMemory | None = None) -> list[list[Segment]]:
    """What happens to each node, for each forward and backward pass of a step. A budget comes with its `memory`."""
    kept = [
        (node.name, cost.why_kept)
        for estimator in passes
        for node, cost in zip(estimator.graph.nodes, estimator.node_costs, strict=True)
        if cost.why_kept and policy is not False
    ]
    if kept:
        more = f" The same goes for {len(kept) - 1} more, which the model's `plan` names." if kept[1:] else ""
        warnings.warn(f"{kept[0][0]!r} is kept, not recomputed: it {kept[0][1]}.{more}", KeptLayerWarning, stacklevel=2)
    if isinstance(policy, tuple):
        return [_between_names(estimator, cuts.after_names(estimator.graph, policy)) for estimator in passes]
    if memory is None:
        named = [by_name(estimator, policy) for estimator in passes]
        # The estimates for a GPU's fused kernels are too rough for "memory", whose whole point is the lowest peak.
        has_tail = policy is True or (policy == "memory" and not devices.targets_gpu())
        return list(map(_with_tail, passes, named)) if has_tail else named
    plans, refusals = [], []
    for estimator in passes:
        try:
            plans.append(within(estimator, memory))
        except BudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.smallest)
    return plans


def with_tiles_if_needed(attempt: Callable[[bool], _T], policy: Policy) -> tuple[_T, bool]:
    """`attempt(in_tiles)`, and that argument. "memory" tiles attention and logits, and so does a budget that must."""
    if policy == "memory":
        return attempt(True), True
    try:
        return attempt(False), False
    except BudgetError as refusal:
        try:
            return attempt(True), True
        except BudgetError as other:
            raise min(refusal, other, key=lambda each: each.smallest) from None


def by_name(estimator: Estimator, policy: Policy) -> list[Segment]:
    """The segments for False, "speed", True or "memory". A weaker policy's are taken if they need less memory."""
    own = _own_plan(estimator, policy)
    if policy is False:
        return own
    weaker = by_name(estimator, _BY_STRENGTH[_BY_STRENGTH.index(policy) - 1])
    return weaker if estimator.cost(weaker).working < _CLEARLY * estimator.cost(own).working else own


def _own_plan(estimator: Estimator, policy: Policy) -> list[Segment]:
    if policy is False:
        return [_plain(estimator, *span, False) for span in cuts.spans(estimator, ())]
    if policy == "speed":
        return _sums_too(estimator, _cheap_operations(estimator, 0, estimator.count))
    own: LayerPolicy = True if policy is True else "memory"
    flat = [_replay(estimator, *span, own) for span in cuts.spans(estimator, cuts.for_lowest_peak(estimator, 1))]
    if policy is True:
        return flat
    links = [
        dynamic_program.Link([[_plain(estimator, *span, own)]], _is_replayable(estimator, *span))
        for span in cuts.spans(estimator, _cuts_for_nesting(estimator))
    ]
    return dynamic_program.lowest_peak(estimator, links, below=estimator.cost(flat).working) or flat


def _with_tail(estimator: Estimator, segments: list[Segment]) -> list[Segment]:
    """Mark as many of the last segments as can be kept without raising the peak. There is a margin for errors."""
    if any(TILED_LOGITS in cost.notes for cost in estimator.node_costs):
        return segments  # the loss's loop comes between the passes, and at a small batch it is the peak
    peak, first = estimator.cost(segments).working, len(segments)
    while first > 1:
        before, tail = estimator.cost(segments[: first - 1]), segments[first - 1 :]
        if isinstance(tail[0], CompositeSegment) and tail[0].policy is not True:
            break
        kept, replayed = (before.held + estimator.cost(way).working for way in (as_kept(tail), tail))
        if devices.targets_gpu() and not isinstance(tail[0], CompositeSegment):
            replayed = 0  # XLA holds more for kept layers than for their replay, so they must stay clear of the peak
        if _CLEARLY * kept > max(replayed, _TAIL_SHARE * peak):
            break
        first -= 1
    tail = segments[first:]
    gains = estimator.cost(as_kept(tail)).extra < estimator.cost(tail).extra
    return [*segments[:first], Replay(tuple(tail), is_tail=True)] if gains else segments


def within(estimator: Estimator, memory: StepMemory) -> list[Segment]:
    """The plan that fits and repeats the least. All budgets use one table, so a larger one never repeats more."""
    plain = by_name(estimator, False)
    capacity = estimator.cost(plain).working
    if memory.fits(capacity):
        return plain
    if not capacity:
        raise memory.refusal(0)
    table = dynamic_program.Table(estimator, budget_links(estimator), capacity)
    possible = table.affordable(outermost=False)
    fitting = [slots for slots in possible if memory.fits(slots * table.slot)]
    if not fitting:
        raise memory.refusal(possible[0] * table.slot if possible.size else capacity)
    extra = table.extra(outermost=False)
    return table.segments(int(np.argmax(extra <= extra[fitting[-1]])), outermost=False)


def budget_links(estimator: Estimator) -> list[dynamic_program.Link]:
    """The graph as a chain. Each link can be kept or have its cheap operations recomputed, besides being replayed."""
    links = []
    for span in cuts.spans(estimator, cuts.refined(estimator, _cuts_for_nesting(estimator), dynamic_program.MAX_LINKS)):
        ways: list[Sequence[Segment]] = [[_plain(estimator, *span, False)]]
        ways.append(dynamic_program.joined(_cheap_operations(estimator, *span)))
        options = estimator.node_costs[span[0]].options or ()
        ways += [[CompositeSegment(span[0], own)] for own in (True, "memory") if own in options]
        links.append(dynamic_program.Link(ways, _is_replayable(estimator, *span)))
    return links


def _cuts_for_nesting(estimator: Estimator) -> set[int]:
    """Nested recomputation stores fewer checkpoints at once, so we can split the model into smaller segments.

    Where tiles have removed the largest stages, a single block can set the peak, so the cuts are finer still.
    """
    shares = (1, 0.25, 0.05) if estimator.streamed else (1, 0.25)
    return set().union(*(cuts.for_lowest_peak(estimator, share) for share in shares))


def _cheap_operations(estimator: Estimator, start: int, stop: int) -> list[Segment]:
    """Cut after each convolution and matrix product. No gradient needs its output, so the replay skips it."""
    after_heavy = {index + 1 for index in range(start, stop) if estimator.node_costs[index].heavy}
    segments: list[Segment] = []
    for first, end in cuts.spans(estimator, after_heavy, start, stop):
        last = estimator.node_costs[end - 1]
        if not last.heavy or last.options or (end - first > 1 and estimator.pruned(end)):
            segments.append(_replay(estimator, first, end, "speed"))
            continue
        # The gradient of a built-in activation needs the product, so a replay would repeat it. Keep that layer.
        if end - first > 1:
            segments.append(_replay(estimator, first, end - 1, "speed"))
        segments.append(Keep(end - 1, end))
    return segments


def _sums_too(estimator: Estimator, segments: list[Segment]) -> list[Segment]:
    """Join runs of cheap replays, so that only products are kept between them. The runs give the lowest peak:

    peak(first) = min over end of max(working(first, end), held(first, end) + peak(end))
    """

    def is_cheap(segment: Keep) -> bool:
        is_heavy = estimator.node_costs[segment.stop - 1].heavy and not estimator.pruned(segment.stop)
        return not is_heavy and _is_replayable(estimator, segment.start, segment.stop)

    # A segment that would free nothing by itself, such as a shortcut's convolution, can still be part of a run.
    replays = [Replay((each,)) if isinstance(each, Keep) and is_cheap(each) else each for each in segments]
    costs, count = [estimator.cost([segment]) for segment in segments], len(segments)
    peak, best_end = np.zeros(count + 1), np.zeros(count, int)
    for first in reversed(range(count)):
        run, start = costs[first], segments[first].start
        peak[first], best_end[first] = max(run.working, run.held + peak[first + 1]), first + 1
        for last in range(first + 1, count):
            if not all(isinstance(replays[at], Replay) for at in (first, last)):
                break
            run, stop = Cost.consecutive([run, costs[last]]), segments[last].stop
            held = estimator.exported[start, stop] + estimator.products(start, stop)
            if (lower := max(run.working, held + peak[last + 1])) < _CLEARLY * peak[first]:
                peak[first], best_end[first] = lower, last + 1
    runs, first = list[Segment](), 0
    while first < count:
        inside = tuple(replays[first : best_end[first]])
        runs.append(Replay(inside, keeps_products=True) if inside[1:] else segments[first])
        first += len(inside)
    return dynamic_program.joined(runs)


def _between_names(estimator: Estimator, named: set[int]) -> list[Segment]:
    segments: list[Segment] = []
    kept = {index + side for index, cost in enumerate(estimator.node_costs) if cost.why_kept for side in (0, 1)}
    for start, stop in itertools.pairwise(sorted({0, *named, *kept, estimator.count})):
        inside = tuple(_plain(estimator, *span, True) for span in cuts.spans(estimator, (), start, stop))
        alone = len(inside) == 1 and (
            isinstance(inside[0], CompositeSegment) or not _is_replayable(estimator, start, stop)
        )
        segments.append(inside[0] if alone else Replay(inside))
    return segments


def _is_replayable(estimator: Estimator, start: int, stop: int) -> bool:
    return not any(cost.why_kept for cost in estimator.node_costs[start:stop])


def _plain(estimator: Estimator, start: int, stop: int, policy: LayerPolicy) -> Segment:
    options = estimator.node_costs[start].options
    return CompositeSegment(start, policy if policy in options else True) if options else Keep(start, stop)


def _replay(estimator: Estimator, start: int, stop: int, policy: LayerPolicy) -> Segment:
    """Recompute a span once, unless that is impossible or frees nothing."""
    plain = _plain(estimator, start, stop, policy)
    if isinstance(plain, CompositeSegment) or not _is_replayable(estimator, start, stop):
        return plain
    replay = Replay((plain,))
    return replay if estimator.cost([replay]).held < estimator.cost([plain]).held else plain
