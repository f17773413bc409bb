"""Which runs of layers to tile: those that lower the peak by enough to be worth their repeated work.

For the nodes from `start` on and `m` bytes to spare, the least repeated work is that of the best first piece:

    best[start](m) = min over pieces (start, stop) that fit in m of extra(piece) + best[stop](m - held(piece))

A piece is a run in tiles of some size, or a span that the policy deals with. The planner refines the latter afterwards.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.backend import convolution
from zoo.recompute.engine.composite import Cost, work
from zoo.recompute.engine.graph import Graph
from zoo.recompute.planning import cuts
from zoo.recompute.planning.cost_analysis import GraphCosts
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.planning.policy import Policy
from zoo.recompute.streaming import norms, receptive_field
from zoo.recompute.streaming.run import Run

MAX_EXTRA_PASSES = 6.0  # that tiles may add
OPEN_SIDE = 8  # an image of unknown size is taken to be this many tiles long
_SLOTS = 400
_FIXED_SCRATCH = 2 * convolution.SCRATCH_BYTES
_PLAIN_PASSES = 4.5  # of a step under a policy, in forward passes
_FOR_A_RUN = 0.15  # the forward passes that each run counts for besides, since its loops must be traced and compiled
_TIME_WEIGHT = 0.5  # tiles that take two percent more time must save one percent more memory
_SMALL = 1 / 16  # a run whose largest tensor is below this share of the model's largest cannot set the peak
_MOST_NORMS = 8  # after each other in a run, whose work grows with the square of that
_NESTED_SHARE = 0.15  # of the tensors between its pieces that a plan with nested replays holds at once


@dataclasses.dataclass(frozen=True)
class Tiled:
    run: Run
    tile: int  # in positions of the run's finest tensor


class Costing:
    """What a run costs in tiles, from what its layers cost whole. The image is taken `zoom` times as long."""

    def __init__(self, graph: Graph, costs: GraphCosts, zoom: float) -> None:
        self.graph, self.costs, self.zoom, self.estimator = graph, costs, zoom, Estimator(graph, costs)

    def window_share(self, piece: Tiled) -> tuple[float, float]:
        """The share of the image that a window covers, and that all windows together cover."""
        one = every = 1.0
        output = piece.run.graph.outputs[0]
        for extent, side in zip(piece.run.extents, self.costs.shapes[output][1:-1], strict=True):
            axis = extent.axis(max(round(side * self.zoom / extent.periods[output]), 1), piece.tile)
            own = 1 - axis.outside / axis.length
            one, every = one * own, every * own * axis.count
        return one, every

    def cost(self, piece: Tiled) -> Cost:
        run, sizes = piece.run, self.costs.sizes
        nodes, own = run.graph.nodes, self.costs.node_costs[run.start : run.stop]
        levels, forward = run.levels(True), self.estimator.work(run.start, run.stop)
        live = {level for node, level in zip(nodes, levels, strict=True) if norms.is_live(node.operation, True)}
        inputs, output = sum(sizes[t] for t in run.graph.inputs), sizes[run.graph.outputs[0]]
        # For each norm, a forward pass as far as it; and a whole forward pass, with the way back as far as it.
        passes, (one, every) = 4 + 2 * len(live), self.window_share(piece)
        extra = (passes * forward + work(0, (len(live) + 2) * (inputs + output))) * every - 3 * forward
        largest = max(sizes[t] for node in nodes for t in (*node.inputs, *node.outputs))
        centred = sum(sizes[node.inputs[0]] for node in nodes if norms.is_live(node.operation, True))
        plain = self.estimator.kept(run.start, run.stop) + 2 * (inputs + centred) + 4 * largest
        scratch = max(each.scratch for each in own)  # some kernels unfold a fixed amount, however small the window
        return Cost(output, output + inputs + one * plain + max(one * scratch, min(scratch, _FIXED_SCRATCH)), extra)


def chosen(costing: Costing, tile: int, policy: Policy) -> list[Tiled]:
    """Empty if no tiles lower the peak."""
    estimator, count = costing.estimator, costing.estimator.count
    forward = estimator.work(0, count) or 1.0
    keeps = policy in (False, "speed")
    share = 1.0 if keeps or policy is True or isinstance(policy, tuple) else _NESTED_SHARE
    pieces: list[list[tuple[int, Cost, Tiled | None]]] = [[] for _ in range(count)]
    for piece in _candidates(costing, tile):
        start, stop, cost = piece.run.start, piece.run.stop, costing.cost(piece)
        # The gradients of tensors that only pass by wait meanwhile.
        working = cost.working + estimator.exported[0, stop] - cost.held + costing.costs.overhead[stop - 1]
        pieces[start].append((stop, Cost(cost.held, working, cost.extra / forward + _FOR_A_RUN), piece))
    for first, limit in cuts.spans(estimator, ()):
        for start in range(first, limit):
            options = estimator.node_costs[start].options
            working = [options[not keeps].working] if options else estimator.working(start, limit)
            for stop, own in enumerate(working, start + 1):
                held = (
                    estimator.kept(start, stop) + estimator.unsaved[start, stop]
                    if keeps
                    else estimator.held(start, stop)
                )
                pieces[start].append((stop, Cost(held, own, 0), None))
    slot = float(estimator.working(0, count)[-1]) / _SLOTS or 1.0

    def extra(start: int, stop: int, cost: Cost) -> np.ndarray:
        shift = min(round(share * cost.held / slot), _SLOTS + 1)
        found = cost.extra + np.concatenate([np.full(shift, np.inf), best[stop, : _SLOTS + 1 - shift]])
        found[: math.ceil((cost.working + (1 - share) * estimator.exported[0, start]) / slot)] = np.inf
        return found

    best = np.zeros((count + 1, _SLOTS + 1))
    for start in reversed(range(count)):
        best[start] = np.minimum.reduce([extra(start, stop, cost) for stop, cost, _ in pieces[start]])
    affordable = np.flatnonzero(best[0] <= MAX_EXTRA_PASSES)
    if not affordable.size:
        return []
    slots = affordable[np.argmin(affordable * (_PLAIN_PASSES + best[0, affordable]) ** _TIME_WEIGHT)]
    start, taken = 0, list[Tiled | None]()
    while start < count:
        stop, cost, way = min(pieces[start], key=lambda each: extra(start, *each[:2])[slots])
        start, slots, taken = stop, slots - round(share * cost.held / slot), [*taken, way]
    return [piece for piece in taken if piece]


def most_saving(costing: Costing, tile: int) -> Tiled | None:
    """The run that holds the least beside what it would hold whole, even if that does not lower the model's peak."""

    def saving(piece: Tiled) -> float:
        return costing.estimator.kept(piece.run.start, piece.run.stop) - costing.cost(piece).working

    return max(
        (piece for piece in _candidates(costing, tile) if piece.run.overlap < piece.tile), key=saving, default=None
    )


