"""Which runs of layers to compute in tiles: those that lower the peak by enough to be worth their repeated work."""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.plan import cuts, policies
from zoo.plan.chain import Chain
from zoo.plan.costs import Step
from zoo.plan.layers import LayerGraph, Run, why_whole
from zoo.plan.policies import Memory, Policy
from zoo.plan.search import LeastWork, Move
from zoo.plan.segments import Keep
from zoo.plan.trace import NOMINAL_SIZE, Cost, Key, work

MAX_EXTRA_PASSES = 6.0  # that tiles may add
_OPEN_SIDE = 8  # an image of unknown size is taken to be this many tiles long
_SLOTS = 400
_FIXED_SCRATCH = 60 * 2**20  # some kernels unfold this much, however small the window
_PLAIN_PASSES = 4.5  # of a step under a policy, in forward passes
_FOR_A_RUN = 0.15  # the forward passes that each run counts for besides, since its loops must be traced and compiled
_TIME_WEIGHT = 0.5  # tiles that take two percent more time must save one percent more memory
_SMALL = 1 / 16  # a run whose largest tensor is below this share of the model's largest cannot set the peak
_MOST_NORMS = 8  # after each other in a run, whose work grows with the square of that
_MOST_OVERLAP = 0.28  # of the side of a tile, which adds about 60% to the work
_NESTED_SHARE = 0.15  # of the tensors between its pieces that a plan with nested replays holds at once
_OWN_TILES = {4: 256, 5: 32}  # that a budget takes by itself, by the rank of the input


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The arguments of `stream`."""

    tile: int
    until: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.tile, bool) or not isinstance(self.tile, int) or self.tile < 1:
            raise ValueError(f"tile must be a whole number of pixels above 0, not {self.tile!r}.")
        if not isinstance(self.until, str | None):
            raise ValueError(f"until must be the name of one layer, not {self.until!r}.")


def tile_for_budget(shape: Sequence[int]) -> int | None:
    """The tile that a budget may take unasked. None unless this is the shape of an image of several tiles."""
    tile = _OWN_TILES.get(len(shape))
    return tile if tile and max(shape[1:-1]) > 2 * tile else None


def chosen(chain: Chain, graph: LayerGraph, policy: Policy, tiling: Tiling | None) -> list[Run]:
    """Empty if no tiles lower the peak."""
    if tiling is None:
        tile = tile_for_budget(graph.shapes[graph.inputs[0]])
        return _search(_Costing(chain, graph, 1), tile, policy, _TIME_WEIGHT) if tile else []
    if graph.until is not None:
        return [_as_far_as(graph, graph.until, tiling)]
    if all(layer.obstacle for layer in graph.layers):
        reason = why_whole(graph.layers)
        raise ValueError(f"Nothing can be streamed: {reason}. Use a policy without tiles, or replace that layer.")
    zoom = _zoom(graph, tiling.tile)
    # A CPU's scratch space can outweigh a small image, but the whole layers would need it too.
    usual, bare = _Costing(chain, graph, zoom), _Costing(chain, graph, zoom, counts_scratch=False)
    if stem := _frozen_stem(graph, tiling.tile):
        whole = policies.segments_for(chain, "memory" if isinstance(policy, Memory) else policy)
        if bare.cost(stem).working < chain.cost(whole).working:
            return [stem]
    return _search(usual, tiling.tile, policy, _TIME_WEIGHT) or _search(bare, tiling.tile, policy, 0)


def with_runs(chain: Chain, graph: LayerGraph, runs: Sequence[Run]) -> Chain:
    """The chain with one step for each run."""
    costing, steps = _Costing(chain, graph, _zoom(graph, max(run.tile for run in runs))), list(chain.steps)
    for run in reversed(runs):
        start, stop = costing.span(run)
        own, cost = steps[start:stop], costing.cost(run)
        made = {t: size for step in own for t, size in step.outputs.items()}
        whole = chain.cost([Keep(start, stop)]).held if own else 0
        steps[start:stop] = [
            Step(
                keys=[Key(run.start, (), 0)],
                ends=(),
                weights={key: size for step in own for key, size in step.weights.items()},
                inputs={t: size for step in own for t, size in step.inputs.items() if t not in made},
                outputs={t: size for t, size in made.items() if chain.last_use.get(t, -1) >= stop},
                work=chain.work(start, stop),
                heavy=True,
                ways=dict.fromkeys((False, "speed", True), cost),
                run=run,
                in_tiles=whole - cost.held,
            )
        ]
    return Chain(steps, chain.results, chain.device, chain.loss_bytes)


class _Costing:
    """What a run costs in tiles, from what its layers cost whole. The image is taken `zoom` times as long."""

    def __init__(self, chain: Chain, graph: LayerGraph, zoom: float, counts_scratch: bool = True) -> None:
        self.chain, self.graph, self._zoom, self._counts_scratch = chain, graph, zoom, counts_scratch
        self._layers = [step.keys[0].layer for step in chain.steps]

    def first_step(self, layer: int) -> int:
        return bisect.bisect_left(self._layers, layer)

    def span(self, run: Run) -> tuple[int, int]:
        return self.first_step(run.start), self.first_step(run.stop)

    def cost(self, run: Run) -> Cost:
        sizes, (start, stop) = self.graph.sizes, self.span(run)
        live = {level for layer, level in zip(run.layers, run.levels(), strict=True) if layer.is_live}
        inputs, output, forward = sum(sizes[t] for t in run.inputs), sizes[run.output], self.chain.work(start, stop)
        # For each norm, a forward pass as far as it; and a whole forward pass, with the way back as far as it.
        passes, (one, every) = 4 + 2 * len(live), self._window_share(run)
        extra = (passes * forward + work(0, (len(live) + 2) * (inputs + output))) * every - 3 * forward
        largest = max(sizes[t] for layer in run.layers for t in (*layer.inputs, *layer.outputs))
        centred = sum(sizes[layer.inputs[0]] for layer in run.layers if layer.is_live)
        plain = self.chain.kept(start, stop) + 2 * (inputs + centred) + 4 * largest
        scratch = max((step.scratch for step in self.chain.steps[start:stop]), default=0)
        scratch = max(one * scratch, min(scratch, _FIXED_SCRATCH)) * self._counts_scratch
        return Cost(output, output + inputs + one * plain + scratch, extra)

    def _window_share(self, run: Run) -> tuple[float, float]:
        """The share of the image that a window covers, and that all windows together cover."""
        one = every = 1.0
        for extent, side in zip(run.extents, self.graph.shapes[run.output][1:-1], strict=True):
            length = max(round(side * self._zoom / extent.periods[run.output]), 1)
            count = math.ceil(length / extent.periods_in(run.tile))
            own = min((extent.before + math.ceil(length / count) + extent.after) / length, 1)
            one, every = one * own, every * own * count
        return one, every


def _search(costing: _Costing, tile: int, policy: Policy, time_weight: float) -> list[Run]:
    """A move is a run in tiles of some size, or a span that the policy refines afterwards."""
    chain = costing.chain
    if not chain.count:
        return []
    forward, keeps = chain.work(0, chain.count) or 1.0, policy in (False, "speed")
    share = _NESTED_SHARE if policy == "memory" or isinstance(policy, Memory) else 1.0
    slot = math.ceil(chain.working(0, chain.count)[-1] / _SLOTS) or 1
    moves: list[list[Move[Run | None]]] = [[] for _ in range(chain.count)]

    def add(run: Run | None, start: int, stop: int, held: float, working: float, extra: float = 0) -> None:
        held = round(share * held / slot) * slot  # it is often a fraction of a slot, which must not count as a whole
        moves[start].append(Move(run, stop, held, working + (1 - share) * chain.exported[0, start], extra))

    for run in _candidates(costing, tile):
        (start, stop), cost = costing.span(run), costing.cost(run)
        # The gradients of tensors that only pass by wait meanwhile.
        working = cost.working + chain.exported[0, stop] - cost.held + chain.overhead[stop - 1]
        add(run, start, stop, cost.held, working, cost.extra / forward + _FOR_A_RUN)
    for first, limit in cuts.spans(chain, ()):
        for start in range(first, limit):
            ways = chain.steps[start].ways
            for stop, own in enumerate([ways[not keeps].working] if ways else chain.working(start, limit), start + 1):
                held = chain.kept(start, stop) + chain.unsaved[start, stop] if keeps else chain.held(start, stop)
                add(None, start, stop, held, own)
    if not any(move.what for own in moves for move in own):
        return []
    best = LeastWork(chain.count, moves.__getitem__, slot, _SLOTS)
    if not (affordable := np.flatnonzero(best.extra[0] <= MAX_EXTRA_PASSES)).size:
        return []
    slots = affordable[np.argmin(affordable * (_PLAIN_PASSES + best.extra[0, affordable]) ** time_weight)]
    return [move.what for _, move, _ in best.solution(0, slots) if move.what]


def _candidates(costing: _Costing, tile: int) -> Iterator[Run]:
    """Runs from one convolution, change of scale, output or obstacle to another. Coarse ones may have smaller tiles."""
    graph, ends = costing.graph, _boundaries(costing)
    sizes = [0 if layer.obstacle else graph.sizes[layer.outputs[0]] for layer in graph.layers]
    side = max((max(shape[1:-1]) for shape in graph.shapes.values() if len(shape) > 3), default=0)
    for start in ends:
        for stop in (end for end in ends if costing.first_step(end) > costing.first_step(start) and end > start + 1):
            if not all(sizes[start:stop]):
                break
            if max(sizes[start:stop]) < _SMALL * max(sizes) or isinstance(run := Run.of(graph, start, stop, tile), str):
                continue
            if max(run.levels()) > _MOST_NORMS or run.overlap > 2 * tile:
                break
            own = max(max(graph.shapes[t][1:-1]) for t in run.extents[0].periods)
            halvings = range(round(math.log2(side / own)) + 1)
            yield from (dataclasses.replace(run, tile=tile >> each) for each in halvings if tile >> each)


def _boundaries(costing: _Costing) -> list[int]:
    graph, steps = costing.graph, costing.chain.steps
    ends = {0, len(graph.layers)}
    for index, layer in enumerate(graph.layers):
        ends |= {index + 1} if {*layer.outputs} & {*graph.outputs} else set()
        if layer.obstacle:
            ends |= {index, index + 1}
        elif not (index and graph.layers[index - 1].is_padding):
            is_heavy = any(step.heavy for step in steps[costing.first_step(index) : costing.first_step(index + 1)])
            is_resized = graph.shapes[layer.inputs[0]] != graph.shapes[layer.outputs[0]]
            is_branch = index and graph.layers[index - 1].outputs[0] not in layer.inputs
            ends |= {index} if is_heavy or is_resized or is_branch else set()
    return sorted(ends)


def _zoom(graph: LayerGraph, tile: int) -> float:
    return _OPEN_SIDE * tile / NOMINAL_SIZE if graph.is_open else 1


def _as_far_as(graph: LayerGraph, stop: int, tiling: Tiling) -> Run:
    if isinstance(run := Run.of(graph, 0, stop, tiling.tile), str):
        raise ValueError(f"Cannot stream as far as {tiling.until!r}: {run}.")
    # Each live norm repeats the overlap's work again. Without one, small tiles are slow, but bearably so.
    if run.overlap > 2 * run.tile and any(layer.is_live for layer in run.layers):
        raise ValueError(
            f"Tiles of {run.tile} are too small for {run.layers[-1].name!r}, where they overlap by {run.overlap}. "
            f"Use a tile of at least {-(-run.overlap // 2)}."
        )
    return run


def _frozen_stem(graph: LayerGraph, tile: int) -> Run | None:
    """A classifier with no live norm is best served by one long run, to the smallest tensor within a small overlap."""
    if any(layer.is_live for layer in graph.layers) or any(len(graph.shapes.get(t, ())) > 2 for t in graph.outputs):
        return None
    found = []
    for stop, layer in enumerate(graph.layers, 1):
        if layer.obstacle:
            break
        if not isinstance(run := Run.of(graph, 0, stop, tile), str):
            if run.overlap > _MOST_OVERLAP * tile:
                break
            found += [run] if run.extents[0].finest > 2 else []

    def values_for_each_pixel(run: Run) -> float:
        return graph.shapes[run.output][-1] * math.prod(own.periods[run.output] / own.finest for own in run.extents)

    return min(reversed(found), key=values_for_each_pixel, default=None)
