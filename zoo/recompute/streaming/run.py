"""A run of consecutive layers that turns some images into one, and the layer that computes it in tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import keras

from zoo.backend import Size, keras_private, windows
from zoo.recompute.engine.errors import NotReplayableError
from zoo.recompute.engine.graph import Graph, Node
from zoo.recompute.engine.grid import Axis, Grid
from zoo.recompute.engine.sweep import Tensors
from zoo.recompute.engine.tiled import KEY, tiled
from zoo.recompute.engine.weights import Weights
from zoo.recompute.streaming import norms, receptive_field
from zoo.recompute.streaming.receptive_field import Fields


@dataclasses.dataclass(frozen=True)
class Extent:
    """A run along one axis. See `grid.py` for what a period is."""

    periods: Mapping[int, int]  # each tensor's positions in a period
    before: int  # the periods that a window needs on each side of its tile
    after: int

    @property
    def finest(self) -> int:
        return max(self.periods.values())

    def axis(self, length: Size, tile: int) -> Axis:
        """`length` is in periods, and `tile` in positions of the finest tensor."""
        return Axis(length, max(tile // self.finest, 1), self.before, self.after)


@dataclasses.dataclass(frozen=True)
class Run:
    start: int
    stop: int
    graph: Graph  # of just its nodes
    fields: Sequence[Fields]  # of each node
    extents: Sequence[Extent]  # along each axis

    @classmethod
    def of(cls, whole: Graph, start: int, stop: int) -> "Run | str":
        """`nodes[start:stop]`, none of which has an obstacle; or why they cannot be tiled together."""
        inputs, outputs = tuple(whole.imports(start, stop)), tuple(whole.exports(start, stop))
        graph = Graph(whole.nodes[start:stop], inputs, outputs, whole.symbols)
        if len(graph.outputs) != 1:
            return "other tensors are needed beside its output. Name the end of a block"
        if reason := _training_is_unclear(graph):
            return reason
        count = len(whole.symbols[graph.outputs[0]].shape) - 2
        fields = [receptive_field.field_of(node, count) or () for node in graph.nodes]
        extents = [_extent(graph, [own[axis] for own in fields]) for axis in range(count)]
        if None in extents:
            return "it joins tensors of different scales"
        return cls(start, stop, graph, fields, [extent for extent in extents if extent])

    @property
    def name(self) -> str:
        return " to ".join(dict.fromkeys([self.graph.nodes[0].name, self.graph.nodes[-1].name]))

    @property
    def overlap(self) -> int:
        return max((own.before + own.after) * own.finest for own in self.extents)

    def levels(self, training: bool | None) -> list[int]:
        """For each node, how many live norms lie after each other on the way to its inputs."""
        depth, levels = dict.fromkeys(self.graph.inputs, 0), list[int]()
        for node in self.graph.nodes:
            levels.append(max(depth[t] for t in node.inputs))
            depth[node.outputs[0]] = levels[-1] + norms.is_live(node.operation, training)
        return levels


class Streamed(keras.Layer):
    """It belongs to no model, and so is never saved. Every policy runs it in the same way."""

    def __init__(self, run: Run, tile: int) -> None:
        super().__init__(autocast=False, dtype=run.graph.symbols[run.graph.outputs[0]].dtype, name="streamed")
        self.run, self.tile, self.built = run, tile, True
        self.supports_masking = True
        self.action = f"stream in tiles of {tile}, which overlap by {run.overlap}"

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The output already carries the mask that the run's last layer gave it."""

    def call(self, *images: Any, training: bool | None = None, policy: Any = False) -> Any:
        graph, extents = self.run.graph, self.run.extents
        if training:  # a layer may have been unfrozen since
            reasons = [f"{n.name!r}: it {why}" for n in graph.nodes if (why := receptive_field.obstacle(graph, n))]
            if reason := next(iter(reasons), None) or _training_is_unclear(graph):
                raise NotReplayableError(f"Cannot stream {reason}.")
        inputs = dict(zip(graph.inputs, images, strict=True))
        if _reads_mask(graph, inputs):
            for node in graph.nodes:
                inputs.update(node.run(inputs))
            return inputs[graph.outputs[0]]
        sides = {t: windows.sizes(x)[1:-1] for t, x in inputs.items()}
        axes = [
            own.axis(functools.reduce(windows.least, (sides[t][at] // own.periods[t] for t in inputs)), self.tile)
            for at, own in enumerate(extents)
        ]
        periods: dict[Any, list[int]] = {t: [own.periods[t] for own in extents] for t in extents[0].periods}
        grid = Grid(axes, {**periods, KEY: periods[graph.outputs[0]]})
        shape = [windows.sizes(images[0])[0], *self._output_sides(sides), graph.symbols[graph.outputs[0]].shape[-1]]
        live = [
            norms.described(node.operation, _statistics(node), source, level, graph.symbols[source].shape[-1])
            for node, level in zip(graph.nodes, self.run.levels(training), strict=True)
            for source in node.inputs[: norms.is_live(node.operation, training)]
        ]
        layers = [node.operation for node in graph.nodes if isinstance(node.operation, keras.Layer)]
        activation: list[Callable[[Any], Any]] = []
        step = functools.partial(self._on_window, training, activation)
        output = tiled(step, Weights(layers, graph.nodes[-1].name), inputs, grid, shape, self.compute_dtype, norms=live)
        return activation[0](output) if activation else output

    def _on_window(self, training: bool | None, activation: list[Callable[[Any], Any]], given: Tensors) -> Tensors:
        """Every tensor that can be computed with the statistics that are given.

        Keras's cross-entropies look for the logits behind a sigmoid or a softmax. So if the run ends in one, the tiles
        give the logits, and that function is left in `activation` for the whole of them.
        """
        graph, values = self.run.graph, dict(given)
        for node in (node for node in graph.nodes if values.keys() >= set(node.inputs)):
            if not norms.is_live(node.operation, training):
                values.update(node.run(values))
            elif _statistics(node) in values:
                values[node.outputs[0]] = norms.applied(
                    node.operation, values[node.inputs[0]], values[_statistics(node)]
                )
        output = values.get(graph.outputs[0])
        if (logits := keras_private.logits_behind(output)) is None:
            return {**values, KEY: output}
        maker = next(node for node in graph.nodes if values[node.outputs[0]] is output)
        activation[:] = [keras.ops.softmax if _is_softmax(maker.operation) else keras.ops.sigmoid]
        return {**values, KEY: logits}

    def _output_sides(self, given: Mapping[int, list[Size]]) -> list[Size]:
        sides = dict(given)
        for node, fields in zip(self.run.graph.nodes, self.run.fields, strict=True):
            sources = node.inputs[-1:] if receptive_field.crops_to_second_input(node) else node.inputs
            # An open side may turn out to be 1, and be broadcast.
            source = [functools.reduce(windows.most, own) for own in zip(*map(sides.get, sources), strict=True)]
            pairs = zip(source, fields, strict=True)
            made = sides[node.outputs[0]] = [(side * own.up + own.growth) // own.stride for side, own in pairs]
            if any(isinstance(side, int) and side < 1 for side in made):
                size = "×".join(map(str, next(iter(given.values()))))
                raise ValueError(f"An image of {size} is too small for {node.name!r}.")
        return sides[self.run.graph.outputs[0]]


def _reads_mask(graph: Graph, inputs: Tensors) -> bool:
    """Whether a caller's mask reaches a layer that takes masks. Tiles would lose it, so the run is then left whole."""
    masked = {t for t, x in inputs.items() if keras_private.get_keras_mask(x) is not None}
    users = (node for node in graph.nodes if not masked.isdisjoint(node.inputs))
    return any(node.is_entry or getattr(node.operation, "supports_masking", False) for node in users)


def _is_softmax(operation: Any) -> bool:
    while hasattr(operation, "activation"):
        operation = operation.activation
    return isinstance(operation, keras.layers.Softmax) or getattr(operation, "__name__", None) == "softmax"


def _statistics(node: Node) -> tuple[str, int]:
    return "statistics", node.outputs[0]


def _training_is_unclear(graph: Graph) -> str | None:
    """We must know which norms are live before any layer runs."""
    layers = (node.operation for node in graph.nodes)
    if any(isinstance(layer, keras.layers.BatchNormalization) and layer.trainable for layer in layers):
        for node in graph.nodes:
            if node.call.arguments.kwargs.get("training") is not None and not isinstance(
                node.operation, keras.layers.Dropout
            ):
                return f"{node.name!r}: it is called with its own `training`, beside a batch norm that is not frozen"
    return None


def _extent(graph: Graph, fields: Sequence[receptive_field.ReceptiveField]) -> Extent | None:
    """None if two ways through the run scale a tensor differently, or if one leads nowhere."""
    rates = {graph.outputs[0]: Fraction(1)}  # positions for each of the output's
    for node, own in reversed(list(zip(graph.nodes, fields, strict=True))):
        if node.outputs[0] not in rates:
            return None
        rate = rates[node.outputs[0]] * own.stride / own.up
        if any(rates.setdefault(t, rate) != rate for t in node.inputs):
            return None
    period = math.lcm(*(rate.denominator for rate in rates.values()))
    periods = {t: int(rate * period) for t, rate in rates.items()}
    # In a window's result, how many positions are wrong at the start, and wrong or missing before its last period ends.
    wrong = dict.fromkeys(graph.inputs, (0, 0))
    for node, own in zip(graph.nodes, fields, strict=True):
        first, last = (max(wrong[t][side] for t in node.inputs) * own.up for side in (0, 1))
        first, last = first + own.before, last + own.after + 1 - own.stride
        wrong[node.outputs[0]] = -(-first // own.stride), -(-last // own.stride)
    needed = [graph.outputs[0], *(node.inputs[0] for node in graph.nodes if norms.is_norm(node.operation))]
    before, after = (max(0, *(-(-wrong[t][side] // periods[t]) for t in needed)) for side in (0, 1))
    for node, own in zip(graph.nodes, fields, strict=True):
        if own.mirror:  # even a window around a tile of one period must be right for as far as a mirror reads
            least = sum(max(side, 0) for side in wrong[node.inputs[0]]) + own.mirror + 1
            after = max(after, -(-least // periods[node.inputs[0]]) - before - 1)
    return Extent(periods, before, after)
