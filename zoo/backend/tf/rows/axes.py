"""How the axes of an operation's result come from those of its inputs, written as the labels of an einsum."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import smart_cond

from zoo.backend.interface import Tensor
from zoo.backend.tf import autodiff

Labels = Sequence[Hashable]  # one for each axis; None for an input's axis that is broadcast or dropped

ELEMENTWISE = {
    *("Bitcast", "BitwiseAnd", "BitwiseOr", "LeftShift", "RightShift"),
    *("Abs", "Add", "AddN", "AddV2", "BiasAdd", "Cast", "Ceil", "ClipByValue", "Cos", "DivNoNan", "Elu", "EnsureShape"),
    *(
        "Equal",
        "Erf",
        "Exp",
        "Expm1",
        "Floor",
        "FloorDiv",
        "FloorMod",
        "Greater",
        "GreaterEqual",
        "Identity",
        "IsFinite",
    ),
    *("IsInf", "IsNan", "LeakyRelu", "Less", "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr"),
    *("Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "NotEqual", "OnesLike", "Pow", "RealDiv", "Reciprocal", "Relu"),
    *("Round", "Rsqrt", "SelectV2", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Square"),
    *("SquaredDifference", "StopGradient", "Sub", "Tanh", "Xdivy", "Xlog1py", "Xlogy", "ZerosLike", "MatrixBandPart"),
}
REDUCTIONS = {"Sum", "Mean", "All", "Any", "Max", "Min", "ArgMax", "ArgMin"}
MATMULS = {"MatMul": "transpose_a transpose_b", "BatchMatMulV2": "adj_x adj_y", "BatchMatMulV3": "adj_x adj_y"}
PRODUCTS = {*MATMULS, "Einsum"}
RANDOM = "StatelessRandomUniformV2"
SHAPE_INPUT = {"Fill": 0, RANDOM: 0, "BroadcastTo": 1, "Reshape": 1}  # which input holds the result's shape


@dataclasses.dataclass(frozen=True)
class Signature:
    """The result at position `i` of an axis needs only position `i` of the inputs' axes that have the same label."""

    inputs: Sequence[Labels]
    output: Labels  # of its first result
    mixed: Labels = ()  # the exceptions: along these, each position needs the others too, as in a softmax
    index: tuple[Any, ...] | None = None  # of a slicing operation, as Python writes it: one entry for each axis or None

    def cut(self, label: Hashable) -> slice:
        """The part of its input's axis that the result's axis of this label covers."""
        entries = [entry for entry in self.index or () if entry is not None]
        return entries[self.inputs[0].index(label)] if entries and label in self.inputs[0] else slice(None)


def signature(op: tf.Operation) -> Signature | None:
    """None if we do not know, or if a copy of the operation would not have the original's gradient."""
    rule = _elementwise if op.type in ELEMENTWISE else _reduction if op.type in REDUCTIONS else _RULES.get(op.type)
    if rule is None or any(x.shape.rank is None for x in (*op.inputs, *op.outputs)) or autodiff.has_own_gradient(op):
        return None
    if (found := rule(op)) is None:
        return None
    return dataclasses.replace(found, inputs=[*found.inputs, *[()] * (len(op.inputs) - len(found.inputs))])


def _axes(x: Tensor) -> list[Hashable]:
    return list(range(x.shape.rank))


def _constant(x: Tensor) -> Any:
    value = smart_cond.smart_constant_value(x)  # it also works out `rank - 1`
    return None if value is None else np.reshape(value, -1).tolist()


def _known(shape: Tensor) -> list[int | None] | None:
    """The sizes in a scalar or a vector that was put together from shapes, with None for the open ones."""
    op, count = shape.op, shape.shape.num_elements()
    if count is None or (shape.shape.rank or 0) > 1:
        return None
    if (value := _constant(shape)) is not None:
        return value
    if op.type == "Shape" and op.inputs[0].shape.rank is not None:
        return op.inputs[0].shape.as_list()
    if op.type in ("Pack", "ConcatV2", "Cast"):
        parts = [_known(x) for x in op.inputs[: -1 if op.type == "ConcatV2" else None]]
        return None if None in parts else [size for part in parts for size in part or ()]
    found = _RULES[op.type](op) if op.type in ("Slice", "StridedSlice") and op.inputs[0].shape.rank == 1 else None
    if found and found.index and len(found.index) == 1 and (whole := _known(op.inputs[0])):
        index = found.index[0]
        if isinstance(index, int):
            return [whole[index]]
        if not isinstance(index.stop, tf.Tensor):
            return whole[index]
    return [None] * count


