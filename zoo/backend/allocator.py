"""TensorFlow's allocator: what it holds, the most that it has held, and how much it may."""

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.util import _pywrap_util_port

# Both are read once, as TensorFlow starts. The first gives the CPU the allocator of a GPU, which keeps statistics.
METER_VARIABLE, CAP_VARIABLE = "TF_CPU_ALLOCATOR_USE_BFC", "TF_CPU_BFC_MEM_LIMIT_IN_MB"


def on_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def device() -> str:
    """Where TensorFlow runs a step unless told otherwise."""
    return "GPU:0" if on_gpu() else "CPU:0"


def is_metered() -> bool:
    """Whether the allocator keeps statistics. The environment cannot say: it may have been changed too late."""
    try:
        with tf.device(device()):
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


def gpu_capacity() -> int:
    """What TensorFlow may use of the first GPU."""
    return next(found.memory_limit for found in device_lib.list_local_devices() if found.device_type == "GPU")


def gpu_name() -> str:
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return details.get("device_name", "unknown model")


def claim_whole(cap: int) -> None:
    """Make the CPU's allocator take all of its cap as one region, as a GPU's does. No page of it is touched.

    Left alone, it takes regions of doubling size, which never merge, so a large tensor fails with room to spare.
    """
    size = cap - 4 * 2**20  # it may have its first region already
    if size > 0:
        tf.raw_ops.Empty(shape=[size // 2**20, 2**18], dtype=tf.float32)


def uses_onednn() -> bool:
    """Whether the CPU's kernels are oneDNN's. TF_ENABLE_ONEDNN_OPTS decides, and without it the processor does."""
    return bool(_pywrap_util_port.IsMklEnabled())
