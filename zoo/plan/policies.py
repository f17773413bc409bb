"""The segments that each policy gives a chain."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from zoo.plan import cuts, nesting, search
from zoo.plan.chain import Chain
from zoo.plan.costs import is_named
from zoo.plan.segments import CheapReplay, Delegated, Keep, Replay, Segment, Tail, ThroughTime, Tiled, joined
from zoo.plan.trace import LayerPolicy

MARGIN = 1.1  # a budget must be this much above the predicted peak. Identical runs of a graph differ by about 6%
_LEAST_MARGIN = 4 * 2**20  # in a small step, the allocator's rounding and a tensor or two are more than a tenth
_BY_STRENGTH: tuple[LayerPolicy, ...] = (False, "speed", True, "memory")
_CLEARLY = 0.98  # one plan counts as leaner than another below this share of its peak
_TAIL_SHARE = 0.9  # of the peak, up to which the last segments may be kept


@dataclasses.dataclass(frozen=True)
class Memory:
    """A budget as a policy: its limit, and the bytes of a training step besides the model's activations."""

    limit: float
    fixed: float = 0  # weights, optimizer state and the batch
    update: float = 0  # all gradients, and the optimizer's temporaries
    loss: float = 0  # what the loss and its gradient need for a moment

    def peak(self, working: float) -> int:
        """Of the whole step, from that of a backward pass."""
        return math.ceil(self.fixed + max(working, self.update))

    def needed(self, working: float) -> float:
        peak = self.peak(working)
        return peak + max((MARGIN - 1) * peak, min(_LEAST_MARGIN, peak / 3))

    @property
    def room(self) -> float:
        """The most `working` whose step fits."""
        room = min(self.limit / MARGIN, max(self.limit - _LEAST_MARGIN, self.limit * 3 / 4)) - self.fixed
        return math.floor(room) if room >= self.update else 0


class NothingFits(Exception):
    def __init__(self, smallest: float) -> None:
        self.smallest = smallest  # the least limit that would do


Policy = LayerPolicy | tuple[str, ...] | Memory


def segments_for(chain: Chain, policy: Policy) -> list[Segment]:
    if isinstance(policy, Memory):
        return _within(chain, policy)
    if isinstance(policy, tuple):
        return _between_names(chain, policy)
    # The estimates for a GPU's fused kernels are too rough for "memory", whose whole point is the lowest peak.
    has_tail = policy is True or (policy == "memory" and not chain.device.gpu)
    segments = _by_name(chain, policy)
    return _with_tail(chain, segments) if has_tail else segments


def _by_name(chain: Chain, policy: LayerPolicy) -> list[Segment]:
    """A weaker policy's segments are taken if they need less memory."""
    own = _own_segments(chain, policy)
    if policy is False:
        return own
    weaker = _by_name(chain, _BY_STRENGTH[_BY_STRENGTH.index(policy) - 1])
    return weaker if chain.cost(weaker).working < _CLEARLY * chain.cost(own).working else own


def _own_segments(chain: Chain, policy: LayerPolicy) -> list[Segment]:
    if policy is False:
        return [_plain(chain, *span, False) for span in cuts.spans(chain, ())]
    if policy == "speed":
        return _sums_too(chain, _cheap_operations(chain, 0, chain.count))
    flat = _flat(chain, policy, through_time=False)
    if cuts.around_loops(chain):  # in a deep stack of short loops, the states can outweigh a whole loop's replay
        flat = min(flat, _flat(chain, policy, through_time=True), key=lambda way: chain.cost(way).working)
    if policy is True:
        return flat
    spans = cuts.spans(chain, cuts.for_nesting(chain))
    links = [nesting.Link([[_plain(chain, *span, policy)], *_through_time(chain, span[0])]) for span in spans]
    return nesting.lowest_peak(chain, links, below=chain.cost(flat).working) or flat


def _flat(chain: Chain, policy: LayerPolicy, through_time: bool) -> list[Segment]:
    """Each step is replayed at most once."""
    return [
        ThroughTime(start) if through_time and chain.steps[start].through_time else _replay(chain, start, stop, policy)
        for start, stop in cuts.spans(chain, cuts.for_lowest_peak(chain, 1, through_time))
    ]


def _through_time(chain: Chain, start: int) -> list[list[Segment]]:
    """As a further way to run a link. `cuts.for_nesting` makes each such step a link."""
    return [[ThroughTime(start)]] if chain.steps[start].through_time else []


def _with_tail(chain: Chain, segments: list[Segment]) -> list[Segment]:
    """Mark as many of the last segments as can be kept without raising the peak. There is a margin for errors."""
    if chain.has_tiled_logits:
        return segments  # the loss's loop comes between the passes, and at a small batch it is the peak
    peak, first = chain.cost(segments).working, len(segments)
    while first > 1:
        before, tail = chain.cost(segments[: first - 1]), Tail(tuple(segments[first - 1 :]))
        newest = tail.inside[0]
        if isinstance(newest, Delegated) and newest.policy is not True:
            break
        kept, replayed = (before.held + chain.cost(way).working for way in ([tail], tail.inside))
        if chain.device.gpu and not isinstance(newest, Delegated | Tiled | ThroughTime):
            replayed = 0  # XLA holds more for kept layers than for their replay, so they must stay clear of the peak
        if _CLEARLY * kept > max(replayed, _TAIL_SHARE * peak):
            break
        first -= 1
    tail = Tail(tuple(segments[first:]))
    return (
        [*segments[:first], tail]
        if tail.inside and chain.cost([tail]).extra < chain.cost(tail.inside).extra
        else segments
    )


