"""Putting another network's weights into one of ours, whose classes and input channels may differ."""

import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from zoo.backend.keras_private import sublayers
from zoo.blocks.classifier import HEAD, STEM

# For each layer's name, its arrays in Keras's order and layout.
LayerWeights = Mapping[str, Sequence[np.ndarray]]


def leaves(model: keras.Model) -> Iterator[keras.Layer]:
    """The innermost layers that have weights."""
    return (layer for layer in sublayers(model) if layer.weights and len(sublayers(layer)) == 1)


def transfer(model: keras.Model, weights: LayerWeights, source: str) -> None:
    """Set every layer by name. A head for another number of classes keeps its random start; nothing else may."""
    ours = {layer.name: layer for layer in leaves(model)}
    if spare := weights.keys() - ours.keys() - {HEAD}:
        raise ValueError(f"{source} is of another architecture: {model.name} has no layer for its {min(spare)!r}.")
    for name, layer in ours.items():
        values, wanted = list(weights.get(name, ())), [tuple(weight.shape) for weight in layer.weights]
        if name == STEM and values:
            values[0] = _for_channels(values[0], wanted[0][2])
        found = [value.shape for value in values]
        if found == wanted:
            layer.set_weights(values)
        elif name != HEAD:
            has = f"shapes {found}" if found else "nothing"
            raise ValueError(f"{source} does not fit {model.name}: it has {has} for {name!r}, which needs {wanted}.")


def _for_channels(kernel: np.ndarray, count: int) -> np.ndarray:
    """A first kernel for `count` channels that answers a gray image as the original does."""
    original = kernel.shape[2]
    if count == original:
        return kernel
    if count < original:
        return np.repeat(kernel.sum(axis=2, keepdims=True), count, axis=2) / count
    sources = np.arange(count) % original
    return np.tile(kernel, (1, 1, math.ceil(count / original), 1))[:, :, :count] / np.bincount(sources)[sources, None]
