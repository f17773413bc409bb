"""The shape of every tensor of a graph for inputs of given shapes, and the values of the small ones that hold shapes.

A graph for any batch size says little: even the axes that a gradient sums over are worked out as it runs. So each
operation gets a *twin* in a scratch graph, with inputs of known shapes, and with constants where we know their values.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from zoo.backend.interface import Tensor
from zoo.backend.tf.replay import operations
from zoo.plan.trace import NOMINAL_SIZE

_MOST_VALUES = 64  # of a tensor that may hold a shape


class Known(NamedTuple):
    shape: tuple[int, ...]
    dtype: tf.DType
    values: tuple[Any, ...] | None = None
    is_guess: bool = False  # its shape depends on the data, or on sizes that the step leaves open


class Inference:
    """Give it the operations in their order. `given` has the shapes of the batch's tensors, by their ids."""

    def __init__(self, given: Mapping[int, Known], batch_size: int) -> None:
        self._known, self._batch_size = dict(given), batch_size
        self._scratch = tf.__internal__.FuncGraph("twins")
        self._twins: dict[Any, tuple[tf.Operation | None, list[Known | None]]] = {}

    def of(self, x: Tensor) -> Known:
        if id(x) not in self._known:
            shape = _guessed(x.shape, self._batch_size, 0)
            self._known[id(x)] = Known(shape, x.dtype, is_guess=not x.shape.is_fully_defined())
        return self._known[id(x)]

    def passes(self, x: Tensor, y: Tensor) -> None:
        self._known[id(y)] = self.of(x)

    def twin(self, op: tf.Operation, attrs: Mapping[str, Any]) -> tf.Operation | None:
        """None if it has none, or if it cannot run on these inputs."""
        if op.type == "Const":
            y = op.outputs[0]
            is_small = y.dtype.is_numeric and y.shape.num_elements() <= _MOST_VALUES
            self._known[id(y)] = Known(tuple(y.shape), y.dtype, _flat(tf.get_static_value(y)) if is_small else None)
            return None
        if not op.inputs or any(x.dtype in (tf.resource, tf.variant) for x in op.inputs) or not _is_plain(attrs):
            return None
        inputs = [*map(self.of, op.inputs)]
        settings = sorted((name, value.SerializeToString()) for name, value in attrs.items())
        if (key := (op.type, *settings, *inputs)) not in self._twins:
            self._twins[key] = self._made(op, attrs, inputs)
        twin, outputs = self._twins[key]
        for y, known in zip(op.outputs, outputs, strict=False):
            if known is not None and id(y) not in self._known and y.shape.is_compatible_with(known.shape):
                is_fixed = y.shape.is_fully_defined() and known.values is None
                self._known[id(y)] = known._replace(is_guess=known.is_guess and not is_fixed)
        return twin

    def _made(
        self, op: tf.Operation, attrs: Mapping[str, Any], inputs: Sequence[Known]
    ) -> tuple[tf.Operation | None, list[Known | None]]:
        is_guess = any(x.is_guess for x in inputs)
        try:
            with tf.init_scope(), self._scratch.as_default():
                twin = self._scratch._create_op_internal(op.type, [*map(_stand_in, inputs)], attrs=attrs)
            values = _evaluated(twin, inputs)
        except (ValueError, tf.errors.OpError):  # such as a split in halves, of a batch that is odd
            return None, []
        if values is not None:
            pairs = zip(values, twin.outputs, strict=True)
            return twin, [Known(own.shape, y.dtype, _flat(own), is_guess) for own, y in pairs]
        # A size that depends on the data, as the number of a mask's true values does, is at most that of the input.
        most = max(math.prod(x.shape) for x in inputs) if op.type in ("Where", "Unique") else self._batch_size
        return twin, [
            Known(_guessed(y.shape, most, 1), y.dtype, None, is_guess or not y.shape.is_fully_defined())
            if y.shape.rank is not None
            else None
            for y in twin.outputs
        ]


def _is_plain(attrs: Mapping[str, Any]) -> bool:
    return not any(value.HasField("func") or value.list.func for value in attrs.values())


def _guessed(shape: tf.TensorShape, first: int, rank: int) -> tuple[int, ...]:
    sizes = [None] * rank if shape.rank is None else shape.as_list()
    return tuple(
        size if size is not None else NOMINAL_SIZE if None in sizes[:at] else first for at, size in enumerate(sizes)
    )


def _flat(values: Any) -> tuple[Any, ...] | None:
    return tuple(np.reshape(values, -1).tolist()) if np.size(values) <= _MOST_VALUES else None


def _stand_in(x: Known) -> Tensor:
    if x.values is None:
        return tf.compat.v1.placeholder(x.dtype, x.shape)
    return tf.constant(np.reshape(np.array(x.values, x.dtype.as_numpy_dtype), x.shape))


def _evaluated(twin: tf.Operation, inputs: Sequence[Known]) -> list[np.ndarray] | None:
    if twin.type in ("Shape", "ShapeN"):
        return [np.array(x.shape, int) for x in inputs]
    if twin.type in ("Size", "Rank"):
        return [np.array(math.prod(inputs[0].shape) if twin.type == "Size" else len(inputs[0].shape))]
    is_small = all((y.shape.num_elements() or 0) <= _MOST_VALUES and y.dtype != tf.variant for y in twin.outputs)
    if not (is_small and operations.is_pure(twin.type)) or any(x.values is None for x in inputs):
        return None
    attrs = [part for name in twin.node_def.attr for part in (name, twin.get_attr(name))]
    attrs = [part.as_datatype_enum if isinstance(part, tf.DType) else part for part in attrs]
    with tf.init_scope(), context.eager_mode(), tf.device("CPU:0"):
        found = execute.quick_execute(
            twin.type, len(twin.outputs), [*map(_stand_in, inputs)], tuple(attrs), context.context()
        )
    return [y.numpy() for y in found]
