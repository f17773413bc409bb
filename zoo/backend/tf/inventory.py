"""The activations of a traced training step, read from its graph."""

import dataclasses
import math
import re
from typing import Any

import tensorflow as tf

from zoo.backend.tf import costs
from zoo.backend.tf.replay.forward_graph import SHAPE_OPS, ancestors

_BACKWARD = re.compile(r"(^|/)(gradient_tape|gradients|replay)(_\d+)?/")


@dataclasses.dataclass(frozen=True)
class Activation:
    """A tensor that the forward pass makes."""

    scopes: tuple[str, ...]  # the names of the layers, losses or metrics around its operation, from the outermost
    readers: frozenset[str]  # the outermost scopes of the forward operations that use it
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    is_kept: bool  # the backward pass reads this very tensor, and not a recomputed copy


def activations(program: Any, batch_size: int) -> list[Activation]:
    """Those of a traced function, with `batch_size` for each unknown size. Loops and inner functions are not opened."""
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
        if op.type in costs.VIEWS:
            if id(op.inputs[0]) in origins:
                origins[id(op.outputs[0])] = origins[id(op.inputs[0])]
        elif any(id(x) in origins or (x.op.type == "Placeholder" and x.dtype != tf.resource) for x in op.inputs):
            for y in op.outputs:
                origins[id(y)], readers[id(y)] = y, []

    def described(x: tf.Tensor) -> Activation:
        shape = tuple(batch_size if size is None else size for size in x.shape)
        scopes = frozenset(op.name.partition("/")[0] for op in readers[id(x)] if op not in backward)
        is_kept = not backward.isdisjoint(readers[id(x)])
        return Activation(
            tuple(x.op.name.split("/")[:-1]), scopes, shape, x.dtype.name, math.prod(shape) * x.dtype.size, is_kept
        )

    made = (x for key, x in origins.items() if key in readers and (x.dtype.is_numeric or x.dtype.is_bool))
    return [described(x) for x in made if x.shape.rank]
