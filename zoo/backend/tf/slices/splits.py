"""The ways to run each operation of a finished graph on slices. To the rules for rows, this adds gradients and sums.

The operations are twins (`inference.py`), whose shapes are all known.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from zoo.backend.tf.rows import axes, philox
from zoo.plan.slices.step import Combine, Split, reshaped

# The input that holds the shape of the result, or the number of its copies.
SHAPE_INPUT = {
    **axes.SHAPE_INPUT,
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"), 0),
    **{"AvgPoolGrad": 0, "AvgPool3DGrad": 0, "StridedSliceGrad": 0, "Slice": 2, "Tile": 1},
}
ELEMENTWISE = (axes.ELEMENTWISE - {"MatrixBandPart"}) | {
    *("Relu6", "Selu", "Erfc", "Erfinv", "Tan", "Asin", "Acos", "Atan", "Atan2", "Sinh", "Cosh", "Asinh", "Atanh"),
    *("Div", "Inv", "Rint", "Mod", "Lgamma", "Digamma", "BitwiseXor", "Invert", "Snapshot", "PreventGradient"),
    *(f"{name}Grad" for name in ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus")),
    *(f"{name}Grad" for name in ("Softsign", "Sqrt", "Rsqrt", "Reciprocal")),
}
UPDATE = "XlaDynamicUpdateSlice"  # the gradient of a slice under XLA
_COMBINED = {"Mean": Combine.MEAN, "Any": Combine.ANY, "All": Combine.ALL}
_SUMS = {"Sum", *_COMBINED, *axes.PRODUCTS}
# These treat the examples apart, and have them along the first axis of the inputs with these numbers.
_ON_IMAGES = {
    r"Conv[23]D|DepthwiseConv2dNative|(Max|Avg)Pool(3D)?|Resize\w+(?<!Grad)|ResizeNearestNeighborGrad|LRN": (0,),
    r"DepthToSpace|SpaceToDepth|Extract(Image|Volume)Patches": (0,),
    r"(Conv[23]D|DepthwiseConv2dNative)BackpropInput(V2)?": (2,),
    r"AvgPool(3D)?Grad": (1,),
    r"Resize(Bilinear|Bicubic)Grad": (0, 1),
    r"MaxPool(3D)?Grad|LRNGrad": (0, 1, 2),
}
_Axes = tuple[Sequence[int | None], Sequence[int | None] | int | None]  # of the first inputs, and of the outputs


def of(op: tf.Operation) -> list[Split]:
    if any(x.shape.rank is None for x in (*op.inputs, *op.outputs)):
        return []
    rule = _elementwise if op.type in ELEMENTWISE else _RULES.get(op.type)
    found = [*_on_images(op), *(rule(op) if rule else _of_signature(op))]
    return [
        Split(
            (*inputs, *[None] * (len(op.inputs) - len(inputs))),
            tuple(outputs) if isinstance(outputs, Sequence) else (outputs,) * len(op.outputs),
            _COMBINED.get(op.type, Combine.SUM),
        )
        for inputs, outputs in found
    ]


def _constant(x: tf.Tensor) -> Any:
    value = tf.get_static_value(x)
    return None if value is None else np.asarray(value).tolist()


def _of_signature(op: tf.Operation) -> Iterator[_Axes]:
    if (found := axes.signature(op)) is None or found.index is not None:
        return
    labels = {label: None for each in (*found.inputs, found.output) for label in each if label is not None}
    for label in (label for label in labels if label not in found.mixed):
        inputs = [each.index(label) if label in each else None for each in found.inputs]
        if label not in found.output:
            if op.type in _SUMS and not (op.type == "Mean" and op.outputs[0].dtype.is_integer):
                yield inputs, None
        elif op.type in ("Fill", "BroadcastTo") or any(axis is not None for axis in inputs):
            yield inputs, found.output.index(label)


def _elementwise(op: tf.Operation) -> Iterator[_Axes]:
    y = op.outputs[0]
    if op.type == "BiasAdd":
        yield [0], 0
    for axis in range(-y.shape.rank, 0) if op.type != "BiasAdd" else ():
        own = [
            x.shape.rank + axis if x.shape.rank >= -axis and x.shape[axis] == y.shape[axis] else None for x in op.inputs
        ]
        if op.type != "Bitcast" or y.dtype.size == op.inputs[0].dtype.size:
            yield own, y.shape.rank + axis


def _on_images(op: tf.Operation) -> Iterator[_Axes]:
    for pattern, numbers in _ON_IMAGES.items():
        if re.fullmatch(pattern, op.type):
            yield [0 if number in numbers else None for number in range(len(op.inputs))], 0


def _kernel_gradient(op: tf.Operation) -> Iterator[_Axes]:
    yield [0, None, 0], None


def _convolution(op: tf.Operation) -> Iterator[_Axes]:
    """It is a kernel's gradient if the examples pass for channels."""
    if op.get_attr("data_format") == b"NHWC" and op.inputs[0].shape[3] == op.inputs[1].shape[2]:
        yield [3, 2], None


def _bias_gradient(op: tf.Operation) -> Iterator[_Axes]:
    yield [0], None


def _update(op: tf.Operation) -> Iterator[_Axes]:
    pairs = enumerate(zip(op.inputs[0].shape, op.inputs[1].shape, strict=True))
    yield from (([axis, axis], axis) for axis, (whole, part) in pairs if whole == part)


