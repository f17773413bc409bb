"""The segments of a traced graph: which tensors they can drop, and how to compute those again."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import handle_data_util

from zoo.backend import replay_count
from zoo.backend.interface import How, Tensor
from zoo.backend.tf import devices, order
from zoo.backend.tf.replay import effects, instances, operations
from zoo.backend.tf.replay.choices import Choices
from zoo.backend.tf.windows import channels

# They need only a tensor's shape, which they read in the forward pass wherever they stand in the graph.
SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}
# Their gradients need no input, and their results are smaller. So one outside all segments is no reason to keep it.
_SLICES = {"Slice", "StridedSlice"}
# A call counts too, because Keras puts grouped convolutions into a function.
_PRODUCTS = re.compile(r"Conv\dD|DepthwiseConv|.*MatMul|Einsum|.*PartitionedCall")
_COMPARISONS = re.compile(r"Equal|MaxPool(3D)?Grad.*")  # by which a gradient finds a winner
_MOST_FOLDED = 10 * 2**20  # the bytes of the largest result that TensorFlow turns into a constant
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")


@dataclasses.dataclass(eq=False)
class Segment:
    """The operations that were traced from position `start` up to `stop`."""

    start: int
    stop: int = 0
    how: How = How.REPLAY
    firm: bool = False  # see `order.barrier`
    device: str | None = None  # of a replica, since the replicas take turns to add operations to one graph
    slices: list[tuple[Tensor, Tensor, int]] = dataclasses.field(default_factory=list)  # (input, output, first channel)
    enclosing: tuple["Segment", ...] = ()  # from the outermost, and ending with this one
    is_kept: bool = False  # it orders the backward pass like any other, but drops nothing

    def shares_device(self, op: tf.Operation) -> bool:
        """Whether the operation is on its device. Asking an operation for that is slow."""
        return self.device is None or self.device == op.device


class ForwardGraph:
    """What a finished graph's forward passes do with each tensor.

    A tensor's *owner* is the innermost segment that both makes it and holds all of its uses in the forward pass. Only
    the backward pass needs it after that, so the owner's replay can supply it. A tensor without an owner is kept.
    """

    def __init__(self, graph: Any, segments: Sequence[Segment]) -> None:
        self.ops: list[tf.Operation] = graph.get_operations()
        self.position = {op: position for position, op in enumerate(self.ops)}
        self.segments_of = self._nested(segments)
        self.live = ancestors([*(y.op for y in graph.outputs), *(op for op in self.ops if op._is_stateful)])
        self.gradient_ops = {op for op in self.live if not self.segments_of[op] and _GRADIENT_SCOPE.search(op.name)}
        self._last_gradient = max(map(self.position.__getitem__, self.gradient_ops), default=-1)
        self.static: set[tf.Operation] = set()  # those that depend only on constants and shapes
        self._constant = _constants_among(self.ops)
        self.backward_uses: dict[tf.Operation, list[int]] = collections.defaultdict(list)  # the numbers of its inputs
        self._last_use: dict[int, tf.Operation] = {}
        self._repeatable = dict.fromkeys(_choices_among(self.ops), False)
        self._holders: dict[int, tuple[Segment, ...]] = dict.fromkeys(map(id, graph.outputs), ())
        self._sort_uses()
        self.compared = dict(self._comparisons())
        self._products = self._kept_products()
        self._slices = {
            id(part): (segment, whole, start)
            for segment in segments
            for part, whole, start in segment.slices
            if self._can_slice(segment, part, whole)
        }
        for segment, whole, _ in self._slices.values():  # its replay starts from the whole, and so cannot supply that
            self._holders[id(whole)] = self._holders_of(whole)[: len(segment.enclosing) - 1]

    def owner(self, tensor: Tensor) -> Segment | None:
        if id(tensor) in self._slices:
            found = self._slices[id(tensor)][0]
        elif (holders := self._holders_of(tensor)) and self._is_recomputed(tensor):
            found = holders[-1]
        else:
            return None
        return None if found.is_kept else found

    def trace_back(
        self, segment: Segment, wanted: Iterable[Tensor], known: Collection[int] = ()
    ) -> tuple[list[tf.Operation], list[Tensor], list[Tensor]]:
        """What it takes to recompute `wanted`: operations in order, tensors to slice, and tensors to start from."""
        ops, sliced, inputs = set(), [], []
        seen: set[int] = set()
        stack = list(wanted)
        while stack:
            tensor = stack.pop()
            if id(tensor) in seen or id(tensor) in known:
                continue
            seen.add(id(tensor))
            if id(tensor) in self._slices and self.owner(tensor) is segment:
                sliced.append(tensor)
            elif segment.is_kept or self._products.get(id(tensor)) is segment:
                inputs.append(tensor)
            elif segment in self.segments_of[tensor.op] and self._is_recomputed(tensor):
                ops.add(tensor.op)
                stack.extend(tensor.op.inputs)
            else:
                inputs.append(tensor)
        return sorted(ops, key=self.position.__getitem__), sliced, inputs

    def inputs_for(self, segment: Segment, wanted: Iterable[Tensor]) -> list[Tensor]:
        """The tensors from which a replay of `segment` gets `wanted`."""
        _, sliced, inputs = self.trace_back(segment, wanted)
        return list({id(x): x for x in (*inputs, *(self.slice_of(part)[0] for part in sliced))}.values())

    def slice_of(self, part: Tensor) -> tuple[Tensor, int]:
        return self._slices[id(part)][1:]

    def has_winner(self, op: tf.Operation) -> bool:
        """Whether it is in a segment, and its gradient compares its input with its result."""
        return bool(self.segments_of[op]) and operations.picks_winner(op.type)

    def leads_to_gradient(self, segment: Segment) -> bool:
        """Whether a backward pass follows it before any other segment, convolution or matrix product does."""
        later = (op for op in self.ops[segment.stop :] if op in self.live and segment.shares_device(op))
        weighty = (op for op in later if op in self.gradient_ops or self.segments_of[op] or _PRODUCTS.match(op.type))
        return next(weighty, None) in self.gradient_ops

    def later_writes(self, op: tf.Operation) -> list[tf.Operation]:
        """The operations after this one that change a variable which it reads."""
        return [
            other
            for handle in op.inputs
            if handle.dtype == tf.resource
            for other in handle.consumers()
            if self.position.get(other, -1) > self.position[op]
            and not effects.only_reads(other)
            and handle in auto_control_deps_utils.get_read_write_resource_inputs(other)[1]
        ]

    def _nested(self, segments: Sequence[Segment]) -> dict[tf.Operation, tuple[Segment, ...]]:
        """The segments around each operation, from the outermost. One that straddles another's end is left out."""
        around: dict[tf.Operation, tuple[Segment, ...]] = dict.fromkeys(self.ops, ())
        for segment in sorted(segments, key=lambda segment: (segment.start, -segment.stop)):
            members = [op for op in self.ops[segment.start : segment.stop] if segment.shares_device(op)]
            if len(outer := {around[op] for op in members}) == 1:
                segment.enclosing = (*outer.pop(), segment)
                around.update(dict.fromkeys(members, segment.enclosing))
        return around

    def _sort_uses(self) -> None:
        """A use belongs to a backward pass if one has begun since the tensor was made."""
        last_gradient = -1
        for position, op in enumerate(self.ops):
            if op in self.gradient_ops:
                last_gradient = position
            if op.type == "Const" or op.type in SHAPE_OPS:
                self.static.add(op)
                continue
            if op.inputs and operations.is_pure(op.type) and all(x.op in self.static for x in op.inputs):
                self.static.add(op)
            for number, x in enumerate(op.inputs if op in self.live else ()):
                if not self.segments_of[op] and self.position[x.op] <= last_gradient:
                    self.backward_uses[op].append(number)
                elif self.segments_of[op] or op.type not in _SLICES:
                    pairs = zip(self._holders_of(x), self.segments_of[op], strict=False)
                    self._holders[id(x)] = tuple(own for own, other in pairs if own is other)
                    self._last_use[id(x)] = op

    def _comparisons(self) -> Iterator[tuple[tuple[tf.Operation, int], Segment]]:
        """The inputs of gradient operations that compare a maximum with its candidates, and the segment to supply both.

        If one came from the first run and the other from a replay, which may round otherwise, no candidate would win.
        """
        for op in filter(self.has_winner, self.ops):
            x, y = op.inputs[0], op.outputs[0]
            stack = [user for user in x.consumers() if user in self.backward_uses and _COMPARISONS.match(user.type)]
            while stack:
                user = stack.pop()
                for number, read in enumerate(user.inputs):
                    if read is x or read is y:
                        yield (user, number), self.segments_of[op][-1]
                    elif read.op in self.gradient_ops and read.op.type in ("Reshape", "GatherV2", "SelectV2"):
                        stack += [read.op] if _COMPARISONS.match(user.type) or user.type == "SelectV2" else []

    def _kept_products(self) -> dict[int, Segment]:
        """The tensors that a segment gives up because it is a cheap replay, each with that segment."""
        kept, follows_product = {}, set[tf.Operation]()
        for op in self.ops:
            around = self.segments_of[op]
            if len(around) < 2 or around[-2].how is not How.CHEAP_REPLAY:
                continue
            makers = (x.op for x in op.inputs if self.segments_of[x.op] == around)
            if _PRODUCTS.match(op.type) or not follows_product.isdisjoint(makers):
                follows_product.add(op)
                for y in op.outputs:
                    if len(holders := self._holders_of(y)) < len(around):
                        kept[id(y)], self._holders[id(y)] = around[-2], holders[: len(around) - 2]
        return kept

    def _holders_of(self, tensor: Tensor) -> tuple[Segment, ...]:
        return self._holders.get(id(tensor), self.segments_of.get(tensor.op, ()))

    def _can_slice(self, segment: Segment, part: Tensor, whole: Tensor) -> bool:
        """Not if a later layer uses the part too, or if an enclosing replay would need it to make the whole."""
        last_use, outer = self._last_use.get(id(part)), segment.enclosing[:-1]
        if last_use is None or segment not in self.segments_of[last_use] or part is whole:
            return False
        return self.segments_of[part.op][: len(outer)] == outer

    def _is_recomputed(self, tensor: Tensor) -> bool:
        op = tensor.op
        # Reading a variable copies nothing. XLA must know a shape as it compiles, and a shape takes no memory.
        is_given = op.type in ("Const", "Placeholder", "ReadVariableOp")
        is_free = is_given or (op in self.static and tensor.shape.rank in (0, 1))
        # TensorFlow works such a tensor out once and holds it for good. It would do so again for each replay's copy.
        is_folded = op in self._constant and (tensor.shape.num_elements() or 0) * tensor.dtype.size <= _MOST_FOLDED
        if is_free or is_folded or tensor.dtype == tf.resource or hasattr(op, "is_kept"):
            return False
        if op not in self._repeatable:
            self._repeatable[op] = operations.is_pure(op.type) or (
                bool(self.gradient_ops)  # in another graph, nothing would hold back the writes
                and effects.only_reads(op)
                and all(self.position[write] > self._last_gradient for write in self.later_writes(op))
            )
        return self._repeatable[op]


