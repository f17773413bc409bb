"""Running a Functional model's layers in Keras's place, which in eager mode would keep all their results to the end.

It also lets some runs of them be computed in tiles.
"""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import ops

from zoo.backend import bytes_of, keras_private, tracing
from zoo.engine import receptive_field
from zoo.engine.errors import UnknownCostError
from zoo.engine.graph import Graph, Node, Values, graph_of, is_foreign
from zoo.engine.recorder import Recorder
from zoo.engine.streamed import Streamed, described
from zoo.plan.costs import is_named
from zoo.plan.layers import LayerGraph, Run
from zoo.plan.trace import Path, nominal


class GraphRunner:
    """If it `may_tile`, the layers run in an order that suits tiles, with all that `until` depends on first."""

    def __init__(self, model: keras.Model, may_tile: bool, until: str | None) -> None:
        graph, self._structure = graph_of(model), keras_private.functional_of(model).output
        first = _nodes_of(graph, until) if until else []
        order = _dependency_order(graph, first) if may_tile else list(range(len(graph.nodes)))
        self._graph = dataclasses.replace(graph, nodes=tuple(graph.nodes[index] for index in order))
        self._until = order.index(first[-1]) + 1 if first else None
        self._streamed: dict[tuple[int, int, int], Node] = {}
        self._shapes: dict[int, tuple[int, ...]] = {}  # these three are of the latest dry run
        self._sizes: dict[int, float] = {}
        self.failures: list[UnknownCostError] = []

    def described(self, is_open: bool) -> LayerGraph:
        """With `is_open`, the dry run made up the sides that the model leaves open."""
        graph = self._graph
        is_open &= any(None in graph.symbols[t].shape[1:-1] for t in graph.inputs)
        found = [described(graph, node, True) for node in graph.nodes]
        return LayerGraph(found, graph.inputs, graph.outputs, self._shapes, self._sizes, is_open, self._until)

    def largest_side(self, inputs: Any) -> float:
        """Of any image that the layers would make of these inputs, if they scale them as they did in the dry run."""

        def longest(shapes: Iterable[Sequence[int | None] | None]) -> float:
            sides = (side or math.inf for shape in shapes if shape and len(shape) > 3 for side in shape[1:-1])
            return max(sides, default=0)

        given, dry = map(tracing.shape_of, keras.tree.flatten(inputs)), map(self._shapes.get, self._graph.inputs)
        made = longest(self._shapes.values())
        return made * longest(given) / side if (side := longest(dry)) else made or math.inf

    def run(
        self, inputs: list[Any], runs: Sequence[Run], wrap: Callable[[Any], Any] | None, recorder: Recorder | None
    ) -> Any:
        graph, index, is_dry = self._graph, 0, bool(recorder and recorder.is_dry)
        values, tiled = dict(zip(graph.inputs, inputs, strict=True)), {run.start: run for run in runs if not is_dry}
        if is_dry:
            self._shapes, self._sizes, self.failures = {}, {}, []
            self._note(values)
        while index < len(graph.nodes):
            run = tiled.get(index)
            node, stop = (self._node_for(run), run.stop) if run else (graph.nodes[index], index + 1)
            is_closed = bool(run or node.is_entry)
            is_layer = isinstance(node.operation, keras.Layer) and not is_closed  # then its call adds its own name
            place = index, node.path[: -1 if is_layer else None], [] if is_closed else self._ends(index), is_closed
            with recorder.in_graph(*place) if recorder else contextlib.nullcontext():
                node = dataclasses.replace(node, operation=wrap(node.operation)) if wrap else node
                values |= self._note(self._tried(node, values)) if is_dry else node.run(values)
            # In eager mode the dictionary would keep every tensor alive.
            values, index = {t: x for t, x in values.items() if graph.last_use.get(t, -1) >= stop}, stop
        return keras.tree.pack_sequence_as(self._structure, [values[t] for t in graph.outputs])

    def _node_for(self, run: Run) -> Node:
        if (key := (run.start, run.stop, run.tile)) not in self._streamed:
            self._streamed[key] = Node((), Streamed(self._graph, run), None, run.inputs, (run.output,))
        return self._streamed[key]

    def _ends(self, index: int) -> list[Path]:
        """The nested models, and the operation that is no layer, whose calls end with this node."""
        node, following = self._graph.nodes[index], (*self._graph.nodes, None)[index + 1]
        longest = len(node.path) - isinstance(node.operation, keras.Layer)
        paths = [node.path[:depth] for depth in range(1, longest + 1)]
        return [path for path in paths if following is None or following.path[:-1][: len(path)] != path]

    def _tried(self, node: Node, values: Values) -> Values:
        """A layer may run only eagerly, or not at this size. The others can still be tiled."""
        try:
            return node.run(values)
        except Exception as error:  # a user's code may fail in any way
            self.failures.append(UnknownCostError(node.name, error))
        symbols = {t: self._graph.symbols[t] for t in node.outputs}
        return {t: ops.zeros(nominal(x.shape), x.dtype) for t, x in symbols.items()}

    def _note(self, values: Values) -> Values:
        for t, x in values.items():
            shape = tracing.shape_of(x)
            self._shapes[t] = nominal(self._graph.symbols[t].shape if shape is None else shape)
            self._sizes[t] = 0 if shape is None else bytes_of(x)
        return values


def _nodes_of(graph: Graph, name: str) -> list[int]:
    """Those of the first call of the layer or the nested model of this name."""
    found: list[int] = []
    for index, node in enumerate(graph.nodes):
        if any(is_named(node.path[:depth], name) for depth in range(1, len(node.path) + 1)):
            if found and (index > found[-1] + 1 or is_named(node.path, name)):
                break
            found.append(index)
    if not found:
        raise ValueError(f"Cannot stream as far as {name!r}: it is an input, or is inside another layer.")
    return found


def _dependency_order(graph: Graph, first: Sequence[int]) -> list[int]:
    """The nodes, depth first from `first` and then from the outputs, so that a side branch interrupts no chain."""
    makers = {t: index for index, node in enumerate(graph.nodes) for t in node.outputs}
    needs, depths, latest = list[list[int]](), list[int](), dict[Any, int]()
    for index, node in enumerate(graph.nodes):
        sources = [makers[t] for t in node.inputs if t in makers]
        depths.append(1 + max((depths[source] for source in sources), default=0))
        shared = _shared_state(graph, node)
        needs.append([*sorted(sources, key=lambda at: -depths[at]), *(latest[s] for s in shared if s in latest)])
        latest |= dict.fromkeys(shared, index)
    last = sorted((makers[t] for t in graph.outputs if t in makers), key=lambda at: -depths[at])
    order: dict[int, None] = {}
    stack = [*first, *last, *range(len(graph.nodes))][::-1]
    while stack:
        if missing := [at for at in needs[stack[-1]] if at not in order]:
            stack.append(missing[0])
        else:
            order.setdefault(stack.pop())
    return list(order)


def _shared_state(graph: Graph, node: Node) -> list[Any]:
    """Calls that have one of these in common stay in Keras's order."""
    layer = node.operation
    if not isinstance(layer, keras.Layer):
        return ["anything"] * bool(receptive_field.obstacle(graph, node))
    # Keras hands the `training` that one layer is called with on to all later ones.
    is_opaque = is_foreign(layer) or (keras_private.children(layer) and not node.is_entry)
    sets_training = is_opaque or node.call.arguments.kwargs.get("training") is not None
    uses_training = sets_training or "training" in inspect.signature(layer.call).parameters
    return [id(layer), *["training"] * bool(uses_training), *["anything"] * bool(receptive_field.obstacle(graph, node))]
