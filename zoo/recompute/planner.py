"""Policies are ways to choose the cuts."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from zoo.recompute import nesting
from zoo.recompute.composite import UnitPolicy
from zoo.recompute.estimate import Estimator
from zoo.recompute.graph import Graph
from zoo.recompute.plan import Keep, Replay, Segment, Unit
from zoo.recompute.policy import Policy, suggestion
from zoo.recompute.survey import survey


class KeptLayerWarning(UserWarning):
    """A layer cannot be replayed exactly, so its activations are kept."""


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Graph
    segments: tuple[Segment, ...]


def plan(graph: Graph, policy: Policy) -> Plan:
    """Decide what happens to each node, for any policy but False."""
    named = None if isinstance(policy, bool | str) else _cuts_after(graph, policy)
    estimator = Estimator(graph, survey(graph))
    for node, facts in zip(graph.nodes, estimator.facts, strict=True):
        if facts.hazard:
            message = f"{node.name!r} is kept, not recomputed: it {facts.hazard}."
            warnings.warn(message, KeptLayerWarning, stacklevel=3)
    if named is not None:
        segments = _between_names(estimator, named)
    elif policy == "speed":
        segments = _cheap_operations(estimator, 0, len(graph.nodes))
    elif policy == "memory":
        segments = _nested(estimator)
    else:
        segments = _blocks(estimator)
    return Plan(graph, tuple(segments))


def _blocks(estimator: Estimator) -> list[Segment]:
    return [_replay(estimator, *span, True) for span in _spans(estimator, _lowest_peak_cuts(estimator, 1))]


def _nested(estimator: Estimator) -> list[Segment]:
    # Nesting makes boundaries cheap to hold, which pays for finer cuts.
    cuts = _lowest_peak_cuts(estimator, 1) | _lowest_peak_cuts(estimator, 0.25)
    links = [
        nesting.Link([[_plain(estimator, *span, True)]], _is_safe(estimator, *span)) for span in _spans(estimator, cuts)
    ]
    flat = _blocks(estimator)
    nested = nesting.lowest_peak(estimator, links, below=estimator.cost(flat).working)
    return nested or flat


def _cheap_operations(estimator: Estimator, start: int, stop: int) -> list[Segment]:
    """Cut after each convolution and matrix product. Its replay is pruned, since no gradient needs its output."""
    cuts = {index + 1 for index in range(start, stop) if estimator.facts[index].heavy}
    segments: list[Segment] = []
    for first, end in _spans(estimator, cuts, start, stop):
        whole = _replay(estimator, first, end, "speed")
        if isinstance(whole, Replay) and estimator.facts[end - 1].heavy:
            if end - first == 1:
                whole = Keep(first, end)
            elif estimator.cost([whole]).extra > estimator.work(first, end - 1) + estimator.facts[end - 1].work / 2:
                # A built-in activation needs the product itself, so that layer cannot join the replay for free.
                segments.append(_replay(estimator, first, end - 1, "speed"))
                whole = Keep(end - 1, end)
        segments.append(whole)
    return segments


def _between_names(estimator: Estimator, cuts: set[int]) -> list[Segment]:
    segments: list[Segment] = []
    hazards = {index + side for index, facts in enumerate(estimator.facts) if facts.hazard for side in (0, 1)}
    for start, stop in itertools.pairwise(sorted({0, *cuts, *hazards, len(estimator.facts)})):
        inside = tuple(_plain(estimator, *span, True) for span in _spans(estimator, (), start, stop))
        alone = len(inside) == 1 and (isinstance(inside[0], Unit) or not _is_safe(estimator, start, stop))
        segments.append(inside[0] if alone else Replay(inside))
    return segments


def _cuts_after(graph: Graph, names: Sequence[str]) -> set[int]:
    """A name matches at any depth of nesting, and `outer/inner` narrows it. A nested model ends at its last layer."""
    ends: dict[str, set[int]] = {}
    for index, node in enumerate(graph.nodes):
        following = graph.nodes[index + 1].path if index + 1 < len(graph.nodes) else ()
        for depth in range(1, len(node.path) + 1):
            if len(following) <= depth or following[:depth] != node.path[:depth]:
                for first in range(depth):
                    ends.setdefault("/".join(node.path[first:depth]), set()).add(index + 1)
    for name in names:
        if name not in ends:
            raise ValueError(f"The model has no layer named {name!r} to keep.{suggestion(name, ends, cutoff=0)}")
    return {end for name in names for end in ends[name]}


def _lowest_peak_cuts(estimator: Estimator, share: float) -> set[int]:
    """The cuts that give the lowest peak if each segment is replayed once and holds `share` of what it passes on.

    peak(start) = min over stop of max(working(start, stop), held(start, stop) + peak(stop))
    """
    count = len(estimator.facts)
    peak, best_stop = np.zeros(count + 1), np.zeros(count, int)
    for first, limit in reversed(_spans(estimator, ())):
        for start in reversed(range(first, limit)):
            options = estimator.facts[start].options
            working = np.array([options[True].working]) if options else estimator.working(start, limit)
            held = share * estimator.exported[start, start + 1 : limit + 1]
            peaks = np.maximum(working, held + peak[start + 1 : limit + 1])
            # Among nearly equal peaks, hold little: a model that is called several times holds that much for each call.
            choice = int(np.argmin((peaks + 0.05 * held)[::-1]))
            best_stop[start], peak[start] = limit - choice, peaks[::-1][choice]
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(int(best_stop[cuts[-1]]))
    return set(cuts)


def _spans(estimator: Estimator, cuts: Iterable[int], start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
    """The ranges between the cuts. A composite layer, and one that cannot be replayed, stands alone."""
    stop = len(estimator.facts) if stop is None else stop
    alone = [index for index in range(start, stop) if estimator.facts[index].options or estimator.facts[index].hazard]
    return list(itertools.pairwise(sorted({start, stop, *cuts, *alone, *(index + 1 for index in alone)})))


def _is_safe(estimator: Estimator, start: int, stop: int) -> bool:
    return not any(facts.hazard for facts in estimator.facts[start:stop])


def _plain(estimator: Estimator, start: int, stop: int, policy: UnitPolicy) -> Segment:
    return Unit(start, policy) if estimator.facts[start].options else Keep(start, stop)


def _replay(estimator: Estimator, start: int, stop: int, policy: UnitPolicy) -> Segment:
    """Recompute a span once, unless that is impossible or frees nothing."""
    plain = _plain(estimator, start, stop, policy)
    if isinstance(plain, Unit) or not _is_safe(estimator, start, stop):
        return plain
    replay = Replay((plain,))
    return replay if estimator.cost([replay]).held < estimator.cost([plain]).held else plain
