"""How far each layer looks around a position of an image or a volume, if it can be run on a part of one at all."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from zoo.backend import keras_private
from zoo.engine import norms
from zoo.engine.composite import Composite
from zoo.engine.graph import Graph, Node, is_foreign
from zoo.plan.layers import ReceptiveField

_ACTIVATION_LAYERS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU)
_POINTWISE = (
    *(*_ACTIVATION_LAYERS, layers.Identity, layers.Rescaling, layers.Dense),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum, layers.Dropout),
)
_ALONG_AN_AXIS = (
    *(layers.BatchNormalization, layers.GroupNormalization, layers.LayerNormalization, layers.Normalization),
    *(layers.Concatenate, layers.Softmax),
)
_ARITHMETIC = {
    *("Add", "Subtract", "Multiply", "TrueDivide", "Divide", "Cast"),
    *("Relu", "Relu6", "LeakyRelu", "Sigmoid", "Silu", "Gelu", "Tanh"),
}
# Activations that treat each position apart, and whose results do not jump.
_ACTIVATIONS = [
    getattr(module, name)
    for module in (keras.activations, keras.ops)
    for name in (
        *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "hard_silu", "glu"),
        *("sigmoid", "hard_sigmoid", "log_sigmoid", "tanh", "hard_tanh", "softplus", "softsign", "squareplus"),
        *("exponential", "soft_shrink", "tanh_shrink", "sparse_plus", "sparse_sigmoid", "softmax", "log_softmax"),
    )
    if hasattr(module, name)
]
_CONVOLUTIONS = (layers.Conv2D, layers.Conv3D, layers.DepthwiseConv2D, layers.SeparableConv2D)
_POOLS = (layers.MaxPooling2D, layers.AveragePooling2D, layers.MaxPooling3D, layers.AveragePooling3D)


Fields = Sequence[ReceptiveField]  # for each axis


def obstacle(graph: Graph, node: Node) -> str | None:
    """Why the node cannot run on a part of an image, as a phrase about it. Freezing a layer can change the answer."""
    operation, shapes = node.operation, [graph.symbols[t].shape for t in (*node.inputs, *node.outputs)]
    parts = keras_private.sublayers(operation) if isinstance(operation, Composite) else [operation]
    for layer in () if node.is_entry else parts:
        is_live = isinstance(layer, layers.BatchNormalization) and layer.trainable
        if is_live and (layer is not operation or getattr(layer, "renorm", False)):
            return "has a batch norm that tiles cannot serve, unless it is frozen with `trainable = False`"
        if isinstance(layer, layers.Dropout) and layer.rate:
            return "draws a random mask for the whole image"
        if getattr(layer, "activity_regularizer", None):
            return "adds a loss over the whole image"
    if len(node.outputs) != 1 or {len(shape) for shape in shapes} not in ({4}, {5}):
        return "does not turn images or volumes into another one"
    if any(keras_private.get_keras_mask(graph.symbols[t]) is not None for t in (*node.inputs, *node.outputs)):
        return "carries a mask"
    if len({shape[0] == 1 for shape in shapes}) > 1:
        return "spreads one example over the batch"
    if any(shape[1:-1].count(1) > shapes[-1][1:-1].count(1) for shape in shapes) and len(shapes) > 2:
        return "spreads one value over the whole image"
    return (
        None if field_of(node, len(shapes[0]) - 2) else "needs the whole image, or is not known to work on a part of it"
    )


def field_of(node: Node, axes: int) -> Fields | None:
    """None for a node that is not known to treat all positions alike."""
    operation: Any = node.operation
    if node.is_entry:
        return [ReceptiveField()] * axes
    if not _is_as_known(operation, axes) or (norms.is_norm(operation) and node.inputs[1:]):  # the second is a mask
        return None
    if isinstance(operation, Composite):
        radius = operation.radius
        return None if radius is None else [ReceptiveField(1, radius, radius)] * axes
    if isinstance(operation, (*_CONVOLUTIONS, layers.Conv2DTranspose, layers.Conv3DTranspose)):
        pairs = zip(operation.kernel_size, operation.dilation_rate, strict=True)
        kind = _sliding if isinstance(operation, _CONVOLUTIONS) else _transposed
        found = zip([(size - 1) * rate + 1 for size, rate in pairs], operation.strides, strict=True)
        return None if getattr(operation, "output_padding", None) else [kind(*own, operation.padding) for own in found]
    if isinstance(operation, _POOLS):
        return [_sliding(*pair, operation.padding) for pair in zip(operation.pool_size, operation.strides, strict=True)]
    if isinstance(operation, layers.UpSampling2D | layers.UpSampling3D):
        reach = {"nearest": 0, "bilinear": 1}.get(getattr(operation, "interpolation", "nearest"))
        return None if reach is None else [ReceptiveField(1, reach * up, reach * up, 0, up) for up in operation.size]
    if isinstance(operation, layers.Cropping2D | layers.Cropping3D):
        return [ReceptiveField(1, 0, first + last, -first - last) for first, last in operation.cropping]
    if margins := _padding(node, axes):
        return margins
    return [ReceptiveField()] * axes if _is_pointwise(node, axes) else None


def is_padding(graph: Graph, node: Node) -> bool:
    return not node.is_entry and _padding(node, len(graph.symbols[node.outputs[0]].shape) - 2) is not None


def _is_as_known(operation: Any, axes: int) -> bool:
    """Whether it does what its class is known for, with no option that could look further or make a result jump."""
    if is_foreign(operation) or getattr(operation, "data_format", "channels_last") != "channels_last":
        return False
    if getattr(operation, "quantization_mode", None) or getattr(operation, "threshold", 0):
        return False
    activation = getattr(operation, "activation", None)
    if not isinstance(activation, keras.Layer):
        return activation is None or activation in _ACTIVATIONS
    is_pointwise = isinstance(activation, _ACTIVATION_LAYERS) or (
        isinstance(activation, layers.Softmax) and _is_along_channels(activation, axes)
    )
    return is_pointwise and not activation.activity_regularizer and _is_as_known(activation, axes)


def _is_along_channels(operation: Any, axes: int) -> bool:
    return all(axis in (-1, axes + 1) for axis in keras.tree.flatten(operation.axis))


def _sliding(size: int, stride: int, padding: str) -> ReceptiveField:
    if padding == "valid":
        return ReceptiveField(stride, 0, size - 1, stride - size)
    # With a stride, how much of the padding comes first depends on the length.
    return ReceptiveField(stride, (size - 1) // 2, size - 1 - max(size - stride, 0) // 2, stride - 1)


def _transposed(size: int, stride: int, padding: str) -> ReceptiveField:
    spill = max(size - stride, 0)
    return (
        ReceptiveField(1, spill, 0, spill, stride) if padding == "valid" else ReceptiveField(1, spill, spill, 0, stride)
    )


def _padding(node: Node, axes: int) -> Fields | None:
    operation: Any = node.operation
    if isinstance(operation, layers.ZeroPadding2D | layers.ZeroPadding3D):
        return [ReceptiveField(1, first, -first, first + last) for first, last in operation.padding]
    if getattr(operation, "streams_as", None) == "reflection":
        widths = [(operation.size, operation.size)] * axes
    elif type(operation).__name__ == "Pad" and operation.mode != "wrap" and len(node.inputs) == 1:
        if len(operation.pad_width) != axes + 2 or any((*operation.pad_width[0], *operation.pad_width[-1])):
            return None
        widths = operation.pad_width[1:-1]
    else:
        return None
    return [ReceptiveField(1, first, -first, first + last, mirror=max(first, last)) for first, last in widths]


def _is_pointwise(node: Node, axes: int) -> bool:
    """A norm counts, since each tile gets the whole image's statistics."""
    operation = node.operation
    if isinstance(operation, _ALONG_AN_AXIS) or type(operation).__name__ == "Concatenate":
        return _is_along_channels(operation, axes)
    if isinstance(operation, layers.Rescaling):
        constants = [operation.scale, operation.offset]
    elif isinstance(operation, keras.Layer):
        return isinstance(operation, _POINTWISE) or norms.is_norm(operation) or crops_to_second_input(node)
    elif type(operation).__name__ in _ARITHMETIC:
        arguments = (*node.call.arguments.args, *node.call.arguments.kwargs.values())
        constants = [x for x in arguments if not isinstance(x, keras.KerasTensor)]
    else:
        return False
    return all(keras.ops.ndim(x) <= 1 for x in constants)  # one value for each channel, at most


def crops_to_second_input(node: Node) -> bool:
    return getattr(node.operation, "streams_as", None) == "crop"
