"""A graph in which some runs of layers have each become one node, which computes them tile by tile."""

import dataclasses
import math
from collections.abc import Sequence

from zoo.backend import costs as backend_costs
from zoo.recompute.engine.composite import Cost, LayerPolicy
from zoo.recompute.engine.graph import Graph, Node
from zoo.recompute.engine.plan import Keep
from zoo.recompute.planning import cuts
from zoo.recompute.planning.cost_analysis import GraphCosts, NodeCost
from zoo.recompute.planning.policy import Policy
from zoo.recompute.step_spec.budget import Workload
from zoo.recompute.streaming import choice, norms, receptive_field
from zoo.recompute.streaming.choice import Costing, Tiled
from zoo.recompute.streaming.run import Run, Streamed

_MOST_OVERLAP = 0.28  # of the side of a tile, which adds about 60% to the work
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


def runs_for(graph: Graph, costs: GraphCosts, tiling: Tiling, policy: Policy, workload: Workload | None) -> list[Tiled]:
    """The runs to tile. It raises if there are none."""
    if tiling.until is not None:
        return [_as_far_as(graph, tiling.until, tiling.tile)]
    if (stem := _frozen_stem(graph, tiling.tile)) is not None:
        return [stem]
    # An image that is too small to gain from tiles gets those of a larger one, and then has a single tile.
    large = _large(graph, costs, tiling.tile)
    for zoom in dict.fromkeys([_zoom(graph, costs, tiling.tile, workload), large]):
        if found := choice.chosen(Costing(graph, costs, zoom), tiling.tile, policy):
            return found
    best = choice.most_saving(Costing(graph, costs, large), tiling.tile)
    return [best or _first_run(graph, costs, tiling.tile)]


def runs_for_budget(graph: Graph, costs: GraphCosts, policy: Policy) -> list[Tiled]:
    """Those that a budget may take unasked. Empty unless the input is an image of several tiles."""
    shape = costs.shapes.get(graph.inputs[0], ())
    if len(shape) not in _OWN_TILES or max(shape[1:-1]) <= 2 * _OWN_TILES[len(shape)]:
        return []
    return choice.chosen(Costing(graph, costs, 1), _OWN_TILES[len(shape)], policy)


def merged(
    graph: Graph, costs: GraphCosts, pieces: Sequence[Tiled], workload: Workload | None
) -> tuple[Graph, GraphCosts]:
    """With one node for each run."""
    costing = Costing(graph, costs, _zoom(graph, costs, max(piece.tile for piece in pieces), workload))
    nodes, node_costs = list(graph.nodes), list(costs.node_costs)
    for piece in reversed(pieces):
        run, span = piece.run, slice(piece.run.start, piece.run.stop)
        weights = tuple(weight for node in nodes[span] for weight in node.weights)
        nodes[span] = [
            Node((run.name,), Streamed(run, piece.tile), None, run.graph.inputs, run.graph.outputs, weights=weights)
        ]
        options: dict[LayerPolicy, Cost] = dict.fromkeys((False, "speed", True), costing.cost(piece))
        work, whole = costing.estimator.work(run.start, run.stop), costing.estimator.cost([Keep(run.start, run.stop)])
        node_costs[span] = [NodeCost(work, heavy=True, options=options, in_tiles=whole.held - options[False].held)]
    shorter = dataclasses.replace(graph, nodes=tuple(nodes))
    return shorter, GraphCosts.of(shorter, node_costs, costs.sizes, workload)


def renamed(policy: Policy, shorter: Graph) -> Policy:
    """A list of names for the merged graph. The tensors around a run are kept, and names inside it mean nothing."""
    if not isinstance(policy, tuple):
        return policy
    runs, known = (
        [node.name for node in shorter.nodes if isinstance(node.operation, Streamed)],
        cuts.ends_by_name(shorter),
    )
    return (*runs, *(name for name in policy if name in known))


def _zoom(graph: Graph, costs: GraphCosts, tile: int, workload: Workload | None) -> float:
    is_open = workload is None and any(None in graph.symbols[t].shape[1:-1] for t in graph.inputs)
    return choice.OPEN_SIDE * tile / backend_costs.NOMINAL_SIZE if is_open else 1


def _large(graph: Graph, costs: GraphCosts, tile: int) -> float:
    sides = [side for t in graph.inputs for side in costs.shapes.get(t, ())[1:-1]]
    return max(choice.OPEN_SIDE * tile / max(sides, default=1), 1)


def _as_far_as(graph: Graph, until: str, tile: int) -> Tiled:
    cuts.require_names([until], cuts.ends_by_name(graph))
    stop = min(cuts.after_names(graph, [until]))
    run = _blocked(graph, stop) or Run.of(graph, 0, stop)
    if isinstance(run, str):
        raise ValueError(f"Cannot stream as far as {until!r}: {run}.")
    _check_overlap(run, tile)
    return Tiled(run, tile)


def _frozen_stem(graph: Graph, tile: int) -> Tiled | None:
    """A classifier with no live norm is best served by one long run, to the smallest tensor within a small overlap."""
    if any(norms.is_live(node.operation, True) for node in graph.nodes):
        return None
    if any(len(graph.symbols[t].shape) > 2 for t in graph.outputs):
        return None
    found = []
    for stop, node in enumerate(graph.nodes, 1):
        if receptive_field.obstacle(graph, node):
            break
        if not isinstance(run := Run.of(graph, 0, stop), str):
            if run.overlap > _MOST_OVERLAP * tile:
                break
            found += [run] if run.extents[0].finest > 2 else []

    def values_for_each_pixel(run: Run) -> float:
        output = run.graph.outputs[0]
        return graph.symbols[output].shape[-1] * math.prod(own.periods[output] / own.finest for own in run.extents)

    return Tiled(min(reversed(found), key=values_for_each_pixel), tile) if found else None


def _first_run(graph: Graph, costs: GraphCosts, tile: int) -> Tiled:
    """The last resort: the first layers that make more on the way than their result holds."""
    passed = 0.0
    for stop, node in enumerate(graph.nodes, 1):
        if reason := _blocked(graph, stop):
            raise ValueError(f"Nothing can be streamed: {reason}. Use a policy without tiles, or replace that layer.")
        if passed >= costs.sizes[node.outputs[0]] and not isinstance(run := Run.of(graph, 0, stop), str):
            _check_overlap(run, tile)
            return Tiled(run, tile)
        passed += 0 if node.is_entry else costs.sizes[node.outputs[0]]
    raise ValueError("Nothing can be streamed: the model's layers keep nothing that tiles would save.")


def _blocked(graph: Graph, stop: int) -> str | None:
    reasons = (f"{node.name!r} {why}" for node in graph.nodes[:stop] if (why := receptive_field.obstacle(graph, node)))
    return next(reasons, None)


def _check_overlap(run: Run, tile: int) -> None:
    """Each live norm repeats the overlap's work again. Without one, small tiles are slow, but bearably so."""
    if run.overlap > 2 * tile and any(norms.is_live(node.operation, True) for node in run.graph.nodes):
        raise ValueError(
            f"Tiles of {tile} are too small for {run.graph.nodes[-1].name!r}, where they overlap by {run.overlap}. "
            f"Use a tile of at least {-(-run.overlap // 2)}."
        )
