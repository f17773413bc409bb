"""The graph that is being traced, and replacing its operations as they are made."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_callbacks

from zoo.backend.interface import Tensor
from zoo.backend.tf.autodiff import is_tracing
from zoo.backend.tf.probing import probe

_T = TypeVar("_T")


@contextlib.contextmanager
def replacing(replacement: Callable[[tf.Operation], list[Tensor] | None]) -> Iterator[None]:
    """A context in which the caller of each traced operation gets `replacement(op)` for its results, if not None.

    Enter it before a recording begins, which then sees those.
    """
    _require_replacement()
    with _replacing(replacement):
        yield


@contextlib.contextmanager
def _replacing(replacement: Callable[[tf.Operation], list[Tensor] | None]) -> Iterator[None]:
    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not outputs or not is_tracing():
            return None
        is_original = outputs[0].op.type == tf.compat.as_str(op_type)
        return (replacement(outputs[0].op) if is_original else None) or list(outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@probe("attention and logits would not run in tiles")
def _require_replacement() -> bool:
    def experiment(x: Tensor) -> bool:
        with _replacing(lambda op: [tf.cos(op.inputs[0])] if op.type == "Sin" else None):
            return tf.sin(x).op.type == "Cos"

    return dry_run(experiment, keras.KerasTensor(()))


def current_graph() -> Any:
    """The graph being traced; None when running eagerly."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def here() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives a context that comes back to the present graph from a loop inside it, with the tapes as they are now."""
    graph, is_stopped = current_graph(), pywrap_tfe.TFE_Py_TapeSetIsStopped()

    @contextlib.contextmanager
    def back() -> Iterator[None]:
        is_here = graph is current_graph()
        scope = contextlib.nullcontext() if is_here else tf.init_scope() if graph is None else graph.as_default()
        with scope, tapes(is_stopped):
            yield

    return back


@contextlib.contextmanager
def tapes(is_stopped: bool) -> Iterator[None]:
    switches = pywrap_tfe.TFE_Py_TapeSetRestartOnThread, pywrap_tfe.TFE_Py_TapeSetStopOnThread
    before = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    switches[is_stopped]()
    try:
        yield
    finally:
        switches[before]()


def dry_run(code: Callable[[Any], _T], inputs: Any) -> _T:
    """Trace into a graph that is thrown away. The code may take gradients of its own."""
    # `init_scope` pauses every tape, future ones too.
    with tf.init_scope(), tf.__internal__.FuncGraph("scratch").as_default(), tapes(is_stopped=False):
        return code(keras.tree.map_structure(_placeholder, inputs))


def _placeholder(x: keras.KerasTensor | None) -> Tensor:
    return None if x is None else tf.compat.v1.placeholder(x.dtype, x.shape)


def shape_of(x: Any) -> Sequence[int | None] | None:
    return x.shape.as_list() if isinstance(x, tf.Tensor) and x.shape.rank is not None else None
