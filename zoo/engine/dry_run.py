"""Tracing a model's code to learn what it costs. Nothing runs, and the model is left as it was."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from zoo.backend import keras_private, segments, tracing
from zoo.backend.interface import Recording
from zoo.plan.trace import Operation, nominal

_T = TypeVar("_T")
_MUTABLE = (random.Random, np.random.Generator, np.random.RandomState)


def of(model: keras.Layer, code: Callable[[Any], _T], inputs: Any) -> _T:
    """`code` as a training call, on tensors like `inputs`, which are KerasTensors. Open sizes are nominal."""
    sized = keras.tree.map_structure(_sized, inputs)
    with python_undone([model]), keras_private.CallState({"training": True}).restored():
        return tracing.dry_run(code, sized)


def _sized(x: Any) -> Any:
    return keras.KerasTensor(nominal(x.shape), x.dtype) if isinstance(x, keras.KerasTensor) else None


def operations_of(function: Callable[..., Any], *inputs: Any) -> list[Operation]:
    found: list[Operation] = []

    def note(recording: Recording, _: Any) -> tuple[()]:
        found.extend(recording.operations)
        return ()

    tracing.dry_run(lambda tensors: segments.record(lambda _: function(*tensors), note), list(inputs))
    return found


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
