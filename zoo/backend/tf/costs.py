"""What traced TensorFlow operations allocate, and which tensors their gradients hold on to."""

import dataclasses
import functools
import math
import os
import platform
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from zoo.backend.tf.kernels.convolution import SCRATCH_BYTES
from zoo.backend.tf.tracing import Op, Symbol

# Stands in for an unknown height, width or length. It can be halved often, as U-Nets need, and only proportions matter.
NOMINAL_SIZE = 256

WEIGHT_OPS = {"Placeholder", "ReadVariableOp"}  # their results exist already
VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}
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
_TILE_COPIES = 5  # the scores, their softmax, a mask, and two gradients
_MOST_UNFOLDED = 26  # at this many times its tensors, a 3-D gradient takes a slower kernel with less scratch space
_MOST_UNSPLIT = 128 * 2**20  # the allocator hands out a hole whole, if less than this and less than half is left over
_SC_LEVEL3_CACHE_SIZE = 194  # glibc's number, for which Python has no name


@dataclasses.dataclass
class Usage:
    """Tensors are named by their buffer: a reshape shares its input's."""

    made: dict[int, float] = dataclasses.field(default_factory=dict)  # bytes of each new activation
    saved: set[int] = dataclasses.field(default_factory=set)
    hidden: float = 0  # bytes kept inside loops
    early: float = 0  # bytes of what a graph's gradients compute ahead of time, since it needs no incoming gradient
    scratch: float = 0  # the most that the gradient kernels of one operation take for themselves, on a CPU
    workspace: float = 0  # the same for cuDNN, on a GPU
    in_loop: float = 0  # the most that a loop over tiles takes for itself
    pinned: float = 0  # bytes of their results, and of what cannot be repeated, which are kept under any plan
    in_tiles: float = 0  # bytes that would be saved, were they not made in such loops
    multiplications: float = 0  # in convolutions and matrix products
    repeated: float = 0  # those of them that the loops repeat in the backward pass
    rewritten: float = 0  # the bytes that they write again there
    overwritten: set[int] = dataclasses.field(default_factory=set)  # by a ReLU, and by the bias before it
    views: dict[int, int] = dataclasses.field(default_factory=dict)

    def buffer(self, tensor: Symbol) -> int:
        return self.views.get(tensor.number, tensor.number)

    def kept(self, besides: Collection[int] = ()) -> float:
        """The bytes of the new activations that the backward pass needs."""
        return self.hidden + sum(self.made.get(buffer, 0) for buffer in self.saved if buffer not in besides)


def usage(ops: Sequence[Op], xla: bool = False, tiles: Mapping[int, float] | None = None) -> Usage:
    """`tiles` has the tensors that exist only a few rows at a time, by number, each with the bytes of a tile."""
    found, tiles = Usage(), tiles or {}
    constants: set[int] = set()  # tensors that no gradient reaches: numbers, masks, noise, and what is made of those
    widened: dict[int, int] = {}  # float32 copies that our own gradients make again, and their originals
    biased: dict[int, Sequence[Symbol]] = {}  # sums, and what each was before its bias

    def varies(tensor: Symbol) -> bool:
        return tensor.is_differentiable and tensor.number not in constants

    for op in ops:
        if op.type in WEIGHT_OPS:
            continue
        if op.type == "StopGradient" or not any(map(varies, op.inputs)):
            constants.update(y.number for y in op.outputs)
        if op.type in VIEWS:
            found.views[op.outputs[0].number] = found.buffer(op.inputs[0])
            continue
        found.made.update({y.number: bytes_of(y) for y in op.outputs})
        found.multiplications += multiplications(op)
        copies = sum(bytes_of(x) for x in op.inputs if found.buffer(x) in widened) if multiplications(op) else 0
        found.scratch = max(found.scratch, _scratch(op) + copies)
        if "Conv" in op.type and multiplications(op):  # its kernels may copy each tensor into the layout that they want
            found.workspace = max(found.workspace, _touched_bytes(op))
        if op.type.startswith(_LOOPS):
            found.hidden += _LOOP_COPIES * max(found.made.values())
        if op.type == "Relu":
            found.overwritten.update(map(found.buffer, [op.inputs[0], *biased.get(op.inputs[0].number, ())]))
        if op.type in ("BiasAdd", "AddV2"):
            biased[op.outputs[0].number] = op.inputs[:1]
        if op.type == "SquaredDifference":
            found.early += bytes_of(op.outputs[0])
        # XLA's CPU compiler keeps the wide copy, whatever the gradient asks for.
        if op.type == "Cast" and not xla and op.in_own_kernel and op.inputs[0].dtype.size < 4:
            widened[op.outputs[0].number] = found.buffer(op.inputs[0])
        found.saved.update(widened.get(buffer, buffer) for buffer in map(found.buffer, _needed(op, varies)))
        if in_tiles := [tiles[x.number] for x in (*op.inputs, *op.outputs) if x.number in tiles]:
            # A loop holds the sums of its inputs' gradients, and a tile's share of them.
            sums = sum(bytes_of(x) for x in op.inputs if x.number not in tiles and x.is_differentiable)
            found.in_loop = max(found.in_loop, _TILE_COPIES * max(in_tiles) + 2 * sums)
            found.pinned += 0 if op.outputs[0].number in tiles else bytes_of(op.outputs[0])
            found.repeated += multiplications(op)
            found.rewritten += sum(map(bytes_of, op.outputs))
        elif op.is_kept:
            found.pinned += sum(map(bytes_of, op.outputs))
    found.in_tiles = sum(found.made.get(buffer, 0) for buffer in found.saved & tiles.keys())
    found.saved -= tiles.keys()
    return found


