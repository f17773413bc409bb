"""A run of layers as one layer, which computes them tile by tile."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from zoo.backend import Size, keras_private, windows
from zoo.engine import norms, receptive_field
from zoo.engine.errors import NotReplayableError
from zoo.engine.graph import Graph, Node
from zoo.engine.grid import Axis, Grid
from zoo.engine.replay import Tensors
from zoo.engine.tiled import KEY, tiled
from zoo.engine.weights import Weights
from zoo.plan.layers import Layer, Run, why_whole


def described(graph: Graph, node: Node, training: bool | None) -> Layer:
    layer, obstacle = node.operation, receptive_field.obstacle(graph, node)
    if obstacle:
        return Layer(node.name, node.inputs, node.outputs, obstacle=obstacle, is_live=norms.is_live(layer, training))
    is_given_training = node.call.arguments.kwargs.get("training") is not None
    return Layer(
        node.name,
        node.inputs,
        node.outputs,
        fields=receptive_field.field_of(node, len(graph.symbols[node.outputs[0]].shape) - 2) or (),
        is_norm=norms.is_norm(layer),
        is_live=norms.is_live(layer, training),
        follows_training=isinstance(layer, keras.layers.BatchNormalization) and layer.trainable,
        sets_training=is_given_training and not isinstance(layer, keras.layers.Dropout),
        is_padding=receptive_field.is_padding(graph, node),
    )


class Streamed(keras.Layer):
    """It belongs to no model, and so is never saved. Every policy runs it in the same way."""

    def __init__(self, whole: Graph, run: Run) -> None:
        super().__init__(autocast=False, dtype=whole.symbols[run.output].dtype, name="streamed")
        self.graph = Graph(whole.nodes[run.start : run.stop], run.inputs, (run.output,), whole.symbols)
        self.run, self.built, self.supports_masking = run, True, True

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The output already carries the mask that the run's last layer gave it."""

    def call(self, *images: Any, training: bool | None = None) -> Any:
        graph, extents = self.graph, self.run.extents
        # A layer may have been frozen or unfrozen since the plan was made.
        run = dataclasses.replace(self.run, layers=[described(graph, node, training) for node in graph.nodes])
        if training and (reason := why_whole(run.layers)):
            raise NotReplayableError(f"Cannot stream {reason}.")
        inputs = dict(zip(graph.inputs, images, strict=True))
        if _reads_mask(graph, inputs):
            for node in graph.nodes:
                inputs.update(node.run(inputs))
            return inputs[graph.outputs[0]]
        sides = {t: windows.sizes(x)[1:-1] for t, x in inputs.items()}
        axes = []
        for at, own in enumerate(extents):
            length = functools.reduce(windows.least, (sides[t][at] // own.periods[t] for t in inputs))
            axes.append(Axis(length, own.periods_in(run.tile), own.before, own.after))
        periods: dict[Any, list[int]] = {t: [own.periods[t] for own in extents] for t in extents[0].periods}
        grid = Grid(axes, {**periods, KEY: periods[graph.outputs[0]]})
        shape = [windows.sizes(images[0])[0], *self._output_sides(sides), graph.symbols[graph.outputs[0]].shape[-1]]
        live = [
            norms.described(node.operation, _statistics(node), source, level, graph.symbols[source].shape[-1])
            for node, level in zip(graph.nodes, run.levels(), strict=True)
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
        graph, values = self.graph, dict(given)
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
        for node, layer in zip(self.graph.nodes, self.run.layers, strict=True):
            sources = node.inputs[-1:] if receptive_field.crops_to_second_input(node) else node.inputs
            # An open side may turn out to be 1, and be broadcast.
            source = [functools.reduce(windows.most, own) for own in zip(*map(sides.get, sources), strict=True)]
            pairs = zip(source, layer.fields, strict=True)
            made = sides[node.outputs[0]] = [(side * own.up + own.growth) // own.stride for side, own in pairs]
            if any(isinstance(side, int) and side < 1 for side in made):
                size = "×".join(map(str, next(iter(given.values()))))
                raise ValueError(f"An image of {size} is too small for {node.name!r}.")
        return sides[self.graph.outputs[0]]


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