def _candidates(costing: Costing, tile: int) -> Iterator[Tiled]:
    """Runs from one convolution, change of scale or obstacle to another. A coarser run may have smaller tiles."""
    graph, costs = costing.graph, costing.costs
    blocked = [receptive_field.obstacle(graph, node) is not None for node in graph.nodes]
    ends = _boundaries(graph, costs, blocked)
    sizes = [costs.sizes[node.outputs[0]] if node.outputs else 0 for node in graph.nodes]
    largest = max((size for size, own in zip(sizes, blocked, strict=True) if not own), default=0)
    side = max(max(shape[1:-1]) for shape in costs.shapes.values() if len(shape) > 3) if largest else 0
    for start in ends:
        for stop in (end for end in ends if end > start + 1):
            if any(blocked[start:stop]):
                break
            if max(sizes[start:stop]) < _SMALL * largest or isinstance(run := Run.of(graph, start, stop), str):
                continue
            if max(run.levels(True)) > _MOST_NORMS or run.overlap > 2 * tile:
                break
            own = max(max(costs.shapes[t][1:-1]) for t in run.extents[0].periods)
            halvings = range(round(math.log2(side / own)) + 1)
            yield from (Tiled(run, tile >> each) for each in halvings if tile >> each)


def _boundaries(graph: Graph, costs: GraphCosts, blocked: Sequence[bool]) -> list[int]:
    ends = {0, len(graph.nodes)}
    for index, node in enumerate(graph.nodes):
        if blocked[index]:
            ends |= {index, index + 1}
        elif not (index and not blocked[index - 1] and receptive_field.is_padding(graph, graph.nodes[index - 1])):
            is_resized = costs.shapes[node.inputs[0]] != costs.shapes[node.outputs[0]]
            ends |= {index} if costs.node_costs[index].heavy or is_resized else set()
    return sorted(ends)