def _reshape(op: tf.Operation) -> Iterator[_Axes]:
    if op.outputs[0].shape.is_fully_defined():
        yield from (([a], b) for a, b in reshaped(tuple(op.inputs[0].shape), tuple(op.outputs[0].shape)))


def _beside(cut: Callable[[tf.Operation], Any], others: int = 0) -> Callable[[tf.Operation], Iterator[_Axes]]:
    """For one that changes only the axes which `cut` gives. Its last `others` inputs are settings."""

    def rule(op: tf.Operation) -> Iterator[_Axes]:
        if (changed := cut(op)) is not None:
            rank = op.outputs[0].shape.rank
            for axis in set(range(rank)) - set((np.reshape(changed, -1).astype(int) % max(rank, 1)).tolist()):
                yield [axis] * (len(op.inputs) - others), axis

    return rule


def _padded(op: tf.Operation) -> list[int] | None:
    widths = _constant(op.inputs[1])
    return widths and [axis for axis, own in enumerate(widths) if any(own)]


def _pad(op: tf.Operation) -> Iterator[_Axes]:
    return _beside(_padded, len(op.inputs) - 1)(op)


def _split(op: tf.Operation) -> Iterator[_Axes]:
    if (cut := _constant(op.inputs[0])) is not None:
        rank = op.inputs[1].shape.rank
        yield from (([None, axis], axis) for axis in range(rank) if axis != cut % rank)


def _stacked(op: tf.Operation) -> Iterator[_Axes]:
    rank = (op.outputs if op.type == "Pack" else op.inputs)[0].shape.rank
    for own, whole in enumerate(axis for axis in range(rank) if axis != op.get_attr("axis") % rank):
        yield ([own] * len(op.inputs), whole) if op.type == "Pack" else ([whole], own)


def _tile(op: tf.Operation) -> Iterator[_Axes]:
    for axis, (size, copies) in enumerate(zip(op.inputs[0].shape, _constant(op.inputs[1]) or (), strict=False)):
        if 1 in (size, copies):
            yield [axis if copies == 1 else None], axis


def _slice(op: tf.Operation) -> Iterator[_Axes]:
    for axis, begin in enumerate(_constant(op.inputs[1]) or ()):
        if not begin and op.inputs[0].shape[axis] == op.outputs[0].shape[axis]:
            yield [axis], axis


def _strided(op: tf.Operation) -> Iterator[_Axes]:
    is_gradient = op.type == "StridedSliceGrad"
    whole, (begins, ends, strides) = op.outputs[0] if is_gradient else op.inputs[0], map(_constant, op.inputs[1:4])
    if strides is None:
        return
    masks = [op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")]
    entries = [[mask >> at & 1 for mask in masks] for at in range(len(strides))]
    unnamed = whole.shape.rank - sum(not (rest or new) for rest, new, *_ in entries)
    pairs, source, result = list[tuple[int, int]](), 0, 0
    for at, (rest, new, single, no_begin, no_end) in enumerate([*entries, *[[1, 0, 0, 0, 0]] * (not masks[0])]):
        if rest:
            pairs += [(source + each, result + each) for each in range(unnamed)]
        elif not (new or single) and strides[at] == 1:
            is_all = (no_begin or (begins and not begins[at])) and (
                no_end or (ends and ends[at] == whole.shape[source])
            )
            pairs += [(source, result)] if is_all else []
        source += unnamed if rest else not new
        result += unnamed if rest else new or not single
    yield from (([None] * 4 + [b], a) if is_gradient else ([a], b) for a, b in pairs)


def _segment_sum(op: tf.Operation) -> Iterator[_Axes]:
    count = op.inputs[1].shape.rank
    for axis in range(op.inputs[0].shape.rank):
        yield ([axis, axis], None) if axis < count else ([axis], axis - count + 1)


def _gather(op: tf.Operation) -> Iterator[_Axes]:
    yield from (([None, axis], axis) for axis in range(op.inputs[1].shape.rank - 1))


def _band(op: tf.Operation) -> Iterator[_Axes]:
    yield from (([axis], axis) for axis in range(op.inputs[0].shape.rank - 2))


def _noise(op: tf.Operation) -> Iterator[_Axes]:
    y, algorithm = op.outputs[0], _constant(op.inputs[3])
    if y.shape.rank and algorithm is not None and philox.can_start_anywhere(algorithm, y.dtype):
        yield [], 0


_RULES: dict[str, Callable[[tf.Operation], Iterator[_Axes]]] = {
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilterV2"), _kernel_gradient),
    **dict.fromkeys(("Pack", "Unpack"), _stacked),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad", "MirrorPadGrad"), _pad),
    **dict.fromkeys(("Reshape", "Squeeze"), _reshape),
    **dict.fromkeys(("StridedSlice", "StridedSliceGrad"), _strided),
    "BiasAddGrad": _bias_gradient,
    "Conv2D": _convolution,
    "DepthwiseConv2dNativeBackpropFilter": _kernel_gradient,
    "GatherNd": _gather,
    "MatrixBandPart": _band,
    "ReverseV2": _beside(lambda op: _constant(op.inputs[1]), 1),
    "Roll": _beside(lambda op: _constant(op.inputs[2]), 2),
    "Slice": _slice,
    "Split": _split,
    "SplitV": _beside(lambda op: _constant(op.inputs[2]), 2),
    "Tile": _tile,
    "UnsortedSegmentSum": _segment_sum,
    axes.RANDOM: _noise,
    UPDATE: _update,
}
