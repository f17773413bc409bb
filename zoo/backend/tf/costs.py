"""TensorFlow's operations in the planner's terms: their kind, their work, and what their gradients need."""

import functools
import math
import os
import platform
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from zoo.backend.interface import Tensor
from zoo.backend.tf import autodiff
from zoo.plan.trace import Kind, Needs, Operation, Value, nominal

VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}
_KINDS = {
    **dict.fromkeys(VIEWS, Kind.VIEW),
    **dict.fromkeys(("Placeholder", "ReadVariableOp"), Kind.GIVEN),
    **dict.fromkeys(("BiasAdd", "AddV2"), Kind.SUM),
    **dict.fromkeys(("While", "StatelessWhile", "CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"), Kind.LOOP),
    **{"Const": Kind.CONSTANT, "StopGradient": Kind.DETACH, "Relu": Kind.IN_PLACE, "Softmax": Kind.SOFTMAX},
}
_NEED_NOTHING = (
    *("Add", "AddV2", "AddN", "Sub", "Neg", "BiasAdd", "Cast", "Transpose", "ConcatV2", "Pack", "Unpack", "Split"),
    *("SplitV", "Pad", "PadV2", "MirrorPad", "Slice", "StridedSlice", "Tile", "BroadcastTo", "Mean", "Sum", "AvgPool"),
    *("GatherV2", "ReverseV2", "ResizeNearestNeighbor", "SpaceToBatchND", "BatchToSpaceND", "ZerosLike", "OnesLike"),
    *("TensorListFromTensor", "TensorListStack"),
)
_NEED_OUTPUT = ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "Exp", "Sqrt", "Rsqrt")
_NEEDS = {
    **dict.fromkeys(_NEED_NOTHING, Needs.NOTHING),
    **dict.fromkeys(_NEED_OUTPUT, Needs.OUTPUTS),
    **dict.fromkeys(("MaxPool", "MaxPool3D", "Max", "Min", "Pow", "CudnnRNNV3"), Needs.BOTH),
    **{"Select": Needs.CONDITION, "SelectV2": Needs.CONDITION, "Mul": Needs.FACTORS, "RealDiv": Needs.DIVISOR},
}
SCRATCH_BYTES = 30 * 2**20  # what a convolution's gradient unfolds at once anyway, if images are small
_MOST_UNFOLDED = 26  # at this many times its tensors, a 3-D gradient takes a slower kernel with less scratch space
_MOST_UNSPLIT = 128 * 2**20  # the allocator hands out a hole whole, if less than this and less than half is left over
_SC_LEVEL3_CACHE_SIZE = 194  # glibc's number, for which Python has no name


def value_of(x: Tensor) -> Value:
    """A list has a size only where it is a traced copy of a tensor, as the input of a recurrent layer's loop is."""
    if x.dtype == tf.variant and tf.is_symbolic_tensor(x) and x.op.type == "TensorListFromTensor":
        return value_of(x.op.inputs[0])._replace(number=x._id)
    shape = (0, 0) if x.shape.rank is None else nominal(x.shape.as_list())
    return Value(x._id, shape, _itemsize(x.dtype), autodiff.is_differentiable(x) or x.dtype == tf.variant)


def bytes_of(tensor: Any) -> int:
    """Of a tensor or a variable, symbolic or not."""
    count = 0 if getattr(tensor.shape, "rank", 0) is None else math.prod(nominal(tensor.shape))
    return count * _itemsize(tf.as_dtype(tensor.dtype))


@functools.cache
def _itemsize(dtype: tf.DType) -> int:
    return dtype.size if dtype.is_numeric or dtype.is_bool else 0


def described(op_type: str, inputs: Sequence[Value], outputs: Sequence[Value], is_strided: bool) -> Operation:
    """An operation that runs now."""
    kind, in_own_kernel = _KINDS.get(op_type, Kind.OTHER), autodiff.in_own_kernel.get()
    if op_type == "Cast" and in_own_kernel and inputs[0].itemsize < 4:
        kind = Kind.WIDEN
    op = Operation(kind, inputs, outputs, _NEEDS.get(op_type, Needs.INPUTS), _multiplications(op_type, inputs, outputs))
    if op_type == "SquaredDifference":
        return op._replace(early=outputs[0].bytes)
    if op_type == "MaxPool":  # its gradient pools again, and notes each winner in 64 bits
        return op._replace(scratch=3 * outputs[0].bytes)
    if "Conv" not in op_type or not op.multiplications:
        return op
    # cuDNN's kernels may copy each tensor into the layout that they want.
    op = op._replace(workspace=sum(x.bytes for x in (*inputs, *outputs)))
    return op if "Depthwise" in op_type else op._replace(scratch=_unfolding(op_type, op, in_own_kernel, is_strided))


def _multiplications(op_type: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> float:
    if op_type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative"):
        return outputs[0].size / (outputs[0].shape[-1] or 1) * inputs[1].size
    if op_type in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):  # transposed convolutions
        return inputs[2].size / (inputs[2].shape[-1] or 1) * inputs[1].size
    if op_type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum") and len(inputs) == 2:
        # For (m, k) × (k, n) the three sizes multiply to (mkn)². Shared batch axes are counted a little too high.
        return (inputs[0].size * inputs[1].size * outputs[0].size) ** 0.5
    return 0


def _unfolding(op_type: str, op: Operation, in_own_kernel: bool, is_strided: bool) -> float:
    """On a CPU both gradients of a convolution, which run side by side, unfold as many images as fit, or one."""
    kernel, narrow = op.inputs[1], op.inputs[2] if "Backprop" in op_type else op.outputs[0]
    positions, filters = math.prod(narrow.shape[1:-1]), kernel.shape[-1]
    unfolded = 4 * positions * kernel.size / filters
    each = unfolded + 4 * positions * filters + 4 * kernel.size
    if "3D" in op_type:
        buffer = min(math.ceil(_cache_bytes() / each) * unfolded, _MOST_UNFOLDED * op.workspace)
        return 2 * buffer + min(buffer, _MOST_UNSPLIT)
    images = math.ceil(SCRATCH_BYTES / each)
    if not in_own_kernel:
        return 2 * images * unfolded
    for_kernel = SCRATCH_BYTES + 2 * op.inputs[0].bytes if unfolded > SCRATCH_BYTES else images * unfolded
    return for_kernel + op.inputs[0].bytes * is_strided


@functools.cache
def _cache_bytes() -> int:
    """The processor's last cache, which the gradients of a 3-D convolution fill with volumes."""
    is_glibc = platform.libc_ver()[0] == "glibc"
    return max(os.sysconf(_SC_LEVEL3_CACHE_SIZE) if is_glibc else 0, SCRATCH_BYTES)
