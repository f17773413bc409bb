"""Noting each operation that some Python runs, eagerly or into a graph. No tensor is held."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from zoo.backend.interface import Tensor
from zoo.backend.tf import autodiff, costs, loops, tracing
from zoo.backend.tf.replay import choices, eager, effects, fused, loop_costs, stretches
from zoo.plan.trace import Loop, Operation, Value


class Recording:
    """See `interface.Recording`. In eager mode it comes with a log, which it may restart if it `owns_log`."""

    def __init__(self, log: eager.Log | None = None, owns_log: bool = False) -> None:
        self.operations: list[Operation] = []
        self.marks: list[int] = []
        self.results: list[Value] = []
        self.after_product: Callable[[], None] = lambda: None
        self.expected_length: Callable[[Loop], int | None] = lambda _: None
        self._loops: dict[int, tf.Operation] = {}  # by their index among the operations
        self._graph, self._log, self._owns_log = tracing.current_graph(), log, owns_log
        self._thread = threading.get_ident()  # the threads of a strategy's replicas share their callbacks
        self._choices = choices.Choices(outside=choices.Origin.ROUNDED)
        self._passes: list[list[int]] = []  # each one's start and, once a gradient has followed, its stop
        self.positions = [self._position()]  # in the graph or the log, between our operations

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        op_callbacks.add_op_callback(self._observe)
        try:
            with fused.dividing(lambda loop: self.expected_length(loop) if self.is_current() else None):
                yield
        finally:
            op_callbacks.remove_op_callback(self._observe)
        self._catch_up()

    def mark(self) -> None:
        self._catch_up()
        self.marks.append(len(self.operations))

    def forward_passes(self) -> list[range]:
        return [range(*(*each, len(self.operations))[:2]) for each in self._passes]

    def is_current(self) -> bool:
        return tracing.current_graph() is self._graph

    def expect(self, is_replayed: bool) -> None:
        if self._log and self._owns_log:
            self._log.restart(is_replayed)

    def divide(self, index: int, length: int) -> None:
        if (op := self._loops[index]).type in loops.TYPES:
            stretches.divide(op, length)

    def _position(self) -> int:
        return len(self._log.calls) if self._log else self._graph.num_operations()

    def _catch_up(self, besides: tf.Operation | None = None) -> None:
        """No callback tells of a call of a `tf.function` in a graph."""
        for op in () if self._log else self._graph.operations[self.positions[-1] :]:
            if op.type.endswith("PartitionedCall") and op.outputs and op is not besides:
                self._add(op.type, op.inputs, op.outputs, is_strided=False)
                self.positions[-1] = op._id_value  # operations are numbered from 1
        if besides is None:
            self.positions[-1] = self._position()

    def _observe(self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not outputs:
            return None
        is_traced, op_type = tracing.is_tracing(), tf.compat.as_str(op_type)
        if threading.get_ident() == self._thread:
            # A loop is on the tape once another operation follows it.
            is_after_loop = len(self.operations) - 1 in self._loops
            if is_after_loop and (length := self.expected_length(self.operations[-1].loops[0])):
                self.divide(len(self.operations) - 1, length)
            if is_own := self.is_current():
                self._catch_up(outputs[0].op) if is_traced else None
                self._follow_passes(is_traced and "gradient_tape" in outputs[0].name)
            is_strided = op_type.startswith("Conv2D") and _strides(attrs, outputs[0])[1] > 1
            tensors = [x for x in tf.nest.flatten(inputs) if isinstance(x, tf.Tensor)]
            self._add(op_type, tensors, outputs, is_strided, is_inner=not is_own)
            if self._log and is_own and self.operations[-1].multiplications:
                self.after_product()
        return list(outputs) if is_traced else None  # a graph hands this to the next callback

    def _add(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        is_strided: bool,
        is_inner: bool = False,
    ) -> None:
        op = costs.described(op_type, [*map(costs.value_of, inputs)], [*map(costs.value_of, outputs)], is_strided)
        is_choice = self._choices.is_made_by(op_type, inputs, outputs)
        is_kept = is_choice or (tracing.is_tracing() and not effects.only_reads(outputs[0].op))
        if tracing.is_tracing() and not is_inner and (op := loop_costs.with_loops(op, outputs[0].op)).loops:
            self._loops[len(self.operations)] = outputs[0].op
        self.operations.append(op._replace(is_kept=is_kept, is_inner=is_inner))
        self.positions.append(self.positions[-1] if is_inner else self._position())

    def _follow_passes(self, is_gradient: bool) -> None:
        is_forward = bool(self._passes) and len(self._passes[-1]) == 1
        if autodiff.tape_is_open() and not is_forward:
            self._passes.append([len(self.operations)])
        elif is_forward and is_gradient and not autodiff.tape_is_open():
            self._passes[-1].append(len(self.operations))


def _strides(attrs: Sequence[Any], output: Tensor) -> Sequence[int]:
    return output.op.get_attr("strides") if tracing.is_tracing() else attrs[attrs.index("strides") + 1]
