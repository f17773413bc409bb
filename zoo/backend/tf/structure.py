"""Taking the tensors out of a nested value, and putting others in their place."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from zoo.backend.interface import Tensor


@dataclasses.dataclass(frozen=True)
class _Slot:
    composite: Any = None  # the TypeSpec of a ragged or sparse tensor, which takes several tensors
    count: int = 1


def split(value: Any) -> tuple[Any, list[Tensor]]:
    """A skeleton of `value` that holds no tensor, and its tensors. Other leaves stay in the skeleton."""
    tensors: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            parts = tf.nest.flatten(leaf, expand_composites=True)
            tensors.extend(parts)
            return _Slot(tf.type_spec_from_value(leaf), len(parts))
        if isinstance(leaf, tf.Tensor | tf.Variable):
            tensors.append(tf.convert_to_tensor(leaf))
            return _Slot()
        return leaf

    return tf.nest.map_structure(take, value), tensors


def join(skeleton: Any, tensors: Sequence[Tensor]) -> Any:
    """The inverse of `split`."""
    remaining: Iterator[Tensor] = iter(tensors)

    def put(leaf: Any) -> Any:
        if not isinstance(leaf, _Slot):
            return leaf
        parts = [next(remaining) for _ in range(leaf.count)]
        return tf.nest.pack_sequence_as(leaf.composite, parts, expand_composites=True) if leaf.composite else parts[0]

    return tf.nest.map_structure(put, skeleton)
