"""A finished graph in the terms of the planner of slices."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import handle_data_util

from zoo.backend.interface import Tensor
from zoo.backend.tf import allocator, costs, devices, order
from zoo.backend.tf.replay import operations
from zoo.backend.tf.replay.choices import Choices
from zoo.backend.tf.replay.forward_graph import SHAPE_OPS
from zoo.backend.tf.slices import convolutions, splits
from zoo.backend.tf.slices.inference import Inference, Known
from zoo.plan.slices.step import Instruction, Scratch, Split, Step
from zoo.plan.trace import Kind, Operation, Value

# An optimizer's update from a sparse gradient. In slices we sum its rows into a dense one.
SCATTERS = {"ResourceScatterAdd", "ResourceScatterSub"}
_Size = tuple[int, bool]  # a number, and whether it is for each example


class Source(NamedTuple):
    """Where an instruction comes from."""

    op: tf.Operation
    number: int = 0  # of the result, if it stands for just one


class Description:
    """`shapes` are those to plan for, of the tensors in `batch`.

    Where the batch's size is open, the graph is also looked at for a larger one, so that nothing is concluded from
    sizes that are equal by chance. It is looked at for one example too, which shows a size such as `min(batch, 16)`.
    """

    def __init__(self, graph: Any, batch: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
        self.size = size = shapes[0][0]
        self.batch = [x for x, shape in zip(batch, shapes, strict=True) if shape[0] == size]
        self._sizes = [size] if batch[0].shape[0] else [size, 1, 2 * size + 6]
        self._inferences = [Inference(dict(_inputs(batch, shapes, each)), each) for each in self._sizes]
        self.sources: list[Source] = []
        self.tensors: dict[int, Tensor] = {}  # by the numbers of their values
        self.dtypes: dict[int, tf.DType] = {}  # likewise, also of the dense updates, which have no tensor
        self._splits: dict[int, list[Split]] = {}  # by the id of a twin
        self._obstacle: str | None = None
        self._choices, self._indices, instructions = Choices(), dict[tf.Operation, int](), list[Instruction]()
        for op in _in_order(graph):
            for each, number in self._instructions(op, len(instructions)):
                instructions.append(each)
                self.sources.append(Source(op, number))
            self._indices[op] = len(instructions) - 1
        results = [*map(self._value, graph.outputs)]
        is_before_ampere = devices.has_gpu() and (devices.gpu_capability() or (8, 0)) < (8, 0)
        batch = [*map(self._value, self.batch)]
        self.step = Step(instructions, batch, results, self._obstacle, order.in_xla(), is_before_ampere)

    def shape(self, x: Tensor) -> list[_Size] | None:
        """For any batch. None if other sizes than the batch's are open."""
        found = [each.of(x) for each in self._inferences]
        first, last = found[0], found[-1]
        if first.is_guess or last.is_guess or len(first.shape) != len(last.shape):
            return None
        sizes = [(a, False) if a == b else (a // self.size, True) for a, b in zip(first.shape, last.shape, strict=True)]
        for known, batch in zip(found, self._sizes, strict=True):
            if not known.is_guess and known.shape != tuple(size * batch if grows else size for size, grows in sizes):
                return None
        return sizes

    def _value(self, x: Tensor) -> Value:
        self.tensors[x._id], self.dtypes[x._id] = x, x.dtype
        return costs.value_of(x)._replace(shape=self._inferences[0].of(x).shape)

    def _instructions(self, op: tf.Operation, index: int) -> Iterator[tuple[Instruction, int]]:
        after = [self._indices[each] for each in op.control_inputs if each in self._indices]
        is_choice = self._choices.is_made_by(op.type, op.inputs, op.outputs) and "gradient_tape" not in op.name
        if order.is_barrier(op):
            for number, (x, y) in enumerate(zip(op.inputs[-len(op.outputs) :], op.outputs, strict=True)):
                for inference in self._inferences:
                    inference.passes(x, y)
                view = Operation(Kind.VIEW, [self._value(x)], [self._value(y)])
                own = [Split((axis,), (axis,)) for axis in range(len(view.inputs[0].shape))]
                yield Instruction(view, own, barrier=index), number
            return
        attrs = {} if op.type == "Const" else {name: own for name, own in op.node_def.attr.items() if name[0] != "_"}
        twins = [inference.twin(op, attrs) for inference in self._inferences]
        inputs, outputs = [*map(self._value, op.inputs)], [*map(self._value, op.outputs)]
        if op.type in SHAPE_OPS:
            for number, (x, y) in enumerate(zip(inputs, outputs, strict=True)):
                is_known = self.shape(op.inputs[number]) is not None
                yield Instruction(Operation(Kind.OTHER, [] if is_known else [x], [y]), reads_shape=True), number
        elif op.type in SCATTERS and inputs[1].shape and inputs[2].shape[: len(inputs[1].shape)] == inputs[1].shape:
            rows = _rows_of_variable(op.inputs[0])
            dense = inputs[2]._replace(number=-op._id_value, shape=(rows, *inputs[2].shape[len(inputs[1].shape) :]))
            self.dtypes[dense.number] = op.inputs[2].dtype
            own = [Split((axis, axis), (None,)) for axis in range(len(inputs[1].shape))]
            yield Instruction(Operation(Kind.OTHER, inputs[:0:-1], [dense]), own), 0
            yield Instruction(Operation(Kind.OTHER, [dense], ()), after=after), 1
        else:
            self._check_cost(op)
            (found, scratch), is_winner = _costed(op, inputs, outputs), operations.picks_winner(op.type)
            found, own = found._replace(is_kept=is_choice), self._splits_of(op, twins[::2])
            yield Instruction(found, own, after, picks_winner=is_winner, scratch=scratch), 0

    def _splits_of(self, op: tf.Operation, twins: Sequence[tf.Operation | None]) -> list[Split]:
        if twins[0] is None or not (operations.is_pure(op.type) or op.type == splits.UPDATE):
            return []
        for twin in filter(None, twins):
            if id(twin) not in self._splits:
                self._splits[id(twin)] = splits.of(twin)
        own, *others = (self._splits[id(twin)] for twin in twins if twin is not None)
        return [split for split in own if all(split in each for each in others) and self._is_in_proportion(op, split)]

    def _is_in_proportion(self, op: tf.Operation, split: Split) -> bool:
        """Whether the axes that it cuts grow with the batch, as far as we can tell."""
        for x, axis in zip((*op.inputs, *op.outputs), (*split.inputs, *split.outputs), strict=True):
            first, last = self._inferences[0].of(x), self._inferences[-1].of(x)
            if axis is None:
                continue
            if axis >= len(first.shape):
                return False
            is_comparable = len(first.shape) == len(last.shape) and first.is_guess == last.is_guess
            if is_comparable and first.shape[axis] * self._sizes[-1] != last.shape[axis] * self.size:
                return False
        return True

    def _check_cost(self, op: tf.Operation) -> None:
        has_lists = any(y.dtype == tf.variant for y in op.outputs)
        if op.type.endswith("While") or (op.type.endswith(("If", "Case", "PartitionedCall")) and has_lists):
            self._obstacle = f"runs a loop or a branch in {op.name!r}"


def _inputs(batch: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], size: int) -> Iterator[tuple[int, Known]]:
    for x, (first, *rest) in zip(batch, shapes, strict=True):
        is_batch = first == shapes[0][0]
        is_guess = not x.shape[is_batch:].is_fully_defined()
        yield id(x), Known((size if is_batch else first, *rest), x.dtype, is_guess=is_guess)


def _rows_of_variable(handle: Tensor) -> int:
    return handle_data_util.get_resource_handle_data(handle).shape_and_type[0].shape.dim[0].size


def _in_order(graph: Any) -> list[tf.Operation]:
    """The operations that will run. A replay comes where it is first needed, and a shape right after its tensor."""
    ops = graph.get_operations()
    roots = {*(y.op for y in graph.outputs), *(op for op in ops if op._is_stateful)}
    sources = {op: [*(x.op for x in op.inputs), *op.control_inputs] for op in ops}
    live, stack = set(roots), list(roots)
    while stack:
        stack += (new := set(sources[stack.pop()]) - live)
        live |= new
    shapes: dict[tf.Operation, list[tf.Operation]] = {}
    for op in (op for op in ops if op in live and op.type in SHAPE_OPS and len(sources[op]) == 1):
        shapes.setdefault(sources[op][0], []).append(op)
    found: dict[tf.Operation, None] = {}
    stack = [op for op in reversed(ops) if op in live]
    while stack:
        if missing := [op for op in sources[stack[-1]] if op not in found]:
            stack += sorted(missing, key=lambda op: -op._id_value)
        elif (op := stack.pop()) not in found:
            found |= dict.fromkeys([op, *shapes.get(op, ())])
    return list(found)


def _costed(op: tf.Operation, inputs: list[Value], outputs: list[Value]) -> tuple[Operation, Scratch]:
    if op.type in ("Const", "Placeholder", "ReadVariableOp"):
        return Operation(Kind.GIVEN, inputs, outputs), Scratch()
    is_same = op.type in ("Sum", "BroadcastTo", "Tile") and inputs[0].shape == outputs[0].shape
    if op.type in costs.VIEWS or is_same:
        return Operation(Kind.VIEW, inputs, outputs), Scratch()
    name, is_gradient, ends = op.type, "Conv" in op.type and "Backprop" in op.type, (inputs, outputs)
    if is_gradient:  # it is costed from its convolution
        name = name.partition("Backprop")[0]
        ends = [inputs[0], outputs[0]] if "Filter" in op.type else [outputs[0], inputs[1]], [inputs[2]]
    forward = costs.described(name, *ends, is_strided=False)
    kind = Kind.IN_PLACE if op.type in splits.ELEMENTWISE else Kind.OTHER
    found = Operation(kind, inputs, outputs, multiplications=forward.multiplications)
    if op.type == "MaxPoolGrad":  # it pools again, and notes each winner in 64 bits
        return found, Scratch(3 * inputs[2].bytes, 0, 3 * inputs[2].bytes)
    copies = forward.workspace * (devices.targets_gpu() or allocator.uses_onednn() or order.in_xla())
    unfolded = 0 if copies or not is_gradient else forward.scratch
    if convolutions.replaces(op):
        return found, Scratch(copies + unfolded, 0, 3 * (ends[0][0].size / ends[0][0].shape[3]) * _widest(ends[0][1]))
    return found, Scratch(copies + unfolded, unfolded, copies)


def _widest(kernel: Value) -> int:
    """The bytes of one position of its input or its result, whichever has more channels."""
    return max(kernel.shape[2:]) * kernel.itemsize
