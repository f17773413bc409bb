"""Rewiring a finished graph, so that what ran on the whole batch takes its inputs from loops over slices."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.ops import control_flow_ops

from zoo.backend import slicing
from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import autodiff, order
from zoo.backend.tf.replay import segments
from zoo.backend.tf.rows import axes, philox
from zoo.backend.tf.slices import convolutions, splits
from zoo.backend.tf.slices.describing import SCATTERS, Description
from zoo.plan.slices.step import Split
from zoo.plan.trace import Kind, Value

_T = TypeVar("_T")


def rewritten(
    code: Callable[[], _T],
    batch: Sequence[Tensor],
    shapes: Sequence[tuple[int, ...]],
    rewrite: Callable[["FinishedStep"], bool],
) -> _T:
    def finish() -> None:
        with context, stop_recording():
            if rewrite(step := FinishedStep(graph, batch, shapes)):
                step.rewire()

    graph, context = tf.compat.v1.get_default_graph(), _under_xla() if order.in_xla() else contextlib.nullcontext()
    with slicing.expected():
        result = code()
    segments.when_finished(finish)  # only now, so that it follows whatever else the code has asked for
    return result


@contextlib.contextmanager
def _under_xla() -> Iterator[None]:
    """TensorFlow has left this context by the time that a graph is finished."""
    context = control_flow_ops.XLAControlFlowContext()
    context.Enter()
    try:
        yield
    finally:
        context.Exit()


class FinishedStep:
    """See `interface.FinishedStep`."""

    def __init__(self, graph: Any, batch: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
        self._graph, self._description = graph, Description(graph, batch, shapes)
        self.described, self.needs_fixed_sizes = self._description.step, order.in_xla()
        self._new: dict[int, Tensor] = {}  # by the numbers of the tensors that they replace
        self._latest_convolution: list[Tensor] = []  # what follows it in a loop's body waits for it
        self._latest_end: Sequence[Tensor] = ()
        self._running: set[tf.Operation] = set()
        self._ends: dict[tf.Operation, Sequence[Tensor]] = {}  # for one that is dropped, the last results of its range

    @functools.cached_property
    def batch_size(self) -> Size:
        """The graph fails unless all of the batch's tensors have it."""
        batch = self._description.batch
        with self._graph.as_default():
            sizes = (tf.shape(x)[:1] for x in batch)
            return batch[0].shape[0] or functools.reduce(tf.broadcast_dynamic_shape, sizes)[0]

    def run(self, index: int) -> None:
        (op, number), each = self._description.sources[index], self.described.instructions[index]
        if each.reads_shape and not each.operation.inputs:
            self.run_on_shape(index, self._shape_of(op.inputs[number]) or ())
            return
        if op.type == "ShapeN":  # another of its inputs may not exist whole
            y = op.outputs[number]
            self._new[y._id] = tf.shape(self.tensor(each.operation.inputs[0]), y.dtype)
            return
        self._running.add(op)
        is_large = each.operation.kind is not Kind.GIVEN and any(len(y.shape) > 1 for y in each.operation.outputs)
        if is_large and not self.needs_fixed_sizes:  # a graph would run it beside the range before it, if it could
            op._add_control_inputs([y.op for y in self._latest_end if y.op is not op])
        if op.type in SCATTERS and number and (dense := self._new.get(each.operation.inputs[0].number)) is not None:
            for at, x in enumerate((tf.range(dense.shape[0], dtype=op.inputs[1].dtype), dense), 1):
                op._update_input(at, tf.compat.v1.placeholder_with_default(x, None))  # it expects the sparse shapes

    def run_on_shape(self, index: int, shape: Sequence[Size]) -> None:
        op, number = self._description.sources[index]
        sizes = [tf.cast(size, op.outputs[number].dtype) for size in shape]
        empty, one = tf.zeros([0], op.outputs[number].dtype), tf.ones([], op.outputs[number].dtype)
        found = {"Size": lambda: math.prod(sizes, start=one), "Rank": lambda: one * len(sizes)}
        self._new[op.outputs[number]._id] = found.get(op.type, lambda: tf.stack(sizes) if sizes else empty)()

    def run_on_slice(self, index: int, split: Split, inputs: list[Tensor], first: Size, count: Size) -> list[Tensor]:
        op, outputs = self._description.sources[index].op, self.described.instructions[index].operation.outputs
        if op.type in SCATTERS:
            return [tf.math.unsorted_segment_sum(inputs[0], inputs[1], outputs[0].shape[0])]
        if op.type == axes.RANDOM:
            return [self._noise(op, inputs, first, count)]
        number, axis = splits.SHAPE_INPUT.get(op.type), split.outputs[0]
        if number is not None and axis is not None and not (op.type == "Tile" and split.inputs[0] is not None):
            inputs[number] = self._of_slice(inputs[number], len(outputs[0].shape), axis, count)
        # A graph runs whatever is ready. It would copy every convolution's input for its gradient in the forward pass.
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies([y for y in self._latest_convolution if y.graph is graph]):
            if convolutions.replaces(op):
                results = [convolutions.gradient(op, inputs)]
            else:
                results = inputs if op.type == "EnsureShape" else autodiff.repeat(op, inputs, {})
        if "Conv" in op.type and not self.needs_fixed_sizes:
            self._latest_convolution = results
        for y, result, axis in zip(op.outputs, results, split.outputs, strict=True):
            result.set_shape(self._static(y, axis))
        return results

    def wait(self, index: int, tensors: list[Tensor], after: Sequence[Tensor]) -> list[Tensor]:
        return order.barrier(tensors, [x for x in after if order.can_wait(x)])

    def end_range(self, indices: range, last: Sequence[Tensor]) -> None:
        self._ends |= {self._description.sources[index].op: last for index in indices}
        self._latest_end = last

    def is_whole(self, x: Value) -> bool:
        tensor = self._description.tensors.get(x.number)
        return x.number in self._new or (tensor is not None and tensor.op in self._running)

    def tensor(self, x: Value) -> Tensor:
        return self._new[x.number] if x.number in self._new else self._description.tensors[x.number]

    def shared(self, x: Value) -> Tensor:
        """An axis or a size must stay a constant."""
        tensor = self.tensor(x)
        return (
            autodiff.repeat(tensor.op, [], {})[0]
            if tensor.op.type == "Const" and x.size < 64
            else autodiff.copy(tensor)
        )

    def assign(self, y: Value, tensor: Tensor) -> None:
        self._new[y.number] = tensor

    def dtype(self, y: Value) -> str:
        return self._description.dtypes[y.number].name

    def shape(self, y: Value) -> list[Size] | None:
        return self._shape_of(self._description.tensors[y.number]) if y.number >= 0 else list(y.shape)

    def sizes(self, x: Tensor, rank: int) -> list[Size]:
        known = x.shape.with_rank(rank)
        return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(known)]

    def slice(self, x: Value, axis: int, first: Size, count: Size) -> Tensor:
        whole = self.tensor(x)
        sizes = self.sizes(whole, len(x.shape))
        each = sizes[axis] // self.batch_size
        begin, sizes[axis] = [first * each if at == axis else 0 for at in range(len(sizes))], count * each
        return tf.ensure_shape(tf.slice(whole, begin, sizes), self._static(self._description.tensors[x.number], axis))

    def with_slice(self, whole: Tensor, part: Tensor, axis: int, first: Size) -> Tensor:
        rank = whole.shape.rank
        start = first * (self.sizes(whole, rank)[axis] // self.batch_size)
        begin = tf.stack([start if at == axis else 0 for at in range(rank)])
        if self.needs_fixed_sizes:
            return tf.ensure_shape(xla.dynamic_update_slice(whole, part, begin), whole.shape)
        places = {"begin": begin, "end": begin + tf.shape(part), "strides": [1] * rank}
        return tf.raw_ops.TensorStridedSliceUpdate(input=whole, value=part, **places)

    def rewire(self) -> None:
        """From the results back. What only the replaced tensors needed is then pruned."""
        roots = [*(y.op for y in self._graph.outputs), *(op for op in self._graph.get_operations() if op._is_stateful)]
        seen, stack = set(roots), list(roots)
        places = {source.op: index for index, source in enumerate(self._description.sources)}
        while stack:
            op = stack.pop()
            for number, x in enumerate(op.inputs):
                if x._id in self._new:
                    op._update_input(number, self._new[x._id])
            if dropped := [each for each in op.control_inputs if each in places and each not in self._running]:
                waits = [each for each in op.control_inputs if each not in dropped]
                is_later = (each for each in dropped if self._ends.get(each) is not self._ends.get(op))
                waits += [y.op for each in is_later for y in self._ends.get(each, ()) if op in places]
                op._remove_all_control_inputs()
                op._add_control_inputs(list(dict.fromkeys(waits)))
            stack += (new := {*(x.op for x in op.inputs), *op.control_inputs} - seen)
            seen |= new

    def _shape_of(self, x: Tensor) -> list[Size] | None:
        if x.shape.is_fully_defined():
            return x.shape.as_list()
        found = self._description.shape(x)
        return None if found is None else [size * self.batch_size if grows else size for size, grows in found]

    def _static(self, x: Tensor, axis: int | None) -> tf.TensorShape:
        """What is certain of the shape of a slice of it."""
        found = self._description.shape(x)
        sizes = x.shape if found is None else tf.TensorShape([None if grows else size for size, grows in found])
        return (
            sizes if axis is None or not sizes.rank else sizes[:axis].concatenate([None]).concatenate(sizes[axis + 1 :])
        )

    def _of_slice(self, shape: Tensor, rank: int, axis: int, count: Size) -> Tensor:
        """A size of -1, which stands for the rest, stays as it is."""
        sizes = tf.unstack(tf.reshape(shape, [rank]))
        size, count = (tf.cast(each, shape.dtype) for each in (self.batch_size, count))
        sizes[axis] = tf.maximum(sizes[axis] // size * count, -1)
        return tf.stack(sizes)

    def _noise(self, op: tf.Operation, inputs: list[Tensor], first: Size, count: Size) -> Tensor:
        shape, key, counter, _ = inputs
        y, algorithm = op.outputs[0], int(tf.get_static_value(op.inputs[3]))
        sizes = self._of_slice(tf.cast(shape, tf.int32), shape.shape[0], 0, 1)
        rows = philox.uniform_rows(key, counter, algorithm, y.dtype, [1, 0, tf.reduce_prod(sizes)], first, count)
        return tf.ensure_shape(tf.reshape(rows, tf.concat([sizes[:1] * count, sizes[1:]], 0)), self._static(y, 0))
