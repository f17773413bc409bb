"""Making operations wait for others, in a graph and under XLA.

Without that, the executor starts every replay as soon as its inputs exist, and XLA merges a replay with the forward
pass: the gradients stay right and nothing is saved. A graph gets control dependencies, which XLA ignores. XLA gets
its optimization barrier, which outside XLA would copy every tensor and compile for every shape. `identity_n` would not
do for either, because Grappler splits it into separate operations.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops import control_flow_util_v2

from zoo.backend import slicing
from zoo.backend.interface import Tensor
from zoo.backend.tf import devices
from zoo.backend.tf.autodiff import is_differentiable, is_tracing, pass_gradient, unrecorded
from zoo.backend.tf.probing import probe

_DEVICES = ["CPU", "GPU"]


def barrier(tensors: Sequence[Tensor], after: Sequence[Tensor | None] = (), firm: bool = False) -> list[Tensor]:
    """Distinct copies of `tensors` that exist only once all of them, and all of `after`, have been computed.

    On a CPU, XLA drops its barriers before it orders the work. It then mostly finds a good order, but it starts on
    every loop's inputs, and every random mask, at once. A `firm` barrier holds there too, at the price of real copies.
    Ask `needs_firm` for that while the code is being traced.
    """
    held = [i for i, x in enumerate(tensors) if can_wait(x)] if is_tracing() and not in_pfor() else []
    copies: dict[int, Tensor] = {}
    if held:
        waited = [g.values if isinstance(g, tf.IndexedSlices) else g for g in after if g is not None]
        with unrecorded([*(tensors[i] for i in held), *waited]) as inputs:
            passed = _together(inputs)
            if firm:
                passed = _conditioned_on(passed[len(held) :], passed[: len(held)])
            copies.update(zip(held, passed, strict=False))
        for i, original in zip(held, inputs, strict=False):
            copies[i].set_shape(tensors[i].shape)
            pass_gradient(copies[i], original)  # for gradients of gradients
    return [copies[i] if i in copies else tf.identity(x) for i, x in enumerate(tensors)]


def needs_firm(has_loops_or_masks: bool) -> bool:
    """TensorFlow 2.18's compiler finds a bad order for any code, so there every replay needs a firm barrier."""
    on_cpu_under_xla = in_xla() and not devices.targets_gpu() and not slicing.is_expected()
    return on_cpu_under_xla and (has_loops_or_masks or tf.__version__.startswith("2.18."))


def firmly_after(tensors: list[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """The same values, computed after `others`. Unlike a control dependency, this holds in a replay and under XLA."""
    return _conditioned_on(others, tensors) if is_tracing() else tensors


def _conditioned_on(others: Sequence[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """To make XLA compute `others` first, we pass the values through a condition on `others`.

    It is always false, but XLA cannot prove that.
    """
    if not (others := [x for x in others if is_differentiable(x)]):
        return tensors
    never = tf.square(sum(tf.reduce_sum(tf.cast(tf.reshape(x, [-1])[:1], tf.float32)) for x in others)) < -1
    never.op.is_certain = True  # and so no choice: a replay works it out again, and waits for its own `others`
    return [tf.where(never, tf.ones((), x.dtype), x) if can_wait(x) else x for x in tensors]


def not_before(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A context whose operations wait for `tensors` in a graph."""
    return tf.control_dependencies(list(tensors)) if is_tracing() else contextlib.nullcontext()


def in_xla() -> bool:
    """Whether what is being traced is sure to be compiled. If not, it still may be."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def as_compiled_now(action: Callable[[], None]) -> Callable[[], None]:
    """For the end of this trace, when its graph has forgotten whether it is `in_xla`."""
    graph = tf.compat.v1.get_default_graph()
    context = graph._get_control_flow_context()

    def run() -> None:
        before = graph._get_control_flow_context()
        graph._set_control_flow_context(context)
        try:
            action()
        finally:
            graph._set_control_flow_context(before)

    return run


def depending_on_xla(without: Callable[[], Tensor], under: Callable[[], Tensor]) -> Tensor:
    """One of two ways to the same result. What is traced outside XLA may be compiled later, and so holds both."""
    if in_xla() or not is_tracing():
        return under() if in_xla() else without()
    # DeviceIndex counts as stateful. A loop around it would too, and its unused results would then not be pruned.
    [index] = tf.raw_ops.PartitionedCall(args=[], Tout=[tf.int32], f=_is_compiled())
    return tf.switch_case(tf.ensure_shape(index, []), [without, under])


@functools.cache
def _is_compiled() -> Any:
    def ask() -> Tensor:
        return tf.raw_ops.DeviceIndex(device_names=_DEVICES) // len(_DEVICES)

    with tf.init_scope():
        return tf.function(ask, autograph=False).get_concrete_function()


def in_xla_loop() -> bool:
    if not in_xla():
        return False
    _require_loops_to_show()
    return _in_loop()


def in_pfor() -> bool:
    """`tape.jacobian` and `tf.vectorized_map` cannot vectorise a barrier."""
    return "loop_body" in tf.get_current_name_scope()


def _in_loop() -> bool:
    return getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False)


@probe("convolutions in XLA's loops would be very slow")
def _require_loops_to_show() -> bool:
    seen = []

    def body(index: Tensor) -> list[Tensor]:
        seen.append(_in_loop())
        return [index + 1]

    tf.function(lambda: tf.while_loop(lambda index: index < 1, body, [0]), autograph=False).get_concrete_function()
    return all(seen)


def is_barrier(op: tf.Operation) -> bool:
    """Whether its results are its last inputs."""
    is_choice = op.type == "StatelessCase" and op.inputs[0].op.type == "DeviceIndex"
    return is_choice or op.type in ("XlaOptimizationBarrier", "IdentityN")


def can_wait(x: Tensor) -> bool:
    """Scalars and int32 tensors may be shapes, which XLA must know as it compiles and cannot see through a barrier."""
    return isinstance(x, tf.Tensor) and x.shape.rank != 0 and (is_differentiable(x) or x.dtype == tf.int64)


def _together(tensors: list[Tensor]) -> list[Tensor]:
    if in_xla():
        return _for_xla(*tensors)
    # What is traced outside XLA may still be compiled later, so the choice is made as the graph runs: XLA answers
    # DeviceIndex with the position past the last device.
    dtypes = tuple(x.dtype for x in tensors)
    for_executor, for_xla = _branches(dtypes)
    outputs = tf.raw_ops.StatelessCase(
        branch_index=tf.raw_ops.DeviceIndex(device_names=_DEVICES),
        input=tensors,
        Tout=dtypes,
        branches=[*[for_executor] * len(_DEVICES), for_xla],
        output_shapes=[x.shape for x in tensors],
    )
    # As one operation it would hold all of its inputs to the end, and no later kernel could work in place.
    control_flow_util_v2.maybe_set_lowering_attr(outputs[0].op)
    return outputs


@functools.cache
def _branches(dtypes: tuple[tf.DType, ...]) -> list[Any]:
    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    with tf.init_scope():
        return [tf.function(fn, autograph=False).get_concrete_function(*specs) for fn in (_for_executor, _for_xla)]


def _for_executor(*tensors: Tensor) -> list[Tensor]:
    with tf.control_dependencies([tf.group(*tensors)]):
        return [tf.identity(x) for x in tensors]


def _for_xla(*tensors: Tensor) -> list[Tensor]:
    with tf.compat.v1.get_default_graph().gradient_override_map({"XlaOptimizationBarrier": "IdentityN"}):
        return list(xla.optimization_barrier(*tensors))
