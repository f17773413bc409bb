"""A model as a flat list of layer calls and the numbered tensors between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from zoo.backend import keras_private, keras_views

Values = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Node:
    """One call of a layer, or of a bare `keras.ops` operation."""

    path: tuple[str, ...]  # the names of the nested models around it, then its own
    operation: Any
    call: Any  # Keras's record of the call's arguments; None if they are just the inputs
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    is_entry: bool = False  # into a nested model: it returns its inputs, cast as that model would
    weights: tuple[keras.Variable, ...] = ()  # the trainable ones

    @property
    def name(self) -> str:
        return "/".join(self.path)

    def run(self, values: Values, **options: Any) -> Values:
        if self.call is None:
            return {self.outputs[0]: self.operation(*(values[t] for t in self.inputs), **options)}
        given = {id(symbol): values[i] for symbol, i in zip(self.call.input_tensors, self.inputs, strict=True)}
        args, kwargs = self.call.arguments.fill_in(given)
        results = keras.tree.flatten(self.operation(*args, **{**kwargs, **options}))
        return dict(zip(self.outputs, results, strict=False))


@dataclasses.dataclass(frozen=True)
class Graph:
    """The nodes are in Keras's order, which fixes the order of random draws and of updates to shared state.

    A segment is a range of that order. It can end anywhere: its boundary is every tensor that is needed later.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    symbols: tuple[keras.KerasTensor, ...] = ()  # by tensor number, in a graph of layers

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """For each tensor that is used, the index of the last node that needs it; past the end for an output."""
        uses = {tensor: index for index, node in enumerate(self.nodes) for tensor in node.inputs}
        return uses | dict.fromkeys(self.outputs, len(self.nodes))

    def wrapped(self, wrap: Callable[[Any], Any]) -> "Graph":
        nodes = (dataclasses.replace(node, operation=wrap(node.operation)) for node in self.nodes)
        return dataclasses.replace(self, nodes=tuple(nodes))

    def imports(self, start: int, stop: int) -> list[int]:
        """The earlier tensors that `nodes[start:stop]` use."""
        nodes = self.nodes[start:stop]
        return sorted({t for node in nodes for t in node.inputs} - {t for node in nodes for t in node.outputs})

    def exports(self, start: int, stop: int) -> list[int]:
        """The tensors that `nodes[start:stop]` make for later use."""
        return [t for node in self.nodes[start:stop] for t in node.outputs if self.last_use.get(t, -1) >= stop]


def graph_of(model: keras.Model) -> Graph:
    """The graph of a Functional or built Sequential model, with the models nested in it opened up."""
    nodes: list[Node] = []
    symbols: list[keras.KerasTensor] = []

    def number(new: Sequence[keras.KerasTensor]) -> tuple[int, ...]:
        symbols.extend(new)
        return tuple(range(len(symbols) - len(new), len(symbols)))

    def add(functional: Any, inputs: tuple[int, ...], path: tuple[str, ...]) -> tuple[int, ...]:
        numbers = {id(symbol): i for symbol, i in zip(functional.inputs, inputs, strict=True)}
        for call in keras_private.nodes_in_order(functional):
            operation, name = call.operation, (*path, call.operation.name)
            used = tuple(numbers[id(symbol)] for symbol in call.input_tensors)
            if _can_open(operation):
                # This node does what calling the nested model does before its first layer, and returns the inputs.
                inner = keras_private.functional_of(operation)
                entered = number(inner.inputs)
                nodes.append(Node(name, keras_views.entry_of(operation), call, used, entered, is_entry=True))
                made = add(inner, entered, name)
            else:
                made = number(call.outputs)
                weights = tuple(getattr(operation, "trainable_weights", ()))
                nodes.append(Node(name, operation, call, used, made, weights=weights))
            numbers.update(zip(map(id, call.outputs), made, strict=True))
        return tuple(numbers[id(symbol)] for symbol in functional.outputs)

    functional = keras_private.functional_of(model)
    inputs = number(functional.inputs)
    outputs = add(functional, inputs, ())
    return Graph(tuple(nodes), inputs, outputs, tuple(symbols))


def _can_open(operation: Any) -> bool:
    """Whether it is a model that does nothing but run its graph."""
    return (
        keras_private.functional_of(operation) is not None
        and type(operation).call in (keras_private.Functional.call, keras.Sequential.call)
        and operation.activity_regularizer is None
        and getattr(getattr(operation, "_applied", None), "tiling", None) is None  # opening it would undo `stream`
    )


def is_foreign(operation: Any) -> bool:
    """Whether calling it runs code that is neither Keras's nor ours."""
    if isinstance(operation, keras.layers.Lambda):
        return True
    code = [type(operation), getattr(operation, "activation", None)]
    return any(callable(c) and not str(getattr(c, "__module__", "")).startswith(("keras.", "zoo.")) for c in code)
