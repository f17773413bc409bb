"""Recomputation in a graph that is differentiated from outside: a branch, a loop's body, or a `tf.function`.

TensorFlow builds such a gradient in a second graph, and the first one keeps every tensor that the second one uses.
That cannot be undone afterwards. So the copies are put in while the second graph is being built.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops as tf_ops

from zoo.backend.interface import Tensor
from zoo.backend.tf.autodiff import is_differentiable
from zoo.backend.tf.replay.forward_graph import SHAPE_OPS, ForwardGraph, Replay, Segment


def prepare(forward: ForwardGraph, outputs: Sequence[Tensor]) -> None:
    """Have each operation whose result leaves a segment, or is a maximum, say when its gradient arrives."""
    leaving = {*(y.op for y in outputs), *filter(forward.has_winner, forward.ops)}
    for op in forward.ops:
        leaving.update(x.op for x in op.inputs if forward.segments_of[x.op] != forward.segments_of[op])
    for op in leaving:
        with contextlib.suppress(LookupError):  # it has no gradient, and TensorFlow will say so if one is needed
            if forward.segments_of[op] and (gradient := tf_ops.get_gradient_function(op)):
                op._gradient_function = _announcing(forward, gradient)


def _announcing(forward: ForwardGraph, gradient: Callable[..., Any]) -> Callable[..., Any]:
    def announce(op: tf.Operation, *upstream: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        if op in forward.position and graph is not op.graph:
            backward_graphs = graph._zoo_backward = getattr(graph, "_zoo_backward", {})
            if forward not in backward_graphs:
                backward_graphs[forward] = _BackwardGraph(graph, forward)
            with backward_graphs[forward].differentiating(op, upstream):
                return gradient(op, *upstream)
        return gradient(op, *upstream)

    return announce


class _BackwardGraph:
    """Gives each new operation of `graph` copies of the activations that it asks for."""

    def __init__(self, graph: Any, forward: ForwardGraph) -> None:
        self._forward, self._create = forward, graph._create_op_internal
        self._arrived: dict[Segment, list[Tensor]] = {}
        self._replays: dict[Segment, Replay] = {}
        self._results: list[Tensor] = []  # of the operations that have used the latest replay
        self._compared: dict[int, Segment] = {}
        self._is_copying = False
        graph._create_op_internal = self._create_with_copies

    @contextlib.contextmanager
    def differentiating(self, op: tf.Operation, upstream: Sequence[Any]) -> Iterator[None]:
        for segment in self._forward.segments_of[op]:
            self._arrived.setdefault(segment, []).extend(filter(is_differentiable, upstream))
        if self._forward.has_winner(op):  # its gradient compares the two, so they must come from one run
            self._compared = dict.fromkeys(map(id, (op.inputs[0], op.outputs[0])), self._forward.segments_of[op][-1])
        try:
            yield
        finally:
            self._compared = {}

    def _create_with_copies(self, op_type: str, inputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> tf.Operation:
        if self._is_copying or op_type in SHAPE_OPS:
            return self._create(op_type, inputs, *args, **kwargs)
        self._is_copying = True
        try:
            with tf.control_dependencies(None):
                copies = [self._supply(x, self._compared.get(id(x))) for x in inputs]
        finally:
            self._is_copying = False
        op = self._create(op_type, copies, *args, **kwargs)
        if any(copy is not x for copy, x in zip(copies, inputs, strict=True)):
            self._results += filter(is_differentiable, op.outputs)
        return op

    def _supply(self, tensor: Tensor, source: Segment | None = None) -> Tensor:
        owner = source or (self._forward.owner(tensor) if tf.is_symbolic_tensor(tensor) else None)
        if owner not in self._arrived:
            return tensor
        if owner not in self._replays:
            self._replays[owner] = self._replay(owner)
        return self._replays[owner].value(tensor)

    def _replay(self, segment: Segment) -> Replay:
        forward = self._forward
        ops = forward.ops[segment.start : segment.stop]
        owned = [y for op in ops for y in (*op.inputs, *op.outputs) if forward.owner(y) is segment]
        winners = [op.outputs[0] for op in ops if forward.has_winner(op) and forward.segments_of[op][-1] is segment]
        inputs = forward.inputs_for(segment, [*owned, *winners])
        after, self._results = [*self._arrived[segment], *(y for y in self._results if not y.consumers())], []
        return Replay(forward, segment, inputs, self._supply, after)
