"""Looking at the operations that a piece of Python runs, eagerly or into a graph."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.framework import ops as tf_ops

from zoo.backend.autodiff import Tensor, is_differentiable, is_watched

# Marked stateful, yet a second run gives the same result. The body of a branch or loop is seen as it is traced.
_REPEATABLE = (
    *("Assert", "CheckNumerics", "Print", "If", "Case", "While", "TensorArray", "CudnnRNN", "LookupTableFind"),
    *("LookupTableSize", "VarHandleOp", "VarIsInitializedOp", "CollectiveReduce"),
)


@dataclasses.dataclass(frozen=True)
class Op:
    type: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


@functools.cache
def _is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    if definition is None:  # an eager call of a tf.function
        definition = context.context().get_function_def(op_type).signature
    return definition.is_stateful and not op_type.startswith(_REPEATABLE)


def side_effect(op: Op) -> str | None:
    """Why running `op` again would not repeat it exactly, as a phrase about its caller; None if it would."""
    if not _is_stateful(op.type):
        return None
    if "Random" in op.type or op.type in ("TruncatedNormal", "Multinomial", "RngReadAndSkip"):
        return f"draws from tf.random ({op.type}) instead of keras.random with a SeedGenerator"
    if "Variable" in op.type or op.type.startswith("Resource"):
        return f"uses a raw tf.Variable ({op.type}) instead of a weight from add_weight"
    if op.type == "StatefulPartitionedCall" or op_def_registry.get(op.type) is None:
        return "calls a tf.function that uses variables or randomness"
    return f"runs the stateful operation {op.type}"


class Watch:
    """A context that shows each operation to `observe`, and collects the older tensors that they use."""

    def __init__(self, observe: Callable[[Op], None]) -> None:
        self.captured: dict[int, Tensor] = {}
        self._observe = observe
        self._paused = False

    def __enter__(self) -> "Watch":
        self._first_id = tf_ops.uid()
        self._thread = threading.get_ident()  # the threads of a strategy's replicas share their callbacks
        op_callbacks.add_op_callback(self._callback)
        return self

    def __exit__(self, *_: object) -> None:
        op_callbacks.remove_op_callback(self._callback)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def is_new(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor) and value._id > self._first_id

    def _callback(self, op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not self._paused and threading.get_ident() == self._thread:
            inputs = tf.nest.flatten(inputs)
            for x in inputs:
                if is_differentiable(x) and not self.is_new(x) and (tf.is_symbolic_tensor(x) or is_watched(x)):
                    self.captured[id(x)] = x
            self._observe(Op(tf.compat.as_str(op_type), inputs, outputs or ()))
        return list(outputs) if outputs and not tf.executing_eagerly() else None  # a graph hands this to the next one


def current_graph() -> Any:
    """The graph being traced; None when running eagerly."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def in_control_flow_of(graph: Any) -> bool:
    """Whether only branches and loop bodies lie between `graph` and the graph being traced."""
    inner = current_graph()
    while inner is not graph and getattr(inner, "is_control_flow_graph", False):
        inner = inner.outer_graph
    return inner is graph


@contextlib.contextmanager
def scratch_graph() -> Iterator[None]:
    """Trace into a graph that is thrown away: nothing runs, and no tape sees it."""
    with tf.init_scope(), tf.__internal__.FuncGraph("scratch").as_default():
        yield


def placeholder(shape: Sequence[int | None], dtype: Any) -> Tensor:
    return tf.compat.v1.placeholder(dtype, shape)


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def fingerprint(ops: Sequence[Op]) -> list[tuple[str, bytes]]:
    """What two traces of the same computation have in common: the operations and the values of their constants."""
    return [
        (op.type, op.outputs[0].op.get_attr("value").SerializeToString() if op.type == "Const" else b"") for op in ops
    ]