def _broadcast(x: Tensor, labels: Labels, sizes: Sequence[int | None]) -> list[Hashable]:
    """The labels of the last axes, for as many as `x` has. `sizes` are the result's."""
    triples = zip(reversed(x.shape[: len(labels)]), reversed(labels), reversed(sizes), strict=False)
    return [None if own == 1 and size != 1 else label for own, label, size in triples][::-1]


def _elementwise(op: tf.Operation) -> Signature | None:
    if op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC":
        return None
    y = op.outputs[0]
    if op.type == "Bitcast" and y.dtype.size != op.inputs[0].dtype.size:
        return None
    return Signature([_broadcast(x, _axes(y), y.shape) for x in op.inputs], _axes(y))


def _reduction(op: tf.Operation) -> Signature | None:
    x, y, reduced = op.inputs[0], op.outputs[0], _constant(op.inputs[1])
    if reduced is None or not x.shape.rank:
        return None
    reduced = {axis % x.shape.rank for axis in reduced}
    kept = [f"reduced {axis}" if axis in reduced else axis for axis in _axes(x)]
    return Signature([_axes(x)], kept if y.shape.rank == x.shape.rank else [a for a in _axes(x) if a not in reduced])


def _softmax(op: tf.Operation) -> Signature:
    labels = _axes(op.inputs[0])
    return Signature([labels], labels, mixed=labels[-1:])


def _cumsum(op: tf.Operation) -> Signature | None:
    labels, axis = _axes(op.inputs[0]), _constant(op.inputs[1])
    return None if axis is None else Signature([labels], labels, mixed=[labels[axis[0]]])


def _concat(op: tf.Operation) -> Signature | None:
    labels, axis = _axes(op.outputs[0]), _constant(op.inputs[-1])
    return None if axis is None else Signature([labels] * (len(op.inputs) - 1), labels, mixed=[labels[axis[0]]])


def _matmul(op: tf.Operation) -> Signature:
    y = op.outputs[0]
    batch, inputs = _axes(y)[:-2], []
    for x, labels, flag in zip(op.inputs, ("ik", "kj"), MATMULS[op.type].split(), strict=True):
        own = slice(len(batch) + 2 - x.shape.rank, len(batch))
        inputs.append([*_broadcast(x, batch[own], y.shape[own]), *(labels[::-1] if op.get_attr(flag) else labels)])
    return Signature(inputs, [*batch, *"ij"])


def _einsum(op: tf.Operation) -> Signature | None:
    y, (*operands, result) = op.outputs[0], re.split(",|->", op.get_attr("equation").decode())

    def labels(term: str, x: Tensor) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - x.shape.rank, 0), *after]

    inputs, output = [labels(term, x) for term, x in zip(operands, op.inputs, strict=True)], labels(result, y)
    if any(len(set(each)) < len(each) for each in inputs):  # a diagonal
        return None
    long = {label for label, size in zip(output, y.shape, strict=True) if size != 1}
    pairs = (zip(own, x.shape, strict=True) for own, x in zip(inputs, op.inputs, strict=True))
    return Signature([[None if size == 1 and label in long else label for label, size in own] for own in pairs], output)


def _transpose(op: tf.Operation) -> Signature | None:
    labels, order = _axes(op.inputs[0]), _constant(op.inputs[1])
    return None if order is None else Signature([labels], [labels[axis] for axis in order])


def _expand_dims(op: tf.Operation) -> Signature | None:
    labels, axis = _axes(op.inputs[0]), _constant(op.inputs[1])
    if axis is None:
        return None
    at = axis[0] % (len(labels) + 1)
    return Signature([labels], [*labels[:at], "new", *labels[at:]])


def _squeeze(op: tf.Operation) -> Signature | None:
    labels = _axes(op.inputs[0])
    dropped = {labels[axis] for axis in op.get_attr("squeeze_dims")}
    return Signature([labels], [label for label in labels if label not in dropped]) if dropped else None


