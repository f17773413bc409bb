"""The device that a step runs on, or is traced for."""

import contextlib
import contextvars
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context

# When cuDNN's trial of kernels, cuBLAS or a copy to the GPU finds no memory, only the error's text says so. The fused
# batch norm does not even say that: a workspace that it cannot get is a "launch failure", as is too large a tensor.
_NO_MEMORY = re.compile(
    r"out.of.memory|resource.exhausted|\bOOM\b|_ALLOC_FAILED|Dst tensor is not initialized"
    r"|Failed to allocate the requested memory|cuDNN launch failure : input shape",
    re.IGNORECASE,
)

_pretending = contextvars.ContextVar("tracing_for_gpu", default=False)


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def targets_gpu() -> bool:
    """Whether kernels and estimates should be those of a GPU."""
    return _pretending.get() or has_gpu()


def compiles(asked: bool | None) -> bool:
    return targets_gpu() if asked is None else asked


@contextlib.contextmanager
def tracing_for_gpu() -> Iterator[None]:
    """Plan and trace as on a GPU, for a step that is exported from a machine that has none."""
    token = _pretending.set(True)
    try:
        yield
    finally:
        _pretending.reset(token)


def card_named(name: str) -> str:
    raise ValueError(f"A plan for the {name} needs Keras's JAX backend. Set KERAS_BACKEND=jax before importing keras.")


def card_capacity(name: str) -> int:
    raise ValueError(card_named(name))


def capacity(kind: str = "GPU") -> int:
    """What TensorFlow may use of this process's first device of this kind.

    The public `list_local_devices` would set up every GPU of the machine, which fails in a rank that was given one.
    """
    context.ensure_initialized()
    found = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        kinds = [pywrap_tfe.TF_DeviceListType(found, index) for index in range(pywrap_tfe.TF_DeviceListCount(found))]
        sizes = (pywrap_tf_session.TF_DeviceListMemoryBytes(found, at) for at, own in enumerate(kinds) if own == kind)
        return next(filter(None, sizes))
    finally:
        pywrap_tfe.TF_DeleteDeviceList(found)


def gpu_name() -> str:
    return _gpu_details().get("device_name", "unknown model")


def gpu_capability() -> tuple[int, int] | None:
    return _gpu_details().get("compute_capability")


def _gpu_details() -> dict[str, Any]:
    return tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turn TensorFloat-32 off. From Ampere on, a GPU otherwise rounds the factors of each product to 10 bits."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


@contextlib.contextmanager
def raising_memory_error() -> Iterator[None]:
    """A context in which running out of memory is a MemoryError, in whatever way TensorFlow reports it."""
    try:
        yield
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.ResourceExhaustedError) or _NO_MEMORY.search(error.message):
            raise MemoryError(error.message) from error
        raise
