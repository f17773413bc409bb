"""Recomputation in a graph that is differentiated from outside: a branch, a loop's body, or a `tf.function`.

TensorFlow builds such a gradient in a second graph, and the first one keeps every tensor that the second one uses.
That cannot be undone afterwards. So the copies are put in while the second graph is being built.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops as tf_ops

from zoo.backend.tf.autodiff import Tensor, is_differentiable
from zoo.backend.tf.replay.forward_graph import SHAPE_OPS, ForwardGraph, Replay, Segment


def prepare(forward: ForwardGraph, outputs: Sequence[Tensor]) -> None:
    """Have each operation whose result leaves a segment say when its gradient arrives."""
    leaving = {y.op for y in outputs}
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
            backward_graphs[forward].reach(op, upstream)
        return gradient(op, *upstream)

    return announce


class _BackwardGraph:
    """Gives each new operation of `graph` copies of the activations that it asks for."""

    def __init__(self, graph: Any, forward: ForwardGraph) -> None:
        self._forward, self._create = forward, graph._create_op_internal
        self._arrived: dict[Segment, list[Tensor]] = {}
        self._replays: dict[Segment, Replay] = {}
        self._results: list[Tensor] = []  # of the operations that have used the latest replay
        self._is_copying = False
        graph._create_op_internal = self._create_with_copies

    def reach(self, op: tf.Operation, upstream: Sequence[Any]) -> None:
        for segment in self._forward.segments_of[op]:
            self._arrived.setdefault(segment, []).extend(filter(is_differentiable, upstream))

    def _create_with_copies(self, op_type: str, inputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> tf.Operation:
        if self._is_copying or op_type in SHAPE_OPS:
            return self._create(op_type, inputs, *args, **kwargs)
        self._is_copying = True
        try:
            with tf.control_dependencies(None):
                copies = [self._supply(x) for x in inputs]
        finally:
            self._is_copying = False
        op = self._create(op_type, copies, *args, **kwargs)
        if any(copy is not x for copy, x in zip(copies, inputs, strict=True)):
            self._results += filter(is_differentiable, op.outputs)
        return op

    def _supply(self, tensor: Tensor) -> Tensor:
        owner = self._forward.owner(tensor) if tf.is_symbolic_tensor(tensor) else None
        if owner not in self._arrived:
            return tensor
        if owner not in self._replays:
            self._replays[owner] = self._replay(owner)
        return self._replays[owner].value(tensor)

    def _replay(self, segment: Segment) -> Replay:
        forward = self._forward
        members = (y for op in forward.ops[segment.start : segment.stop] for y in (*op.inputs, *op.outputs))
        inputs = forward.inputs_for(segment, [y for y in members if forward.owner(y) is segment])
        after, self._results = [*self._arrived[segment], *(y for y in self._results if not y.consumers())], []
        return Replay(forward, segment, inputs, self._supply, after)
