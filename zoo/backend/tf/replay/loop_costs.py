"""TensorFlow's loops in the planner's terms."""

from collections.abc import Iterator

import tensorflow as tf

from zoo.backend.tf import costs, loops
from zoo.backend.tf.replay import effects, fused
from zoo.plan.trace import Kind, Loop, Needs, Operation
from zoo.plan.usage import SMALLEST_BUFFER


def with_loops(described: Operation, op: tf.Operation, arguments: loops.Arguments | None = None) -> Operation:
    if not (found := tuple(_loops_in(op, arguments or {}))):
        return described
    # A gradient reaches the weights through their handles.
    inputs = [
        costs.value_of(x)._replace(is_float=True) if x.dtype == tf.resource else costs.value_of(x) for x in op.inputs
    ]
    return described._replace(inputs=inputs, loops=found)


def _loops_in(op: tf.Operation, arguments: loops.Arguments) -> Iterator[Loop]:
    """The one that it is, or those in the functions that it calls."""
    if op.type in loops.TYPES:
        yield _described(loops.While(op, arguments))
    elif op.type == fused.TYPE:
        x, state, _, weights = op.inputs[:4]
        yield fused.described(x, state, weights, op.get_attr("rnn_mode").decode(), op.get_attr("time_major"))
    for graph, own in loops.graphs_of(op):
        known = {**arguments, **own}
        yield from (loop._replace(is_divisible=False) for op in graph.get_operations() for loop in _loops_in(op, known))


def _described(loop: loops.While) -> Loop:
    steps, body, ops = loop.steps(), loop.body, loop.body.get_operations()

    def size(at: int) -> float:
        if body.inputs[at].dtype != tf.variant:
            return costs.bytes_of(body.inputs[at])
        length, item = loop.items(at)
        return 0 if item is None else (length or steps or 1) * costs.bytes_of(item)

    arguments = loop.arguments()
    lists = [at for at, x in enumerate(body.inputs) if x.dtype == tf.variant and at not in loop.carried]
    state = [costs.value_of(body.inputs[at]) for at in loop.state]
    return Loop(
        steps,
        [Operation(Kind.OTHER, state, state, Needs.NOTHING), *(_operation(op, arguments) for op in ops if op.outputs)],
        state=sum(max(size(at), SMALLEST_BUFFER) for at in loop.state),
        sequences=sum(size(at) for at in lists if not costs.value_of(loop.inputs[at]).bytes),  # or they count as inputs
        weights=sum(costs.bytes_of(op.outputs[0]) for op in ops if op.type == "ReadVariableOp"),
        result_lists=sum(map(size, loop.results)),
        gradient_lists=sum(map(size, lists)),
        is_divisible=effects.can_restart(loop.op),
    )


def _operation(op: tf.Operation, arguments: loops.Arguments) -> Operation:
    is_strided = op.type.startswith("Conv2D") and op.get_attr("strides")[1] > 1
    found = costs.described(op.type, [*map(costs.value_of, op.inputs)], [*map(costs.value_of, op.outputs)], is_strided)
    return with_loops(found, op, arguments)
