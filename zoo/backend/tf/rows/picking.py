"""Code that takes some rows of the logits, as `tf.boolean_mask` does, gets the logits of only those rows."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import tensorflow as tf

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import autodiff, windows
from zoo.backend.tf.rows import axes
from zoo.backend.tf.rows.subgraph import Layout, Subgraph, around


class Masked(NamedTuple):
    """The places of the tokens that a mask has left, among `count`."""

    places: Tensor
    count: Size

    def result(self, found: Subgraph, loop: Callable[[dict[Hashable, Tensor]], Tensor]) -> Tensor:
        """XLA must know a loop's sizes beforehand. So the tokens go back to their places, and it skips the others."""
        leaves = {key: autodiff.copy(x) for key, (x, _) in found.given.items()}
        for key in found.by_token:
            x, layout = found.given[key]
            width = around(windows.sizes(x), layout.rows or 0, 1)[2]
            leaves[key] = tf.scatter_nd(self.places[:, None], tf.reshape(x, [-1, width]), [self.count, width])
        return tf.gather(loop(leaves), self.places)


def picks_rows(op: tf.Operation, layout: Layout) -> bool:
    rank = op.inputs[0].shape.rank
    if (layout.rows, layout.columns) != (rank - 2, rank - 1) or (op.outputs[0].shape.rank or 0) < 2:
        return False
    if op.type == "StridedSlice":
        return _slices_examples(op) and not autodiff.has_own_gradient(op)
    if op.type == "GatherNd":
        return op.inputs[1].shape[-1] == rank - 1 and not autodiff.has_own_gradient(op)
    axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else None
    return axis is not None and axis % rank == layout.rows and not autodiff.has_own_gradient(op)


def _slices_examples(op: tf.Operation) -> bool:
    """As DPO parts the chosen from the rejected. A subgraph can follow a slice of the rows by itself."""
    rank, (count,) = op.inputs[0].shape.rank, op.inputs[1].shape
    if rank < 3 or op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return False
    signature = axes.signature(op)
    if signature is None:
        return (count or rank) < rank
    return signature.cut(0) != slice(None) and signature.cut(rank - 1) == slice(None)


def picked(op: tf.Operation, found: Subgraph, layout: Layout, sizes: list[Size]) -> tuple[Tensor, Masked | None]:
    """The result of `op`, from those rows of the leaves of its input, whose subgraph and shape these are."""
    examples, length, _ = around(sizes, layout.rows or 0, sizes[-2] if layout.period is None else layout.period)
    numbers = tf.reshape(tf.range(examples * length), [*sizes[:-1], 1])
    as_numbers = {
        "T" if op.type == "StridedSlice" else "Tparams": tf.compat.v1.AttrValue(type=tf.int32.as_datatype_enum)
    }
    [chosen] = autodiff.repeat(op, [numbers, *op.inputs[1:]], as_numbers)
    places, leaves = tf.reshape(chosen, [-1]), found.for_tokens(examples, length)
    leaves |= {key: tf.gather(leaves[key], places) for key in found.by_token}
    rows = found.on_tokens(leaves, windows.sizes(places)[0], {})
    rows = tf.reshape(tf.reshape(rows, [-1, sizes[-1]]), [*windows.sizes(chosen)[:-1], sizes[-1]])
    rows.set_shape(op.outputs[0].shape)
    source = op.inputs[1].op.inputs[0] if op.inputs[1].op.type == "Squeeze" else op.inputs[1]
    is_mask = source.op.type == "Where" and (op.type == "GatherNd" or source is not op.inputs[1])
    return rows, Masked(places, examples * length) if is_mask and rows.shape.rank == 2 else None