def _reshape(op: tf.Operation) -> Signature | None:
    """Only the last axes are known to stay. `subgraph.reshaped` also follows rows that are merged or split."""
    x, y, kept = op.inputs[0], op.outputs[0], 0
    if (asked := _known(op.inputs[1])) is not None:  # TensorFlow does not see that [-1, shape[-1]] has a known end
        y.set_shape([None if size == -1 else size for size in asked])
    while kept < min(x.shape.rank, y.shape.rank) and x.shape[-kept - 1] == (y.shape[-kept - 1] or -1):
        kept += 1
    last = range(-kept, 0)
    return Signature([[*[None] * (x.shape.rank - kept), *last]], [*range(y.shape.rank - kept), *last]) if kept else None


def _sliced(x: Tensor, index: Sequence[Any]) -> Signature:
    labels, output = iter(_axes(x)), list[Hashable]()
    for position, entry in enumerate(index):
        label = f"new {position}" if entry is None else next(labels)
        output += [] if isinstance(entry, int) else [label]
    return Signature([_axes(x)], output, index=tuple(index))


def _strided_slice(op: tf.Operation) -> Signature | None:
    x, (begins, ends, strides) = op.inputs[0], map(_constant, op.inputs[1:])
    if begins is None or ends is None or strides is None or set(strides) - {1}:
        return None
    masks = [op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")]
    index: list[Any] = []
    for position, (begin, end) in enumerate(zip(begins, ends, strict=True)):
        rest, new, single, no_begin, no_end = (mask >> position & 1 for mask in masks)
        part = slice(None if no_begin else begin, None if no_end else end)
        index.append(... if rest else None if new else begin if single else part)
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None)] * (x.shape.rank - sum(entry not in (None, ...) for entry in index))
    return _sliced(x, index)


def _slice(op: tf.Operation) -> Signature | None:
    begins = _constant(op.inputs[1])
    if begins is None:
        return None
    given, index = op.inputs[2], []
    for axis, (at, size) in enumerate(zip(begins, _known(given) or [None] * len(begins), strict=True)):
        if size is None:  # it may turn out to be -1, which takes the rest
            index.append(slice(at, tf.where(given[axis] < 0, given.dtype.max, at + given[axis])))
        else:
            index.append(slice(at, None if size < 0 else at + size))
    return _sliced(op.inputs[0], index)


def _gather(op: tf.Operation) -> Signature | None:
    table, axis, batch = _axes(op.inputs[0]), _constant(op.inputs[2]), op.get_attr("batch_dims")
    if axis is None or batch < 0:
        return None
    # Such a gradient is sparse, and Adam squares each use of a row by itself. The sum over tiles would train otherwise.
    if axis[0] % len(table) == 0 and _is_weight(op.inputs[0]):
        return None
    at, picked = axis[0] % len(table), [f"index {i}" for i in range(batch, op.inputs[1].shape.rank)]
    return Signature([table, [*table[:batch], *picked]], [*table[:at], *picked, *table[at + 1 :]])


def _is_weight(x: tf.Tensor) -> bool:
    return _is_weight(x.op.inputs[0]) if x.op.type in ("Identity", "Cast") else x.op.type == "ReadVariableOp"


def _one_hot(op: tf.Operation) -> Signature | None:
    labels = _axes(op.inputs[0])
    return Signature([labels], [*labels, "class"]) if op.get_attr("axis") in (-1, len(labels)) else None


def _top_k(op: tf.Operation) -> Signature:
    labels = _axes(op.inputs[0])
    return Signature([labels], [*labels[:-1], "best"])


def _broadcast_to(op: tf.Operation) -> Signature:
    y = op.outputs[0]
    return Signature([_broadcast(op.inputs[0], _axes(y), y.shape)], _axes(y))


_RULES: dict[str, Callable[[tf.Operation], Signature | None]] = {
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Fill", RANDOM), lambda op: Signature([], _axes(op.outputs[0]))),
    **dict.fromkeys(("SparseSoftmaxCrossEntropyWithLogits", "InTopKV2"), lambda _: Signature([[0, 1], [0]], [0])),
    "SoftmaxCrossEntropyWithLogits": lambda _: Signature([[0, 1], [0, 1]], [0]),
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "Cumsum": _cumsum,
    "Einsum": _einsum,
    "ExpandDims": _expand_dims,
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "TopKV2": _top_k,
    "Transpose": _transpose,
}
