"""Defining gradients, and taking them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import custom_gradient

Tensor = Any
Gradients = list[Tensor | None]

OWN_GRADIENT = "own_gradient"  # in the names of the operations that `with_gradient` runs


def is_differentiable(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def tape_is_open() -> bool:
    return record.could_possibly_record()


def is_watched(*tensors: Tensor) -> bool:
    """Whether an open tape would record an operation on these tensors."""
    return tape_is_open() and record.should_record_backprop(tensors)


def detach(tensor: Tensor) -> Tensor:
    return tf.stop_gradient(tensor) if is_differentiable(tensor) else tensor


def copy(tensor: Tensor) -> Tensor:
    """Another name for the same memory, which a tape tells apart, in the graph that is being traced."""
    return tf.identity(tensor)


def read(variable: Any) -> Tensor:
    """A variable's present value, tied to it on any open tape."""
    return tf.convert_to_tensor(variable)


def attach(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], backward: Callable[[Gradients], Gradients]
) -> list[Tensor]:
    """Declare that `outputs`, which are already computed, depend on `inputs` as `backward` says.

    `backward` gets None for an output that the loss does not use. TensorFlow would pass zeros, which cost memory and
    turn a weight's missing gradient into a zero one, on which weight decay and momentum then act. So each of several
    outputs goes through a marker whose own gradient runs only if the output is used.
    """
    used: set[int] = set()

    def gradient(*upstream: Tensor) -> Gradients:
        given = [g if i in used or not used else None for i, g in enumerate(upstream)]
        used.clear()
        return backward(given)

    def marked(index: int, output: Tensor) -> Tensor:
        def mark(upstream: Tensor) -> Tensor:
            used.add(index)
            return upstream

        return tf.custom_gradient(lambda x: (tf.stop_gradient(x), mark))(output)

    # stop_gradient also ends custom_gradient's search for variables, which would otherwise walk the whole graph.
    attached = tf.custom_gradient(lambda *_: ([tf.stop_gradient(y) for y in outputs], gradient))(*inputs)
    return attached if len(attached) == 1 else [marked(i, y) for i, y in enumerate(attached)]


@contextlib.contextmanager
def unrecorded(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """A context that no tape sees. It yields the tensors, to be used inside it."""
    # A tensor of an outer graph is tied to the tape when it is first used, which must not happen unrecorded.
    graph = tf.compat.v1.get_default_graph() if is_tracing() else None
    own = [x if isinstance(x, tf.Tensor) and getattr(x, "graph", None) is graph else tf.identity(x) for x in tensors]
    with record.stop_recording():
        yield own


def with_gradient(
    fn: Callable[..., Tensor], inputs: Sequence[Tensor], backward: Callable[[Tensor], Gradients]
) -> Tensor:
    """`fn(*inputs)`, for which open tapes use `backward(upstream)`: the same gradient by other operations."""
    with unrecorded(inputs) as inputs, tf.name_scope(OWN_GRADIENT):
        output = fn(*inputs)
    shape = output.shape

    def gradient(upstream: Tensor) -> Gradients:
        upstream = tf.convert_to_tensor(upstream)
        upstream.set_shape(shape)  # with an unknown batch size, some gradients forget the other sizes too
        return backward(upstream)

    record.record_operation("Kernel", [output], inputs, gradient)
    return output


def reporting(tensor: Tensor, report: Callable[[Tensor], None]) -> Tensor:
    """The same value. A tape that goes back through it calls `report` with its whole gradient, sparse or dense."""

    def gradient(upstream: Tensor) -> Gradients:
        report(upstream)
        return [upstream]

    with unrecorded([tensor]) as inputs:
        same = copy(*inputs)
    record.record_operation("Reporting", [same], inputs, gradient)
    return same


def vjp(fn: Callable[[], Sequence[Tensor]], sources: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> Gradients:
    """The gradients of `fn()` with respect to `sources`, which must be distinct, given those of its results."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(list(sources))
        results = fn()
    targets = [y for y, g in zip(results, upstream, strict=True) if g is not None]
    del results
    if not targets or not sources:
        return [None] * len(sources)
    given = [tf.convert_to_tensor(g) for g in upstream if g is not None]
    return tape.gradient(targets, list(sources), output_gradients=given)


def gradients_of(fn: Callable[[], tuple[Tensor, Any]], variables: Sequence[Any]) -> tuple[Gradients, Any]:
    """`fn` returns a loss and something else. This returns the loss's gradients, and that."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(list(variables))
        loss, other = fn()
    return tape.gradient(loss, list(variables)), other


@contextlib.contextmanager
def recompute_grad_disabled() -> Iterator[None]:
    """Make `tf.recompute_grad`, and so `keras.remat`, call its function plainly.

    A model may have wrapped its functions long ago, so the switch sits where such a wrapper is called.
    """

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
