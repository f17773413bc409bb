"""TensorFlow's allocator: what it holds, the most that it has held, and how much it may."""

import contextlib
import os
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.util import _pywrap_util_port

from zoo.backend.tf import devices

# Both are read once, as TensorFlow starts. The first gives the CPU the allocator of a GPU, which keeps statistics.
METER_VARIABLE, CAP_VARIABLE = "TF_CPU_ALLOCATOR_USE_BFC", "TF_CPU_BFC_MEM_LIMIT_IN_MB"

_is_one_region = False


def device() -> str:
    """Where TensorFlow runs a step unless told otherwise."""
    return "GPU:0" if devices.has_gpu() else "CPU:0"


def is_metered() -> bool:
    """Whether the allocator keeps statistics. The environment cannot say: it may have been changed too late."""
    try:
        _held = tf.raw_ops.Empty(shape=[256], dtype=tf.float32)
        return in_use() > 0
    except ValueError:
        return False


def in_use() -> int:
    return tf.config.experimental.get_memory_info(device())["current"]


def peak() -> int:
    """The most that was in use since `reset_peak`."""
    return tf.config.experimental.get_memory_info(device())["peak"]


def reset_peak() -> None:
    tf.config.experimental.reset_memory_stats(device())


def wait() -> None:
    """Return when the device has done all that it was given."""
    tf.test.experimental.sync_devices()


def set_cap(cap: int) -> None:
    """Keep the CPU's tensors within `cap` bytes, unless there is a cap already or TensorFlow has started."""
    if not context.context()._initialized:
        os.environ.setdefault(CAP_VARIABLE, str(max(cap // 2**20, 1)))


def claim_whole_cap() -> None:
    """Make the CPU's allocator take its cap as one region, as a GPU's does. Its index of that takes 3% as much.

    Left alone, it takes regions of doubling size, which never merge, so a large tensor fails with room to spare.
    """
    global _is_one_region
    _is_one_region = True
    if (mebibytes := int(os.environ[CAP_VARIABLE]) - 4) > 0:  # it may have its first region already
        _untouched(mebibytes)


@contextlib.contextmanager
def metering(room: int) -> Iterator[Callable[[Callable[[], object]], int]]:
    """Yields a function that does some work, and returns the most that it added to what the allocator held."""
    if not is_metered():
        raise RuntimeError(
            f"The CPU's allocator keeps no statistics unless {METER_VARIABLE}=true is set before TensorFlow starts. "
            "Set it, or use zoo.profile, which then measures in a child process."
        )

    def rise(work: Callable[[], object]) -> int:
        reset_peak()
        before = in_use()
        work()
        return max(peak() - before, 0)

    with one_free_block(room):
        yield rise


@contextlib.contextmanager
def one_free_block(room: int) -> Iterator[None]:
    """Serve the CPU's large tensors from one free block, as in a fresh process on a GPU. It may take `room` bytes.

    The allocator hands out a free chunk whole unless it is twice the size asked for, and counts all of it. So XLA's
    one buffer of 33 MiB counts as 64 if that is the size of a new region, or of a hole that earlier work has left.
    """
    plugs = []
    if not devices.has_gpu() and not _is_one_region:
        # The holes that are plugged must be a small part of the cap, whose default is TensorFlow's.
        mebibytes = min(room // 2**20, int(os.environ.get(CAP_VARIABLE, 2**16)) // 32)
        block = 2 ** (max(mebibytes, 1).bit_length() - 1)
        start, size = _address(_untouched(block)), block // 2
        while size:  # the best fit comes first, so the block is used only when no hole is large enough
            plugs.append(_untouched(size))
            if start <= _address(plugs[-1]) < start + block * 2**20:
                plugs.pop()
                size //= 2
    yield


def _untouched(mebibytes: int) -> tf.Tensor:
    """A tensor whose pages are never written, and so take no physical memory."""
    return tf.raw_ops.Empty(shape=[mebibytes, 2**18], dtype=tf.float32)


def _address(tensor: tf.Tensor) -> int:
    return np.asarray(memoryview(tensor)).ctypes.data


def uses_onednn() -> bool:
    """Whether the CPU's kernels are oneDNN's. TF_ENABLE_ONEDNN_OPTS decides, and without it the processor does."""
    return bool(_pywrap_util_port.IsMklEnabled())
