"""How far each layer looks around a position of an image, if it can be run on a part of the image at all."""

import dataclasses
from typing import Any

import keras
from keras import layers

from zoo.backend import keras_private
from zoo.recompute.engine.composite import Composite
from zoo.recompute.engine.graph import Node, is_foreign

_POINTWISE = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Identity, layers.Rescaling, layers.Dense),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum),
)
_ALONG_AN_AXIS = (
    *(layers.BatchNormalization, layers.LayerNormalization, layers.Normalization, layers.Concatenate, layers.Softmax),
)
_ARITHMETIC = {
    "Add",
    "Subtract",
    "Multiply",
    "TrueDivide",
    "Divide",
    "Cast",
    "Relu",
    "Relu6",
    "Sigmoid",
    "Silu",
    "Gelu",
}
_CONVOLUTIONS = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D)
_POOLS = (layers.MaxPooling2D, layers.AveragePooling2D)


@dataclasses.dataclass(frozen=True)
class ReceptiveField:
    """Along one axis, output `j` depends on the inputs from `j * stride - before` to `j * stride + after`.

    An input of length `n` gives `(n + growth) // stride` outputs.
    """

    stride: int = 1
    before: int = 0
    after: int = 0
    growth: int = 0

    def then(self, later: "ReceptiveField") -> "ReceptiveField":
        return ReceptiveField(
            self.stride * later.stride,
            self.before + later.before * self.stride,
            self.after + later.after * self.stride,
            self.growth + later.growth * self.stride,
        )


Fields = tuple[ReceptiveField, ReceptiveField]  # down and across


def obstacle(node: Node) -> str | None:
    """Why the node cannot run on a part of an image, as a phrase about it. Freezing a layer can change the answer."""
    operation = node.operation
    if node.is_entry:
        return None
    parts = keras_private.sublayers(operation) if isinstance(operation, Composite) else [operation]
    for layer in parts:
        if isinstance(layer, layers.BatchNormalization) and layer.trainable:
            return "normalises by the whole image's statistics, unless it is frozen with `trainable = False`"
        if isinstance(layer, layers.Dropout) and layer.rate:
            return "draws a random mask for the whole image"
        if getattr(layer, "activity_regularizer", None):
            return "adds a loss over the whole image"
    return None if field_of(node) else "needs the whole image, or is not known to work on a part of it"


def field_of(node: Node) -> Fields | None:
    """None for a node that is not known to treat all positions alike."""
    operation: Any = node.operation
    if node.is_entry:
        return ReceptiveField(), ReceptiveField()
    if isinstance(operation, Composite):
        radius = operation.radius
        return None if radius is None else (ReceptiveField(1, radius, radius),) * 2
    if is_foreign(operation) or getattr(operation, "data_format", "channels_last") != "channels_last":
        return None
    if isinstance(operation, _CONVOLUTIONS):
        sizes = [
            (size - 1) * rate + 1 for size, rate in zip(operation.kernel_size, operation.dilation_rate, strict=True)
        ]
        return _sliding(sizes[0], operation.strides[0], operation.padding), _sliding(
            sizes[1], operation.strides[1], operation.padding
        )
    if isinstance(operation, _POOLS):
        down, across = (
            _sliding(*pair, operation.padding) for pair in zip(operation.pool_size, operation.strides, strict=True)
        )
        return down, across
    if isinstance(operation, layers.ZeroPadding2D):
        down, across = (ReceptiveField(1, first, -first, first + last) for first, last in operation.padding)
        return down, across
    return (ReceptiveField(), ReceptiveField()) if _is_pointwise(node) else None


def _sliding(size: int, stride: int, padding: str) -> ReceptiveField:
    if padding == "valid":
        return ReceptiveField(stride, 0, size - 1, stride - size)
    # With a stride, how much of the padding comes first depends on the length.
    return ReceptiveField(stride, (size - 1) // 2, size - 1 - max(size - stride, 0) // 2, stride - 1)


def _is_pointwise(node: Node) -> bool:
    operation = node.operation
    if isinstance(operation, _ALONG_AN_AXIS):
        return all(axis in (-1, 3) for axis in keras.tree.flatten(operation.axis))
    if isinstance(operation, layers.Rescaling):
        constants = [operation.scale, operation.offset]
    elif isinstance(operation, keras.Layer):
        return isinstance(operation, (*_POINTWISE, layers.Dropout))
    elif type(operation).__name__ in _ARITHMETIC:
        arguments = (*node.call.arguments.args, *node.call.arguments.kwargs.values())
        constants = [x for x in arguments if not isinstance(x, keras.KerasTensor)]
    else:
        return False
    return all(keras.ops.ndim(x) <= 1 for x in constants)  # one value for each channel, at most
