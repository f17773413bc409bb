"""Reading a traced loop: how many steps it takes, and what it carries from one to the next."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import tensor_util

from zoo.backend.interface import Tensor

TYPES = {"While", "StatelessWhile"}
_DIRECTIONS = {"Less": 1, "LessEqual": 1, "Greater": -1, "GreaterEqual": -1}


Arguments = Mapping[int, Tensor]  # for the id of each input of the functions around an operation, the caller's tensor


def graphs_of(op: tf.Operation) -> Iterator[tuple[Any, Arguments]]:
    """The functions that it calls."""
    for value in op.node_def.attr.values() if op.type.endswith(("If", "Case", "PartitionedCall")) else ():
        for function in [value.func] if value.HasField("func") else value.list.func:
            graph = op.graph._get_function(function.name).graph
            yield graph, dict(zip(map(id, graph.inputs[::-1]), list(op.inputs)[::-1], strict=False))


class While:
    """Its inputs and its outputs are a counter, the most steps or -1, the user's variables, and what it captures.

    Each is named by its place among those. A `TensorArray` is a list, which is one tensor of the type `variant`.
    """

    def __init__(self, op: tf.Operation, arguments: Arguments | None = None) -> None:
        self.op, self.inputs = op, list(op.inputs)
        self._given = [_outermost(x, arguments or {}) for x in self.inputs]
        self.cond, self.body = (op.graph._get_function(op.get_attr(name).name).graph for name in ("cond", "body"))
        places = range(2, len(self.inputs))
        self.carried = [at for at in places if self.body.outputs[at] is not self.body.inputs[at]]
        self.changing = [at for at in self.carried if _source(self.body.outputs[at]) is not self.body.inputs[at]]
        self.results = [at for at in self.changing if self._is_only_written(at)]
        self.state = [at for at in self.changing if at not in self.results]

    def steps(self) -> int | None:
        """The most that it can take, if that is known before it runs."""
        most = _value(self._given[1])
        return most if most is not None and most >= 0 else self._steps_while(self.cond.outputs[0])

    def arguments(self) -> Arguments:
        """Those of its body that are the same in every step."""
        return {id(self.body.inputs[at]): x for at, x in enumerate(self._given) if at and at not in self.changing}

    def items(self, at: int) -> tuple[int | None, Tensor | None]:
        """For a list: its length if that is known, and a tensor like those in it."""
        maker = _source(self._given[at], "TensorListSetItem").op
        length = _value(maker.inputs[1]) if maker.type == "TensorListReserve" else None
        if maker.type == "TensorListFromTensor" and maker.inputs[0].shape.rank:
            length = maker.inputs[0].shape[0]
        for user in self.body.inputs[at].consumers():
            if user.type in ("TensorListGetItem", "TensorListSetItem"):
                return length, user.inputs[2] if "Set" in user.type else user.outputs[0]
        return length, None

    def collected(self) -> Iterator[tuple[Tensor, int, Tensor]]:
        """Once it has a gradient: each list that it fills for that, the list's length, and a tensor like its items."""
        for y, x, made in zip(self.op.outputs, self.inputs, self.body.outputs, strict=True):
            if x.op.type == "EmptyTensorList" and (push := _source(made).op).type == "TensorListPushBack":
                most = _value(x.op.inputs[1])
                yield y, most if most is not None and most >= 0 else self.steps() or 0, push.inputs[1]

    def _is_only_written(self, at: int) -> bool:
        """Whether it is a list of results, whose items neither a step nor its gradient reads."""
        x, last = self.body.inputs[at], self.body.outputs[at]
        while x is not last and len(users := x.consumers()) == 1 and users[0].inputs[0] is x:
            is_write = users[0].type == "TensorListSetItem" and not users[0].get_attr("resize_if_index_out_of_bounds")
            if not (is_write or users[0].type == "Identity"):
                break
            x = users[0].outputs[0]
        return x is last

    def _steps_while(self, condition: Tensor) -> int | None:
        """If it compares a variable that moves by a fixed amount with a fixed limit."""
        test = _source(condition).op
        if test.type == "LogicalAnd":
            return min((steps for steps in map(self._steps_while, test.inputs) if steps is not None), default=None)
        if test.type not in _DIRECTIONS:
            return None
        (left, rise), (right, fall) = (self._progress(self.cond, x) for x in test.inputs)
        if left is None or right is None or (speed := _DIRECTIONS[test.type] * (rise - fall)) <= 0:
            return None
        steps = _DIRECTIONS[test.type] * (right - left) / speed
        is_exact = test.inputs[0].dtype.is_integer  # a sum of floats may fall just short of its limit
        return max(math.ceil(steps) + (not is_exact or ("Equal" in test.type and steps.is_integer())), 0)

    def _progress(self, graph: Any, x: Tensor) -> tuple[float | None, float]:
        """For a number in the body or the condition: its first value, and what each step adds to it."""
        at = next((at for at, each in enumerate(graph.inputs) if each is _source(x)), None)
        if at is None or (at and at not in self.changing):
            return _value(x if at is None else self._given[at]), 0
        update = _source(self.body.outputs[at]).op
        if graph is self.cond and update.type in ("AddV2", "Sub") and _source(update.inputs[0]) is self.body.inputs[at]:
            amount, _ = self._progress(self.body, update.inputs[1])
            if amount is not None:
                return _value(self._given[at]), -amount if update.type == "Sub" else amount
        return None, 0


def _source(x: Tensor, *through: str) -> Tensor:
    while x.op.type in ("Identity", *through):
        x = x.op.inputs[0]
    return x


def _outermost(x: Tensor, arguments: Arguments) -> Tensor:
    while id(_source(x)) in arguments:
        x = arguments[id(_source(x))]
    return x


def _value(x: Tensor) -> Any:
    found = tensor_util.try_evaluate_constant(_source(x)) if x.shape.rank == 0 else None
    return None if found is None else found.item()