def _within(chain: Chain, memory: Memory) -> list[Segment]:
    """The plan that fits and repeats the least. All budgets use one table, so a larger one never repeats more."""
    plain = _own_segments(chain, False)
    capacity = chain.cost(plain).working
    if memory.needed(capacity) <= memory.limit:
        return plain
    if not capacity:
        raise NothingFits(memory.needed(0))
    table = nesting.Table(chain, budget_links(chain), capacity)
    possible = table.affordable()
    fitting = [slots for slots in possible if memory.needed(slots * table.slot) <= memory.limit]
    if not fitting:
        raise NothingFits(memory.needed(possible[0] * table.slot if possible.size else capacity))
    return table.segments(int(np.argmax(table.extra <= table.extra[fitting[-1]])))


def budget_links(chain: Chain) -> list[nesting.Link]:
    """Each link can be kept or have its cheap operations recomputed, besides being replayed."""
    links = []
    for start, stop in cuts.spans(chain, cuts.refined(chain, cuts.for_nesting(chain), nesting.MAX_LINKS)):
        ways = [[_plain(chain, start, stop, False)], joined(_cheap_operations(chain, start, stop))]
        ways += [
            [_plain(chain, start, stop, own)] for own in (True, "memory") if own in (chain.steps[start].ways or ())
        ]
        links.append(nesting.Link([*ways, *_through_time(chain, start)]))
    return links


def _cheap_operations(chain: Chain, start: int, stop: int) -> list[Segment]:
    """Cut after each convolution and matrix product. No gradient needs its output, so the replay skips it."""
    after_heavy = {index + 1 for index in range(start, stop) if chain.steps[index].heavy}
    segments: list[Segment] = []
    for first, end in cuts.spans(chain, after_heavy, start, stop):
        last = chain.steps[end - 1]
        if not last.heavy or last.ways or (end - first > 1 and chain.pruned(end)):
            segments.append(_replay(chain, first, end, "speed"))
            continue
        # The gradient of a built-in activation needs the product, so a replay would repeat it. Keep that layer.
        if end - first > 1:
            segments.append(_replay(chain, first, end - 1, "speed"))
        segments.append(Keep(end - 1, end))
    return segments


def _sums_too(chain: Chain, segments: list[Segment]) -> list[Segment]:
    """Join cheap replays wherever that lowers the peak, so that only products are kept between them."""

    def is_cheap(segment: Keep) -> bool:
        is_heavy = chain.steps[segment.stop - 1].heavy and not chain.pruned(segment.stop)
        return not is_heavy and chain.is_replayable(segment.start, segment.stop)

    # A segment that would free nothing by itself, such as a shortcut's convolution, can still be joined to others.
    replays = [Replay((each,)) if isinstance(each, Keep) and is_cheap(each) else each for each in segments]
    costs = [chain.cost([segment]) for segment in segments]

    def moves(first: int) -> tuple[np.ndarray, np.ndarray]:
        joinable = list(itertools.takewhile(lambda each: isinstance(each, Replay), replays[first:]))
        own, start = costs[first : first + max(len(joinable), 1)], segments[first].start
        earlier = np.cumsum([0, *(cost.held for cost in own[:-1])])
        held = [chain.exported[start, each.stop] + chain.products(start, each.stop) for each in joinable[1:]]
        return np.maximum.accumulate(earlier + [cost.working for cost in own]), np.array([own[0].held, *held])

    def pick(peaks: np.ndarray, _: np.ndarray) -> int:
        best = 0
        for index, peak in enumerate(peaks):
            best = index if peak < _CLEARLY * peaks[best] else best
        return best

    pairs = itertools.pairwise(search.lowest_peak(len(segments), moves, pick))
    return joined([CheapReplay(tuple(replays[a:b])) if b - a > 1 else segments[a] for a, b in pairs])


def _between_names(chain: Chain, names: Sequence[str]) -> list[Segment]:
    """The tensors around a run in tiles are kept too, and names inside it mean nothing."""
    ends = {0, chain.count}
    for index, step in enumerate(chain.steps):
        ends |= {index + 1} if any(is_named(path, name) for path in step.ends for name in names) else set()
        ends |= {index, index + 1} if step.why_kept or step.run else set()
    segments: list[Segment] = []
    for start, stop in itertools.pairwise(sorted(ends)):
        inside = tuple(_plain(chain, *span, True) for span in cuts.spans(chain, (), start, stop))
        alone = len(inside) == 1 and not (isinstance(inside[0], Keep) and chain.is_replayable(start, stop))
        segments.append(inside[0] if alone else Replay(inside))
    return segments


def _plain(chain: Chain, start: int, stop: int, policy: LayerPolicy) -> Segment:
    """A span with no replay around it."""
    step = chain.steps[start]
    if step.run:
        return Tiled(start)
    return Delegated(start, policy if policy in step.ways else True) if step.ways else Keep(start, stop)


def _replay(chain: Chain, start: int, stop: int, policy: LayerPolicy) -> Segment:
    """Recompute a span once, unless that is impossible or frees nothing."""
    plain = _plain(chain, start, stop, policy)
    if not isinstance(plain, Keep) or not chain.is_replayable(start, stop):
        return plain
    replay = Replay((plain,))
    return replay if chain.cost([replay]).held < chain.cost([plain]).held else plain
