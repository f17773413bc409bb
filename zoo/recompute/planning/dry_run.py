"""Tracing a model's code to learn what it costs. Nothing runs, and the model is left as it was."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from zoo.backend import keras_private, tracing

_MUTABLE = (random.Random, np.random.Generator, np.random.RandomState)


@contextlib.contextmanager
def of(operations: Iterable[Any]) -> Iterator[None]:
    """A context for training calls of these layers."""
    layers = [operation for operation in operations if isinstance(operation, keras.Layer)]
    with python_undone(layers), tracing.scratch_graph(), keras_private.CallState({"training": True}).restored():
        yield


@contextlib.contextmanager
def python_undone(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """The layers' Python may count or draw. Afterwards their attributes and the random generators are as they were."""
    attributes, generators = keras_private.Attributes(layers), (random.getstate(), np.random.get_state())
    lists = [(value, list(value)) for layer in attributes.layers for value in _public(layer, list).values()]
    dicts = [(value, dict(value)) for layer in attributes.layers for value in _public(layer, dict).values()]
    for layer in attributes.layers:
        vars(layer).update(copy.deepcopy(_public(layer, *_MUTABLE)))
    try:
        with keras_private.keeping_losses(*layers):
            yield
    finally:
        attributes.restore()
        for value, items in lists:
            list.__setitem__(value, slice(None), items)
        for value, pairs in dicts:
            for key in value.keys() - pairs.keys():
                del value[key]
            value.update(pairs)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _public(layer: keras.Layer, *types: type) -> dict[str, Any]:
    """Its attributes of these types, without Keras's own."""
    return {name: value for name, value in vars(layer).items() if isinstance(value, types) and name[0] != "_"}
