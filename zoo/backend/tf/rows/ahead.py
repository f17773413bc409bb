"""What a finished graph can know before a loop over tiles has run: some tensors, and which of its results count."""

import functools
from collections.abc import Collection, Iterable

import tensorflow as tf

from zoo.backend.interface import Tensor
from zoo.backend.tf import autodiff
from zoo.backend.tf.replay import operations
from zoo.backend.tf.rows import axes

_DEEPEST = 100  # operations to follow. No loss has more between its rows and its gradient
_RESHAPES = {"Reshape", "Squeeze", "ExpandDims"}
# The shapes of their results do not depend on the values of their first inputs.
_OF_FIXED_SHAPE = {*_RESHAPES, *axes.REDUCTIONS, "StridedSlice", "Slice", "Transpose", "GatherV2", "Pad", "PadV2"}
_MAY_RAISE = {"FloorDiv", "FloorMod", "Pow"}  # on some whole numbers


def descendants(roots: Iterable[tf.Operation]) -> set[tf.Operation]:
    found = set(roots)
    stack = list(found)
    while stack:
        op = stack.pop()
        new = {*(user for y in op.outputs for user in y.consumers()), *op._control_outputs} - found
        found |= new
        stack.extend(new)
    return found


class Ahead:
    """Before the `results` are computed. Each comes from `autodiff.attach`, around zeros of its shape.

    The gradient of a mean follows the loss in the graph, but it asks only for the loss's shape. A copy of its
    operations, on those zeros, gives the same gradient at once.
    """

    def __init__(self, results: Collection[Tensor], live: Collection[tf.Operation]) -> None:
        self._results, self._live = {id(y) for y in results}, live
        self._later = descendants(y.op for y in results)
        self._known: dict[int, bool | None] = {}
        self._copies: dict[int, Tensor] = {}
        self._guarded: list[tuple[tf.Operation, int, Tensor]] = []

    def knows(self, x: Tensor) -> bool:
        return bool(self._knows(x))

    def copy(self, x: Tensor) -> Tensor:
        """With the value of `x` if we know that, and otherwise with its shape."""
        if x.op not in self._later:
            return x
        if id(x) not in self._copies:
            if id(x) in self._results:
                self._copies[id(x)] = self.copy(x.op.inputs[0])
            else:
                self._copies[id(x)] = autodiff.repeat(x.op, [*map(self.copy, x.op.inputs)], {})[x.value_index]
        return self._copies[id(x)]

    def counted(self, x: Tensor, trusts_factors: bool, depth: int = 0) -> Tensor | None:
        """Which of its values, in a flat list, can change a result of the graph. None stands for all.

        A value cannot if a mask drops it, or if it is multiplied with zero and we may trust that factor.
        """
        users = dict.fromkeys(op for op in x.consumers() if op in self._live and not operations.reads_no_value(op.type))
        if depth > _DEEPEST or self._knows(x) is None or any(x is y for y in x.graph.outputs):
            return None
        parts = [tf.zeros([tf.size(self.copy(x))], tf.bool)] if not users else []
        for op in users:
            if (part := self._counted_by(op, x, trusts_factors, depth + 1)) is None:
                return None
            parts.append(part)
        return functools.reduce(tf.logical_or, parts)

    def _counted_by(self, op: tf.Operation, x: Tensor, trusts_factors: bool, depth: int) -> Tensor | None:
        numbers = [number for number, each in enumerate(op.inputs) if each is x]
        if len(op.outputs) != 1 or self._knows(y := op.outputs[0]) is None or autodiff.has_own_gradient(op):
            return None
        if op.type == "GatherV2" and tf.get_static_value(op.inputs[2]) == 0 and self.knows(op.inputs[1]):
            indices, shape = tf.reshape(self.copy(op.inputs[1]), [-1]), tf.shape(self.copy(x))
            is_taken = tf.math.unsorted_segment_sum(tf.ones_like(indices), indices, shape[0]) > 0
            return tf.reshape(tf.broadcast_to(is_taken[:, None], [shape[0], tf.reduce_prod(shape[1:])]), [-1])
        if op.type not in _RESHAPES and not _is_elementwise(op):
            return None
        found, own = self.counted(y, trusts_factors, depth), None
        if op.type == "SelectV2" and numbers in ([1], [2]) and self.knows(op.inputs[0]):
            own = self.copy(op.inputs[0]) if numbers == [1] else ~self.copy(op.inputs[0])
        elif op.type == "Mul" and trusts_factors and self.knows(factor := op.inputs[1 - numbers[0]]):
            own = tf.not_equal(self.copy(factor), tf.zeros((), factor.dtype))
            self._guarded.append((op, numbers[0], own))
        if own is None and (found is None or op.type in _RESHAPES or len(op.inputs) == 1):
            return found
        shapes = [tf.shape(self.copy(each)) for each in (x, y)]
        masks = [*([] if own is None else [own]), *([] if found is None else [tf.reshape(found, shapes[1])])]
        spread = tf.broadcast_to(functools.reduce(tf.logical_and, masks), shapes[1])
        return tf.reshape(tf.reduce_any(spread, tf.raw_ops.BroadcastGradientArgs(s0=shapes[0], s1=shapes[1])[0]), [-1])

    def guard(self) -> None:
        """What follows from a value that was not computed may be infinite, and zero times that is not zero."""
        for op, number, is_counted in self._guarded:
            x = op.inputs[number]
            op._update_input(number, tf.where(is_counted, x, tf.zeros((), x.dtype)))

    def _knows(self, x: Tensor, depth: int = 0) -> bool | None:
        """True if we know its value, False if we know only its shape, and None if not even that."""
        if x.op not in self._later:
            return True
        if id(x) in self._results:
            return None if self._knows(x.op.inputs[0], depth + 1) is None else False
        if id(x) not in self._known:
            op = x.op
            is_copied = depth < _DEEPEST and operations.is_pure(op.type) and op.type != "IdentityN"
            known = [self._knows(each, depth + 1) for each in op.inputs] if is_copied else [None]
            if None in known:
                self._known[id(x)] = None
            elif all(known) or operations.reads_no_value(op.type):
                self._known[id(x)] = True
            else:
                has_shape = _is_elementwise(op) or (op.type in _OF_FIXED_SHAPE and all(known[1:]))
                self._known[id(x)] = False if has_shape else None
        return self._known[id(x)]


def _is_elementwise(op: tf.Operation) -> bool:
    may_raise = op.type in _MAY_RAISE and op.outputs[0].dtype.is_integer
    return op.type in axes.ELEMENTWISE and op.type not in ("MatrixBandPart", "Bitcast") and not may_raise