class Replay:
    """Copies of a segment's operations, in the graph that is being traced. They run only after the tensors `after`.

    `supply` gives the tensor that stands for each of `inputs`: the original, or a copy from an enclosing replay.
    """

    def __init__(
        self,
        forward: ForwardGraph,
        segment: Segment,
        inputs: Sequence[Tensor],
        supply: Callable[[Tensor], Tensor],
        after: Sequence[Tensor],
    ) -> None:
        self._forward, self._segment = forward, segment
        self._values = {id(x): supply(x) for x in inputs}
        waiting = [id(x) for x in inputs if order.can_wait(x) and x.op not in forward.static]
        with tf.device(segment.device), tf.name_scope("replay/"):
            # A barrier counts as done before its results exist, so a control dependency must be on a reader of those.
            self._after = [tf.identity(x).op for x in after]
            flat = {id(x): x.shape for x in inputs if is_transposed_by_xla(x)}
            early = [tf.reshape(self._values[key], [-1]) if key in flat else self._values[key] for key in waiting]
            for key, late in zip(waiting, order.barrier(early, after, segment.firm), strict=True):
                self._values[key] = tf.reshape(late, flat[key]) if key in flat else late
        self._late = set(waiting)

    def value(self, tensor: Tensor) -> Tensor:
        """A tensor with the same value, which the forward pass need not keep."""
        ops, sliced, _ = self._forward.trace_back(self._segment, [tensor], self._values)
        for part in sliced:
            whole, start = self._forward.slice_of(part)
            with tf.device(part.device), tf.name_scope("replay/"):
                self._add(part, channels(self._values[id(whole)], start, part.shape[-1]))
        for op in ops:
            replay_count.add(self._segment)
            for original, copy in zip(op.outputs, self._copy(op).outputs, strict=True):
                if id(original) not in self._values:
                    self._add(original, self._finished(original, copy))
        return self._values[id(tensor)]

    def _finished(self, original: Tensor, copy: Tensor) -> Tensor:
        """A result of a nested segment gets a barrier, or XLA would keep its inputs and compute it for each use."""
        is_nested = self._forward.segments_of[original.op][-1] is not self._segment
        if not (is_nested and self._forward.owner(original) is self._segment and order.can_wait(copy)):
            return copy
        with tf.device(original.device), tf.name_scope("replay/"):
            return order.barrier([copy])[0]

    def _add(self, original: Tensor, copy: Tensor) -> None:
        copy.set_shape(original.shape)
        handle_data_util.copy_handle_data(original, copy)
        self._values[id(original)] = copy
        self._late.add(id(original))

    def _copy(self, op: tf.Operation) -> tf.Operation:
        # No barrier holds a list back, and a loop starts on its list before its other inputs are there.
        waits = any(id(x) in self._late for x in op.inputs) and all(x.dtype != tf.variant for x in op.inputs)
        controls = [] if waits else self._after
        if op._is_stateful:
            controls = [*controls, *op.control_inputs]
        attrs = {name: value for name, value in op.node_def.attr.items() if name != "_class"}  # colocation, by name
        inputs = [self._values[id(x)] for x in op.inputs]
        graph = tf.compat.v1.get_default_graph()
        instances.make_own(op.type, attrs, graph)
        with graph.device(op.device), graph.control_dependencies(controls):
            copy = graph._create_op_internal(op.type, inputs, name=f"replay/{op.name}", attrs=attrs)
        copy._gradient_function = op._gradient_function
        for write in self._forward.later_writes(op) if op._is_stateful else ():
            write._add_control_input(copy)
        return copy


