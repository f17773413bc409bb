"""The activations of a traced training step, read from its graph."""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from zoo.backend.interface import Activation
from zoo.backend.tf import costs, loops
from zoo.backend.tf.replay.forward_graph import SHAPE_OPS, ancestors

_BACKWARD = re.compile(r"(^|/)(gradient_tape|gradients|replay)(_\d+)?/")


def activations(program: Any, batch: Sequence[keras.KerasTensor]) -> list[Activation]:
    """Those of a traced function, with the batch's size for each unknown one. Functions are not opened."""
    ops = program.graph.get_operations()
    live = ancestors([*(y.op for y in program.graph.outputs), *(op for op in ops if op._is_stateful)])
    backward: set[tf.Operation] = set()  # with the update, which follows from it
    origins: dict[int, tf.Tensor] = {}  # for each tensor that is an activation or a view of one
    readers: dict[int, list[tf.Operation]] = {}
    for op in filter(live.__contains__, ops):
        if _BACKWARD.search(op.name) or any(x.op in backward for x in op.inputs):
            backward.add(op)
        for x in () if op.type in SHAPE_OPS else op.inputs:
            if id(x) in origins:
                readers[id(origins[id(x)])].append(op)
        if op in backward:
            continue
        if op.type in (*costs.VIEWS, "TensorListFromTensor"):
            if id(op.inputs[0]) in origins:
                origins[id(op.outputs[0])] = origins[id(op.inputs[0])]
        elif any(id(x) in origins or (x.op.type == "Placeholder" and x.dtype != tf.resource) for x in op.inputs):
            for y in op.outputs:
                origins[id(y)], readers[id(y)] = y, []

    def described(x: tf.Tensor, like: tf.Tensor, *steps: int) -> Activation:
        shape = (*steps, *(batch[0].shape[0] if size is None else size for size in like.shape))
        scopes = frozenset(op.name.partition("/")[0] for op in readers[id(x)] if op not in backward)
        is_kept = not backward.isdisjoint(readers[id(x)])
        size = math.prod(shape) * like.dtype.size
        return Activation(tuple(x.op.name.split("/")[:-1]), scopes, shape, like.dtype.name, size, is_kept)

    made = [x for key, x in origins.items() if key in readers]
    lists = (
        each for op in {x.op: None for x in made} if op.type in loops.TYPES for each in loops.While(op).collected()
    )
    read = [(x, x) for x in made if readers[id(x)]]  # a loop also returns the weights that it was given
    found = [*read, *((x, item, steps) for x, steps, item in lists if not _is_weight(item, program))]
    return [described(*each) for each in found if each[1].shape.rank and costs.value_of(each[1]).itemsize]


def _is_weight(item: tf.Tensor, program: Any) -> bool:
    """A graph's list of a weight's values shares their memory. XLA's does not."""
    return item.op.type == "ReadVariableOp" and not program.function_def.attr["_XlaMustCompile"].b
