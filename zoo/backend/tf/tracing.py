"""Looking at the operations that a piece of Python runs, eagerly or into a graph."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_callbacks

from zoo.backend import compatibility
from zoo.backend.tf import autodiff
from zoo.backend.tf.autodiff import Tensor
from zoo.backend.tf.replay import choices, effects


@dataclasses.dataclass(frozen=True)
class Symbol:
    """What is known of a tensor, without its memory. Later tensors have higher numbers."""

    number: int
    shape: tf.TensorShape
    dtype: tf.DType

    @classmethod
    def of(cls, tensor: Tensor) -> "Symbol":
        return cls(tensor._id, tensor.shape, tensor.dtype)

    def with_shape(self, shape: Sequence[int]) -> "Symbol":
        return Symbol(self.number, tf.TensorShape(shape), self.dtype)

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating or self.dtype.is_complex


@dataclasses.dataclass(frozen=True)
class Op:
    type: str
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    is_strided: bool
    in_own_kernel: bool  # its gradient is one of the zoo's own
    is_kept: bool  # it cannot be repeated, so no replay drops its results
    is_gradient: bool  # a tape is tracing it


@contextlib.contextmanager
def watch(observe: Callable[[Op], None]) -> Iterator[None]:
    """A context that shows each operation to `observe`, also those in the bodies of branches, loops and functions."""
    thread = threading.get_ident()  # the threads of a strategy's replicas share their callbacks
    made = choices.Choices(outside=choices.Origin.ROUNDED)

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not outputs:
            return None
        is_traced, op_type = autodiff.is_tracing(), tf.compat.as_str(op_type)
        if threading.get_ident() == thread:
            inputs = [x for x in tf.nest.flatten(inputs) if isinstance(x, tf.Tensor)]
            op = Op(
                op_type,
                [Symbol.of(x) for x in inputs],
                [Symbol.of(y) for y in outputs],
                is_strided=op_type.startswith("Conv2D") and _strides(attrs, outputs[0])[1] > 1,
                in_own_kernel=autodiff.in_own_kernel.get(),
                is_kept=made.is_made_by(op_type, inputs, outputs)
                or (is_traced and not effects.only_reads(outputs[0].op)),
                is_gradient=is_traced and "gradient_tape" in outputs[0].name,
            )
            observe(op)
        return list(outputs) if is_traced else None  # a graph hands this to the next callback

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def replacing(replacement: Callable[[tf.Operation], list[Tensor] | None]) -> Iterator[None]:
    """A context in which the caller of each traced operation gets `replacement(op)` for its results, if not None.

    Enter it before `watch`, which then sees those.
    """
    _require_replacement()
    with _replacing(replacement):
        yield


@contextlib.contextmanager
def _replacing(replacement: Callable[[tf.Operation], list[Tensor] | None]) -> Iterator[None]:
    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not outputs or not autodiff.is_tracing():
            return None
        is_original = outputs[0].op.type == tf.compat.as_str(op_type)
        return (replacement(outputs[0].op) if is_original else None) or list(outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@compatibility.probe("attention and logits would not run in tiles")
def _require_replacement() -> bool:
    with scratch_graph(), _replacing(lambda op: [tf.cos(op.inputs[0])] if op.type == "Sin" else None):
        return tf.sin(placeholder((), "float32")).op.type == "Cos"


def _strides(attrs: Sequence[Any], output: Tensor) -> Sequence[int]:
    return output.op.get_attr("strides") if autodiff.is_tracing() else attrs[attrs.index("strides") + 1]


def current_graph() -> Any:
    """The graph being traced; None when running eagerly."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def inside(graph: Any) -> contextlib.AbstractContextManager[Any]:
    """A context that adds operations to `graph`, which is the current one or one around it."""
    if graph is current_graph():
        return contextlib.nullcontext()
    return tf.init_scope() if graph is None else graph.as_default()


@contextlib.contextmanager
def scratch_graph() -> Iterator[None]:
    """Trace into a graph that is thrown away, so that nothing runs. The code may take gradients of its own."""
    with tf.init_scope(), tf.__internal__.FuncGraph("scratch").as_default():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()  # `init_scope` has paused every tape, future ones too
        try:
            yield
        finally:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def placeholder(shape: Sequence[int | None], dtype: Any) -> Tensor:
    return tf.compat.v1.placeholder(dtype, shape)


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor)
