"""What traced TensorFlow operations allocate, and which tensors their gradients hold on to."""

import dataclasses
from collections.abc import Callable, Sequence

from zoo.backend.autodiff import Tensor, is_differentiable
from zoo.backend.tracing import Op

_VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}
_NEED_NOTHING = {
    *("Add", "AddV2", "AddN", "Sub", "Neg", "BiasAdd", "Cast", "Transpose", "ConcatV2", "Pack", "Unpack", "Split"),
    *("SplitV", "Pad", "PadV2", "MirrorPad", "Slice", "StridedSlice", "Tile", "BroadcastTo", "Mean", "Sum", "AvgPool"),
    *("GatherV2", "ReverseV2", "ResizeNearestNeighbor", "SpaceToBatchND", "BatchToSpaceND", "ZerosLike", "OnesLike"),
}
_NEED_OUTPUT = {"Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "Exp", "Sqrt", "Rsqrt"}
_NEED_BOTH = {"MaxPool", "MaxPool3D", "Max", "Min", "Pow"}
_NEED_CONDITION = {"Select", "SelectV2"}
# A loop keeps several tensors for each step, inside its body; a gated recurrent cell keeps about this many.
_LOOPS, _LOOP_COPIES = ("While", "StatelessWhile", "CudnnRNN"), 8


@dataclasses.dataclass
class Usage:
    """Tensors are named by their buffer: a reshape shares its input's."""

    made: dict[int, float] = dataclasses.field(default_factory=dict)  # bytes of each new activation
    saved: set[int] = dataclasses.field(default_factory=set)
    hidden: float = 0  # bytes kept inside loops
    multiplications: float = 0  # in convolutions and matrix products
    views: dict[int, int] = dataclasses.field(default_factory=dict)

    def buffer(self, tensor: Tensor) -> int:
        return self.views.get(id(tensor), id(tensor))


def usage(ops: Sequence[Op], size: Callable[[Tensor], float]) -> Usage:
    found = Usage()
    for op in ops:
        if not op.outputs or op.type == "Placeholder":
            continue
        if op.type in _VIEWS:
            found.views[id(op.outputs[0])] = found.buffer(op.inputs[0])
            continue
        found.made.update({id(y): size(y) for y in op.outputs})
        found.multiplications += _multiplications(op, lambda x: size(x) / x.dtype.size)
        if op.type.startswith(_LOOPS):
            found.hidden += _LOOP_COPIES * max(found.made.values())
        found.saved.update(map(found.buffer, _needed(op)))
    return found


def _needed(op: Op) -> Sequence[Tensor]:
    if op.type in _NEED_NOTHING or not is_differentiable(op.outputs[0]):
        return []
    if op.type in _NEED_CONDITION:
        return op.inputs[:1]
    if op.type in _NEED_OUTPUT:
        return op.outputs
    return [*op.inputs, *op.outputs] if op.type in _NEED_BOTH else op.inputs


def _multiplications(op: Op, count: Callable[[Tensor], float]) -> float:
    if op.type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative"):
        positions = count(op.outputs[0]) / (op.outputs[0].shape[-1] or 1)
        return positions * count(op.inputs[1])
    if op.type in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):  # transposed convolutions
        return count(op.inputs[2]) / (op.inputs[2].shape[-1] or 1) * count(op.inputs[1])
    if op.type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum") and len(op.inputs) == 2:
        # For (m, k) × (k, n) the three sizes multiply to (mkn)². Shared batch axes are counted a little too high.
        return (count(op.inputs[0]) * count(op.inputs[1]) * count(op.outputs[0])) ** 0.5
    return 0