def nominal(shape: Sequence[int | None], batch_size: int = 1) -> tuple[int, ...]:
    return tuple((NOMINAL_SIZE if axis else batch_size) if size is None else size for axis, size in enumerate(shape))


def bytes_of(tensor: Any) -> int:
    """Of a tensor or a variable, symbolic or not. Text and handles have none to speak of."""
    dtype = tf.as_dtype(tensor.dtype)
    return _count(tensor) * dtype.size if dtype.is_numeric or dtype.is_bool else 0


def _count(tensor: Any) -> int:
    return 0 if getattr(tensor.shape, "rank", 0) is None else math.prod(nominal(tensor.shape))


def _needed(op: Op, varies: Callable[[Symbol], bool]) -> Sequence[Symbol]:
    if op.type in _NEED_NOTHING or not varies(op.outputs[0]):
        return []
    if op.type in ("Mul", "RealDiv") and not varies(op.inputs[1]):  # linear: only the constant factor is needed
        return op.inputs[1:]
    if op.type == "Mul" and not varies(op.inputs[0]):
        return op.inputs[:1]
    if op.type in _NEED_CONDITION:
        return op.inputs[:1]
    if op.type in _NEED_OUTPUT:
        return op.outputs
    return [*op.inputs, *op.outputs] if op.type in _NEED_BOTH else op.inputs


def multiplications(op: Op) -> float:
    if op.type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative"):
        return _count(op.outputs[0]) / (op.outputs[0].shape[-1] or 1) * _count(op.inputs[1])
    if op.type in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):  # transposed convolutions
        return _count(op.inputs[2]) / (op.inputs[2].shape[-1] or 1) * _count(op.inputs[1])
    if op.type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum") and len(op.inputs) == 2:
        # For (m, k) × (k, n) the three sizes multiply to (mkn)². Shared batch axes are counted a little too high.
        return (_count(op.inputs[0]) * _count(op.inputs[1]) * _count(op.outputs[0])) ** 0.5
    return 0


def _scratch(op: Op) -> float:
    if op.type == "MaxPool":  # its gradient pools again, and notes each winner in 64 bits
        return 3 * bytes_of(op.outputs[0])
    if op.type not in ("Conv2D", "Conv2DBackpropInput", "Conv3D", "Conv3DBackpropInputV2"):
        return 0
    # Both gradients of a convolution, which run side by side, unfold as many images or volumes as fit, or one.
    kernel, narrow = op.inputs[1], op.inputs[2] if "Backprop" in op.type else op.outputs[0]
    positions, filters = math.prod(nominal(narrow.shape)[1:-1]), kernel.shape[-1]
    unfolded = 4 * positions * _count(kernel) / filters
    each = unfolded + 4 * positions * filters + 4 * _count(kernel)
    if "3D" in op.type:
        buffer = min(math.ceil(_cache_bytes() / each) * unfolded, _MOST_UNFOLDED * _touched_bytes(op))
        return 2 * buffer + min(buffer, _MOST_UNSPLIT)
    images = math.ceil(SCRATCH_BYTES / each)
    if not op.in_own_kernel:
        return 2 * images * unfolded
    in_strips = unfolded > SCRATCH_BYTES
    for_kernel = SCRATCH_BYTES + 2 * bytes_of(op.inputs[0]) if in_strips else images * unfolded
    return for_kernel + (images * unfolded if op.is_strided else 0)


def _touched_bytes(op: Op) -> int:
    return sum(map(bytes_of, [*op.inputs, *op.outputs]))


@functools.cache
def _cache_bytes() -> int:
    """The processor's last cache, which the gradients of a 3-D convolution fill with volumes."""
    is_glibc = platform.libc_ver()[0] == "glibc"
    return max(os.sysconf(_SC_LEVEL3_CACHE_SIZE) if is_glibc else 0, SCRATCH_BYTES)
