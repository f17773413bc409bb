"""Defining gradients, and taking them."""

import contextlib
import contextvars
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.eager.imperative_grad import imperative_grad
from tensorflow.python.ops import custom_gradient

from zoo.backend import keras_private
from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf.probing import probe

in_own_kernel = contextvars.ContextVar("in_own_kernel", default=False)  # while `with_gradient` runs its function


def is_differentiable(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def tape_is_open() -> bool:
    return record.could_possibly_record()


def is_watched(*tensors: Tensor) -> bool:
    """Whether an open tape would record an operation on these tensors."""
    return tape_is_open() and record.should_record_backprop(tensors)


def may_need_gradient(x: Tensor) -> bool:
    """A graph prunes a gradient that nobody uses. Eagerly, an image's would be computed for nothing."""
    return is_differentiable(x) and (is_tracing() or is_watched(x))


def has_tangents(*tensors: Tensor) -> bool:
    """Whether forward-mode differentiation is following one of these tensors."""
    return tape_is_open() and bool(forwardprop_util.pack_tangents(tensors).tangents)


def detach(tensor: Tensor) -> Tensor:
    return tf.stop_gradient(tensor) if is_differentiable(tensor) else tensor


def copy(tensor: Tensor) -> Tensor:
    """Another name for the same memory, which a tape tells apart, in the graph that is being traced.

    A loop's body must read outer tensors through this. Grappler would remove an identity, and it rewrites the sum of a
    loop's input with itself so that the loop silently gives an empty tensor.
    """
    return tf.ensure_shape(tensor, tensor.shape)


def read(variable: Any) -> Tensor:
    """A variable's present value, tied to it on any open tape."""
    return tf.convert_to_tensor(variable)


def attach(
    output: Tensor,
    inputs: Sequence[Tensor],
    saved: Callable[[], Sequence[Tensor]],
    backward: Callable[[Sequence[Tensor], Tensor], Gradients],
) -> Tensor:
    """Declare that `output`, which is already computed, depends on `inputs` as `backward(saved(), upstream)` says.

    This holds on tapes, and also where a whole graph is differentiated. `tf.custom_gradient` does the same, but it
    registers `backward` for the life of the process, and with it the model.
    """
    with unrecorded(inputs) as inputs:
        output = tf.identity_n([tf.stop_gradient(output), *inputs])[0]
    if is_tracing():
        output.op._gradient_function = lambda _, upstream, *__: [None, *backward(saved(), upstream)]
    _record(output, inputs, lambda upstream: backward(saved(), upstream))
    return output


@contextlib.contextmanager
def unrecorded(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """A context that no tape sees. It yields the tensors, to be used inside it."""
    own = _in_this_graph(tensors)
    with record.stop_recording():
        yield own


def _in_this_graph(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A tensor of an outer graph is tied to the tape when it is first used, which must not happen unrecorded."""
    graph = tf.compat.v1.get_default_graph() if is_tracing() else None
    return [x if isinstance(x, tf.Tensor) and getattr(x, "graph", None) is graph else tf.identity(x) for x in tensors]


def with_gradient(
    fn: Callable[..., Tensor], inputs: Sequence[Tensor], backward: Callable[[Tensor], Gradients]
) -> Tensor:
    """`fn(*inputs)`, for which open tapes use `backward(upstream)`: the same gradient by other operations."""
    inputs = _in_this_graph(inputs)
    if has_tangents(*inputs):
        return fn(*inputs)
    token = in_own_kernel.set(True)
    try:
        with record.stop_recording():
            output = fn(*inputs)
    finally:
        in_own_kernel.reset(token)
    _record(output, inputs, backward)
    return output


def _record(output: Tensor, inputs: Sequence[Tensor], backward: Callable[[Tensor], Gradients]) -> None:
    shape = output.shape

    def gradient(upstream: Tensor) -> Gradients:
        with tf.name_scope("gradient_tape"):  # as a tape names its own operations
            upstream = tf.convert_to_tensor(upstream)
            upstream.set_shape(shape)  # with an unknown batch size, some gradients forget the other sizes too
            return backward(upstream)

    record.record_operation("Kernel", [output], inputs, gradient)
    if is_tracing():
        output.op.is_recorded_apart = True


def has_own_gradient(op: tf.Operation) -> bool:
    """Whether its gradient is another than the one that is registered for its type."""
    is_overridden = op._gradient_function is not None or "_gradient_op_type" in op.node_def.attr
    return is_overridden or hasattr(op, "is_recorded_apart")


def repeat(op: tf.Operation, inputs: Sequence[Tensor], changes: Mapping[str, Any]) -> list[Tensor]:
    """The results of an operation like `op` on other inputs, with these attributes changed. Open tapes record it."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")} | dict(changes)
    new = tf.compat.v1.get_default_graph()._create_op_internal(op.type, list(inputs), attrs=attrs)
    flat = tuple(part for name in attrs for part in (name, new.get_attr(name)))
    tf.__internal__.record_gradient(op.type, list(new.inputs), flat, list(new.outputs))
    return list(new.outputs)


def either(usual: Tensor, other: Tensor, takes_other: Callable[[set[int]], bool]) -> Tensor:
    """A copy of `usual`. The two have the same value, and a tape sends the gradient through just one of them.

    `takes_other` decides when the gradient is taken. It gets the ids of the tensors with respect to which that is.
    """
    _require_sources()
    with record.stop_recording():
        output = tf.identity(usual)
    record.record_operation(
        "Either", [output], [usual, other], lambda dy: [None, dy] if takes_other(_sources()) else [dy, None]
    )
    return output


def backward_pass() -> Sequence[Any] | None:
    """The sources of the gradient that a tape is taking now. It does not tell them, so we read them from its call."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is imperative_grad.__code__)
    return next((frame.f_locals["sources"] for frame in frames), None)


def _sources() -> set[int]:
    return set(map(id, backward_pass() or ()))


@probe("a gradient with respect to attention's weights or the logits would be lost")
def _require_sources() -> bool:
    x, seen = tf.zeros(()), []

    def forward(x: Tensor) -> list[Tensor]:
        return [with_gradient(tf.sin, [x], lambda dy: seen.append(_sources()) or [dy])]  # type: ignore[func-returns-value]

    vjp(forward, [x], [x])
    return seen == [{id(x)}]


def pass_gradient(copy: Tensor, original: Tensor) -> None:
    """Tell the open tapes that `copy`, which they did not see being made, equals `original`."""
    record.record_operation("Copy", [copy], [original], lambda upstream: [upstream], lambda tangent: [tangent])


def vjp(fn: Callable[..., Sequence[Tensor]], sources: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> Gradients:
    """The gradients of `fn(*sources)` with respect to `sources`, which must be distinct, given those of its results."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(list(sources))
        results = fn(*sources)
    targets = [y for y, g in zip(results, upstream, strict=True) if g is not None]
    del results
    if not targets or not sources:
        return [None] * len(sources)
    given = [tf.convert_to_tensor(g) for g in upstream if g is not None]
    return tape.gradient(targets, list(sources), output_gradients=given)


def gradients_of(
    fn: Callable[..., tuple[Tensor, Any]], variables: Sequence[Any], inputs: Sequence[Tensor] = ()
) -> tuple[Gradients, Any]:
    """`fn(*inputs)` returns a loss and something else. This returns the gradients of both lists, and that."""
    sources = [*map(keras_private.stored_value, variables), *inputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        loss, other = fn(*inputs)
    return tape.gradient(loss, sources), other


def recompute_grad_disabled() -> contextlib.AbstractContextManager[None]:
    """Make `tf.recompute_grad`, and so `keras.remat`, call its function plainly."""
    _require_bypass()
    return _bypassing_recompute_grad()


@probe("zoo.verify would compare tf.recompute_grad with itself")
def _require_bypass() -> bool:
    calls, x = [], tf.zeros(())

    def counted(x: Tensor) -> Tensor:
        calls.append(x)
        return tf.sin(x)

    with _bypassing_recompute_grad():
        vjp(lambda x: [tf.recompute_grad(counted)(x)], [x], [x])
    return len(calls) == 1


@contextlib.contextmanager
def _bypassing_recompute_grad() -> Iterator[None]:
    """A model may have wrapped its functions long ago, so the switch sits where such a wrapper is called."""

    def bypassing(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(f: Any, args: Any, kwargs: Any) -> Any:
            if getattr(f, "__qualname__", "") != "recompute_grad.<locals>.inner":
                return original(f, args, kwargs)
            return f.__closure__[f.__code__.co_freevars.index("f")].cell_contents(*args, **kwargs)

        return call

    hooks = ("_eager_mode_decorator", "_graph_mode_decorator")
    with contextlib.ExitStack() as patches:
        for name in hooks:
            patches.enter_context(mock.patch.object(custom_gradient, name, bypassing(getattr(custom_gradient, name))))
        yield
