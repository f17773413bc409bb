"""A graph whose early layers are one node, which runs them tile by tile."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras

from zoo.backend import costs, windows
from zoo.recompute.engine import plan
from zoo.recompute.engine.composite import Composite, Cost, LayerPolicy
from zoo.recompute.engine.errors import NotReplayableError
from zoo.recompute.engine.graph import Graph, Node
from zoo.recompute.engine.sweep import Tensors
from zoo.recompute.engine.tiled import KEY, Axis, tiled
from zoo.recompute.engine.weights import Weights
from zoo.recompute.planning import cuts
from zoo.recompute.planning.cost_analysis import analyse
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.planning.policy import Policy
from zoo.recompute.step_spec.budget import Workload
from zoo.recompute.streaming import receptive_field
from zoo.recompute.streaming.receptive_field import Fields, ReceptiveField

# By default the overlap adds at most this share to a tile's side, and so about 60% to the streamed layers' work.
MAX_OVERLAP = 0.27


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The arguments of `stream`."""

    tile: int
    until: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.tile, bool) or not isinstance(self.tile, int) or self.tile < 1:
            raise ValueError(f"tile must be a whole number of pixels above 0, not {self.tile!r}.")


@dataclasses.dataclass(frozen=True)
class _End:
    """A place where streaming can stop: `nodes[:stop]` turn one image into one tensor."""

    stop: int
    fields: Fields
    density: float  # values in that tensor, for each pixel of the image
    saves: bool  # whether the tensors on the way to it are at least as large as it is

    @property
    def overlap(self) -> int:
        return max(own.before + own.after + 1 - own.stride for own in self.fields)


def streamed(graph: Graph, tiling: Tiling, policy: Policy) -> tuple[Graph, Policy]:
    """The graph with its streamed part as the first node, and the policy with that node for the names inside it."""
    end = _chosen_end(graph, tiling)
    inputs, outputs = tuple(graph.imports(0, end.stop)), tuple(graph.exports(0, end.stop))
    early = Graph(graph.nodes[: end.stop], inputs, outputs, graph.symbols)
    name = f"{early.nodes[0].name} to {early.nodes[-1].name}"
    weights = [weight for node in early.nodes for weight in node.weights]
    first = Node((name,), _Streamed(early, end, tiling.tile), None, inputs, outputs, weights=tuple(weights))
    shorter = dataclasses.replace(graph, nodes=(first, *graph.nodes[end.stop :]))
    if isinstance(policy, tuple):
        cuts.require_names(policy, cuts.ends_by_name(graph))
        later = cuts.ends_by_name(shorter)
        policy = (first.name, *(name for name in policy if name in later))
    return shorter, policy


