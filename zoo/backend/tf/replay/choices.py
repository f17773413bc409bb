"""Finding the operations that make a choice, such as the indices of a top-k, from values that were rounded.

A replay may round otherwise than the first run did, since XLA fuses it with other code. A choice that is made again
could then differ, and the gradient would be that of another function than the one that gave the loss. So a choice is
kept. One that is made from numbers that no run can round otherwise, as a dropout mask is, can be made again.
"""

import enum
from collections.abc import Iterable, Sequence

import tensorflow as tf

from zoo.backend.interface import Tensor
from zoo.backend.tf.replay import operations


class Origin(enum.IntEnum):
    """Where a tensor's values come from."""

    FIXED = 0  # constants, integers and noise, and what is made of those
    GIVEN = 1  # inputs and weights, which were only moved about
    ROUNDED = 2  # arithmetic on those


def holds_floats(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex or dtype in (tf.variant, tf.resource)


def origin_of_result(op_type: str, inputs: Iterable[Origin], makes_floats: bool) -> Origin | None:
    """None if the operation makes a choice."""
    origin = max(inputs, default=Origin.FIXED)
    if origin is Origin.ROUNDED and (operations.jumps(op_type) or (op_type == "Cast" and not makes_floats)):
        return None
    if op_type == "Placeholder" and makes_floats:
        return Origin.GIVEN
    if origin is Origin.FIXED or not makes_floats or operations.reads_no_value(op_type):
        return Origin.FIXED
    return origin if operations.moves(op_type) or op_type == "ReadVariableOp" else Origin.ROUNDED


class Choices:
    """Follows operations in their order, and holds no tensor. One that they did not make comes from `outside`."""

    def __init__(self, outside: Origin = Origin.GIVEN) -> None:
        self._outside, self._origins = outside, dict[int, Origin]()

    def is_made_by(self, op_type: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
        origin = origin_of_result(op_type, map(self._origin, inputs), any(holds_floats(y.dtype) for y in outputs))
        for y in outputs:
            self._origins[y._id] = (
                (Origin.GIVEN if origin is None else origin) if holds_floats(y.dtype) else Origin.FIXED
            )
        return origin is None

    def _origin(self, x: Tensor) -> Origin:
        if x._id in self._origins:
            return self._origins[x._id]
        is_number = x.shape.rank == 0 and x.dtype != tf.resource  # such as a rate, which eager code has as a tensor
        return self._outside if holds_floats(x.dtype) and not is_number else Origin.FIXED
