"""The shape of a tensor without the tensor. TensorFlow's own `shape` would compute a whole matrix to measure it."""

import functools
import math
from collections.abc import Callable, Hashable

import tensorflow as tf

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import windows
from zoo.backend.tf.rows import axes, quantised

_DEEPEST = 64  # operations to follow. No matrix goes through more, and an unrolled loop would exhaust the stack


class Shapes:
    """Follows each open size back through the operations, as far as the operands of a matrix product.

    It goes on past an operand that `is_tiled`.
    """

    def __init__(self, is_tiled: Callable[[Tensor], bool]) -> None:
        self._is_tiled = is_tiled
        self._sizes: dict[tuple[int, int], Size] = {}
        self.signature = functools.cache(axes.signature)
        self._gradients = functools.cache(lambda op: quantised.gradient_of(op.outputs[0]))

    def gradient(self, x: Tensor) -> quantised.Gradient | None:
        return self._gradients(x.op)

    def of(self, x: Tensor) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.shape.rank)]

    def size(self, x: Tensor, axis: int, depth: int = 0) -> Size:
        if x.shape[axis] is not None:
            return x.shape[axis]
        if (id(x), axis) not in self._sizes:
            self._sizes[id(x), axis] = self._derived(x, axis, depth + 1)
        return self._sizes[id(x), axis]

    def _derived(self, x: Tensor, axis: int, depth: int) -> Size:
        op, signature = x.op, self.signature(x.op)
        if quantised.is_custom(x):
            return self.size(op.inputs[0], axis, depth)
        if signature is None or x.value_index or depth > _DEEPEST:
            return tf.shape(x)[axis]
        if op.type in axes.SHAPE_INPUT:
            asked = tf.cast(op.inputs[axes.SHAPE_INPUT[op.type]], tf.int32)
            if op.type != "Reshape":
                return asked[axis]
            outer = range(op.inputs[0].shape.rank - 1)  # with the last axis, the count could overflow
            count = math.prod(self.size(op.inputs[0], at, depth) for at in outer)
            return tf.where(asked[axis] < 0, count // tf.maximum(-tf.reduce_prod(asked[:-1]), 1), asked[axis])
        label: Hashable = signature.output[axis]
        found = [
            windows.sizes(source)[labels.index(label)]
            if op.type in axes.PRODUCTS and not self._is_tiled(source)
            else self.size(source, labels.index(label), depth)
            for source, labels in zip(op.inputs, signature.inputs, strict=True)
            if label in labels
        ]
        if not found:
            return tf.shape(x)[axis]
        if op.type == "ConcatV2" and label in signature.mixed:
            return sum(found)
        size = functools.reduce(windows.most, {id(each): each for each in found}.values())
        return size if (cut := signature.cut(label)) == slice(None) else tf.size(tf.range(size)[cut])
