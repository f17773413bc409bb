"""A model as a flat list of layer calls and the numbered tensors between them."""

import dataclasses
import functools
from collections.abc import Sequence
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

    @property
    def name(self) -> str:
        return "/".join(self.path)

    def run(self, values: Values) -> Values:
        if self.call is None:
            return {self.outputs[0]: self.operation(*(values[t] for t in self.inputs))}
        given = {id(symbol): values[i] for symbol, i in zip(self.call.input_tensors, self.inputs, strict=True)}
        args, kwargs = self.call.arguments.fill_in(given)
        results = keras.tree.flatten(self.operation(*args, **kwargs))
        return dict(zip(self.outputs, results, strict=False))


@dataclasses.dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    symbols: tuple[keras.KerasTensor, ...]  # by tensor number

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """For each tensor that is used, the index of the last node that needs it; past the end for an output."""
        uses = {tensor: index for index, node in enumerate(self.nodes) for tensor in node.inputs}
        return uses | dict.fromkeys(self.outputs, len(self.nodes))


def graph_of(model: keras.Model) -> Graph:
    """The graph of a Functional or built Sequential model, with the models nested in it opened up, in Keras's order."""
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
                nodes.append(Node(name, operation, call, used, made))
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
