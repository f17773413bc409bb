"""Where to cut a graph. A cut at `index` falls before `nodes[index]`."""

import heapq
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from zoo.recompute.engine.graph import Graph
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.planning.policy import suggestion


def spans(estimator: Estimator, cuts: Iterable[int], start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
    """The ranges between the cuts. A composite layer, and one that cannot be replayed, stands alone."""
    stop = estimator.count if stop is None else stop
    alone = [at for at, cost in enumerate(estimator.node_costs[start:stop], start) if cost.options or cost.why_kept]
    return list(itertools.pairwise(sorted({start, stop, *cuts, *alone, *(index + 1 for index in alone)})))


def ends_by_name(graph: Graph) -> dict[str, set[int]]:
    """A name matches at any depth of nesting, and `outer/inner` narrows it. A nested model ends at its last layer."""
    ends: dict[str, set[int]] = {}
    for index, node in enumerate(graph.nodes):
        following = graph.nodes[index + 1].path if index + 1 < len(graph.nodes) else ()
        for depth in range(1, len(node.path) + 1):
            if len(following) <= depth or following[:depth] != node.path[:depth]:
                for first in range(depth):
                    ends.setdefault("/".join(node.path[first:depth]), set()).add(index + 1)
    return ends


def after_names(graph: Graph, names: Sequence[str]) -> set[int]:
    ends = ends_by_name(graph)
    return {end for name in names for end in ends.get(name, ())}


def require_names(names: Iterable[str], known: Iterable[str]) -> None:
    known = set(known)
    for name in names:
        if name not in known:
            raise ValueError(f"The model has no layer named {name!r} to end a segment.{suggestion(name, known, 0)}")


def for_lowest_peak(estimator: Estimator, share: float) -> set[int]:
    """The cuts that give the lowest peak if each segment is replayed once and holds `share` of what it passes on.

    peak(start) = min over stop of max(working(start, stop), held(start, stop) + peak(stop))
    """
    count = estimator.count
    peak, best_stop = np.zeros(count + 1), np.zeros(count, int)
    for first, limit in reversed(spans(estimator, ())):
        for start in reversed(range(first, limit)):
            options = estimator.node_costs[start].options
            working = np.array([options[True].working]) if options else estimator.working(start, limit)
            held = share * estimator.exported[start, start + 1 : limit + 1]
            peaks = np.maximum(working, held + peak[start + 1 : limit + 1])
            # Among nearly equal peaks, hold little: a model that is called often holds that much for each call.
            choice = int(np.argmin((peaks + 0.05 * held)[::-1]))
            best_stop[start], peak[start] = limit - choice, peaks[::-1][choice]
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(int(best_stop[cuts[-1]]))
    return set(cuts)


def refined(estimator: Estimator, cuts: set[int], count: int) -> set[int]:
    """Add cuts until there are `count` spans. Each splits the span that keeps the most, where the least crosses."""
    queue = [(-estimator.kept(*span), *span) for span in spans(estimator, cuts)]
    heapq.heapify(queue)
    total, cuts = len(queue), set(cuts)
    while queue and total < count:
        _, start, stop = heapq.heappop(queue)
        # Cut only where a gradient needs every tensor that crosses. Otherwise the cut itself would seem to hold memory.
        inside = [cut for cut in range(start + 1, stop) if not estimator.unsaved[start, cut]]
        if inside:
            balance = [abs(estimator.kept(start, cut) - estimator.kept(cut, stop)) for cut in inside]
            cut = inside[int(np.argmin(estimator.exported[0, inside] + 0.05 * np.array(balance)))]
            total, cuts = total + 1, cuts | {cut}
            for half in ((start, cut), (cut, stop)):
                heapq.heappush(queue, (-estimator.kept(*half), *half))
    return cuts