def _constants_among(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """Those that depend only on constants and known shapes, as a table of relative positions does."""
    found: set[tf.Operation] = set()
    for op in ops:
        if op.type in SHAPE_OPS:
            found |= {op} if all(x.shape.is_fully_defined() for x in op.inputs) else set()
        elif op.type == "Const" or (op.inputs and operations.is_pure(op.type) and found >= {x.op for x in op.inputs}):
            found.add(op)
    return found


def _choices_among(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    choices = Choices()
    return [op for op in ops if choices.is_made_by(op.type, op.inputs, op.outputs) and not hasattr(op, "is_certain")]


def is_transposed_by_xla(x: Tensor) -> bool:
    """Whether it is a convolution's kernel, which XLA puts into cuDNN's layout on a GPU.

    Such a kernel passes a barrier as a vector. Otherwise one transposed copy serves both passes, and is kept.
    """
    is_kernel = x.op.type == "ReadVariableOp" and x.shape.is_fully_defined() and len(x.shape) > 2
    return is_kernel and order.can_wait(x) and devices.targets_gpu()


def ancestors(roots: Iterable[tf.Operation]) -> set[tf.Operation]:
    found = set(roots)
    stack = list(found)
    while stack:
        op = stack.pop()
        new = {*(x.op for x in op.inputs), *op.control_inputs} - found
        found |= new
        stack.extend(new)
    return found