class _Streamed(Composite):
    """It belongs to no model, and so is never saved. Every policy runs it in the same way."""

    def __init__(self, graph: Graph, end: _End, tile: int) -> None:
        output = graph.symbols[graph.outputs[0]]
        super().__init__(autocast=False, dtype=output.dtype, name="streamed")
        self.graph, self.end, self.tile, self.channels = graph, end, tile, output.shape[-1]
        self.action = f"stream in tiles of {tile}, which overlap by {end.overlap}"
        self.built = True

    def call(self, x: Any, training: bool | None = None, policy: LayerPolicy = False) -> Any:
        graph = self.graph
        for node in graph.nodes if training else ():
            if reason := receptive_field.obstacle(node):  # it was unfrozen since
                raise NotReplayableError(f"Cannot stream {node.name!r}: it {reason}.")

        def run(window: Tensors) -> Tensors:
            values = plan.run(graph, [plan.Keep(0, len(graph.nodes))], {graph.inputs[0]: window[KEY]})
            return {KEY: values[graph.outputs[0]]}

        layers = [node.operation for node in graph.nodes if isinstance(node.operation, keras.Layer)]
        return tiled(
            run,
            Weights(layers, graph.nodes[-1].name),
            x,
            self._axes(windows.sizes(x)),
            [self.channels],
            self.compute_dtype,
        )

    def costs(self, shape: tuple[int, ...]) -> tuple[float, dict[LayerPolicy, Cost]]:
        axes, count = self._axes(shape), len(self.graph.nodes)
        window = keras.KerasTensor((shape[0], *(axis.window for axis in axes), shape[3]))
        estimator = Estimator(self.graph, analyse(self.graph, Workload(window, 0, 0, 0, xla=False)))
        forward = estimator.work(0, count) * math.prod(axis.count for axis in axes)
        output = costs.bytes_of(keras.KerasTensor(self.compute_output_shape(shape), self.compute_dtype))
        cost = Cost(output, output + estimator.cost([plan.Keep(0, count)]).working, forward)
        return forward, {False: cost, "speed": cost, True: cost}

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (input_shape[0], *(axis.outputs for axis in self._axes(input_shape)), self.channels)

    def _axes(self, shape: Any) -> list[Axis]:
        axes = [
            Axis(length, (length + own.growth) // own.stride, self.tile, own.stride, own.before, own.after)
            for length, own in zip(shape[1:3], self.end.fields, strict=True)
        ]
        if any(isinstance(axis.outputs, int) and axis.outputs < 1 for axis in axes):
            raise ValueError(f"An image of {shape[1]}×{shape[2]} is too small for {self.graph.nodes[-1].name!r}.")
        return axes


def _chosen_end(graph: Graph, tiling: Tiling) -> _End:
    """Where streaming stops. By default, that is the smallest tensor that can be reached with a small overlap."""
    *ends, blocked = _ends(graph)
    found = [end for end in ends if isinstance(end, _End)]
    if tiling.until is not None:
        cuts.require_names([tiling.until], cuts.ends_by_name(graph))
        stop = min(cuts.after_names(graph, [tiling.until]))
        for end in found:
            if end.stop == stop:
                return end
        passed = any(end.stop > stop for end in found)
        cause = "other tensors are needed beside its output. Name the end of a block" if passed else blocked
        raise ValueError(f"Cannot stream as far as {tiling.until!r}: {cause}.")
    useful = [end for end in found if end.saves]
    if not useful:
        raise ValueError(f"Nothing can be streamed: {blocked}.")
    # A small tile still goes on until the image has been scaled down, or the kept tensor would be as large as any.
    shrunk = next((end for end in useful if end.fields[0].stride > 2), useful[0])
    narrow = [end for end in useful if end.overlap <= max(MAX_OVERLAP * tiling.tile, shrunk.overlap)]
    return min(reversed(narrow), key=lambda end: end.density)


def _ends(graph: Graph) -> Iterator[_End | str]:
    """Each place where streaming can stop, and last of all why it cannot go on."""
    image = graph.nodes[0].inputs[0]
    fields: dict[int, Fields] = {image: (ReceptiveField(), ReceptiveField())}
    passed = 0.0
    for stop, node in enumerate(graph.nodes, 1):
        tensors = [graph.symbols[t] for t in (*node.inputs, *node.outputs)]
        reason = receptive_field.obstacle(node)
        if not reason and (len(node.outputs) != 1 or any(len(x.shape) != 4 for x in tensors)):
            reason = "does not turn images into an image"
        if not reason and not set(node.inputs) <= fields.keys():
            reason = "uses another of the model's inputs"
        merged = None if reason else _merged([fields[t] for t in node.inputs])
        own = receptive_field.field_of(node)
        if merged is None or own is None:
            yield f"{node.name!r} {reason or 'joins tensors of different scales'}"
            return
        down, across = fields[node.outputs[0]] = merged[0].then(own[0]), merged[1].then(own[1])
        density = tensors[-1].shape[-1] / (down.stride * across.stride)
        if graph.exports(0, stop) == list(node.outputs):
            yield _End(stop, (down, across), density, saves=passed >= density)
        passed += 0 if node.is_entry else density
    yield "the model's layers keep nothing that tiles would save"


def _merged(branches: list[Fields]) -> Fields | None:
    """The receptive field of a merge of these branches. None if they differ in size, and so would be broadcast."""
    merged = []
    for axis in zip(*branches, strict=True):
        if len({(own.stride, own.growth) for own in axis}) > 1:
            return None
        before, after = max(own.before for own in axis), max(own.after for own in axis)
        merged.append(dataclasses.replace(axis[0], before=before, after=after))
    return merged[0], merged[1]
