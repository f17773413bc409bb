"""Keras's quantised layers, whose product has a gradient of its own: a second product, with the kernel in floats."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.framework import ops as tf_ops

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import autodiff
from zoo.backend.tf.replay.forward_graph import ancestors
from zoo.backend.tf.rows import axes


class Gradient(NamedTuple):
    """That of `source` is the `product` of the result's gradient and a kernel."""

    source: Tensor
    product: tf.Operation

    @property
    def kernel(self) -> Tensor:
        return self.product.inputs[1]

    def of_rows(self, upstream: Tensor, kernel: Tensor, shape: list[Size]) -> Tensor:
        factor = self.product.inputs[0]
        rows = tf.reshape(tf.cast(upstream, factor.dtype), [*[1] * (factor.shape.rank - 2), -1, factor.shape[-1]])
        return tf.reshape(tf.cast(autodiff.repeat(self.product, [rows, kernel], {})[0], self.source.dtype), shape)


def is_custom(x: Tensor) -> bool:
    """Whether it is the first result of a `tf.custom_gradient`, which has the value of its first input."""
    return x.op.type == "IdentityN" and not x.value_index and "_gradient_op_type" in x.op.node_def.attr


def gradient_of(x: Tensor) -> Gradient | None:
    """Traces the custom gradient, for nothing but to look at it. None if it is of another form."""
    op = x.op
    if any(y.consumers() for y in op.outputs[1:]) or not all(each.shape.rank is not None for each in op.inputs):
        return None
    with autodiff.unrecorded([x]):
        upstream = tf.raw_ops.PlaceholderWithDefault(input=op.inputs[0], shape=x.shape)
        first = op.graph.num_operations()
        found = tf_ops.get_gradient_function(op)(op, upstream, *[None] * (len(op.inputs) - 1))
    pairs = [(source, each) for source, each in zip(op.inputs, found, strict=True) if each is not None]
    if len(pairs) != 1 or any(each._is_stateful for each in op.graph.get_operations()[first:]):
        return None
    source, product = pairs[0][0], _before_views(pairs[0][1]).op
    signature = axes.signature(product) if product.type in axes.PRODUCTS and len(product.inputs) == 2 else None
    if signature is None or _before_views(product.inputs[0]) is not upstream or source.shape.rank != x.shape.rank:
        return None
    (*rows, columns), kernel = signature.inputs[0], product.inputs[1]
    is_rowwise = list(signature.output[:-1]) == rows and set(signature.inputs[1]) == {columns, signature.output[-1]}
    is_whole = (product.inputs[0].shape[-1], product.outputs[0].shape[-1]) == (x.shape[-1], source.shape[-1])
    return Gradient(source, product) if is_rowwise and is_whole and upstream.op not in ancestors([kernel.op]) else None


def _before_views(x: Tensor) -> Tensor:
    """Before the operations that leave its values in their order."""
    signature = axes.signature(x.op) if x.op.type == "Transpose" else None
    if x.op.type in ("Cast", "Identity", "Reshape") or (signature and signature.output == signature.inputs[0]):
        return _before_views(x.op.inputs[0])
    return x
