"""Where to cut a chain. A cut at `index` falls before `steps[index]`."""

import heapq
import itertools
from collections.abc import Iterable

import numpy as np

from zoo.plan import search
from zoo.plan.chain import Chain
from zoo.plan.segments import ThroughTime


def spans(chain: Chain, cuts: Iterable[int], start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
    """The ranges between the cuts. A step that has ways of its own, or that cannot be replayed, stands alone."""
    stop = chain.count if stop is None else stop
    alone = [at for at, step in enumerate(chain.steps[start:stop], start) if step.ways or step.why_kept]
    return list(itertools.pairwise(sorted({start, stop, *cuts, *alone, *(index + 1 for index in alone)})))


def around_loops(chain: Chain) -> set[int]:
    """Those that can be replayed through time."""
    return {cut for at, step in enumerate(chain.steps) if step.through_time for cut in (at, at + 1)}


def for_lowest_peak(chain: Chain, share: float, through_time: bool = False) -> set[int]:
    """The cuts that give the lowest peak if each segment is replayed once and holds `share` of what it passes on."""
    alone = around_loops(chain) if through_time else ()
    limits = [stop for start, stop in spans(chain, alone) for _ in range(start, stop)]

    def moves(start: int) -> tuple[np.ndarray, np.ndarray]:
        if through_time and chain.steps[start].through_time:
            cost = chain.cost([ThroughTime(start)])
            return np.array([cost.working]), share * np.array([cost.held])
        ways, limit = chain.steps[start].ways, limits[start]
        working = np.array([ways[True].working]) if ways else chain.working(start, limit)
        return working, share * chain.exported[start, start + 1 : limit + 1]

    def pick(peaks: np.ndarray, held: np.ndarray) -> int:
        """Among nearly equal peaks, hold little: a model that is called often holds that much for each call."""
        return len(peaks) - 1 - int(np.argmin((peaks + 0.05 * held)[::-1]))

    return set(search.lowest_peak(chain.count, moves, pick))


def for_nesting(chain: Chain) -> set[int]:
    """Nested recomputation stores fewer checkpoints at once, so we can split the model into smaller segments.

    Where tiles have removed the largest stages, a single block can set the peak, so the cuts are finer still.
    """
    shares = (1, 0.25, 0.05) if chain.streamed else (1, 0.25)
    ways = (False, True) if around_loops(chain) else (False,)
    return set().union(*(for_lowest_peak(chain, share, way) for share in shares for way in ways))


def refined(chain: Chain, cuts: set[int], count: int) -> set[int]:
    """Add cuts until there are `count` spans. Each splits the span that keeps the most, where the least crosses."""
    queue = [(-chain.kept(*span), *span) for span in spans(chain, cuts)]
    heapq.heapify(queue)
    total, cuts = len(queue), set(cuts)
    while queue and total < count:
        _, start, stop = heapq.heappop(queue)
        # Cut only where a gradient needs every tensor that crosses. Otherwise the cut itself would seem to hold memory.
        inside = [cut for cut in range(start + 1, stop) if not chain.unsaved[start, cut]]
        if inside:
            balance = [abs(chain.kept(start, cut) - chain.kept(cut, stop)) for cut in inside]
            cut = inside[int(np.argmin(chain.exported[0, inside] + 0.05 * np.array(balance)))]
            total, cuts = total + 1, cuts | {cut}
            for half in ((start, cut), (cut, stop)):
                heapq.heappush(queue, (-chain.kept(*half), *half))
    return cuts
