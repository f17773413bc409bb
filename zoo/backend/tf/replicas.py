"""What the replicas of a step do together, the same under tf.distribute and under Horovod.

Each function is called from inside the step, by every replica. With neither library at work there is one replica.
"""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, windows

_SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SEED_STRIDE = 1_000_003  # layers that users seed often have neighbouring seeds

# The replicas that are inside `applying_combined`. Threads would not tell: loss scaling goes on in new ones.
_applying: set[int] = set()


@functools.cache
def start_horovod() -> Any:
    try:
        import horovod.tensorflow as hvd
    except (ImportError, tf.errors.NotFoundError) as error:
        raise ImportError(
            f"Horovod is not installed for this TensorFlow ({str(error).partition(chr(10))[0]}). "
            "`make horovod` builds it."
        ) from error
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        is_pinned = len(gpus) == 1 and "SLURM_GPUS_PER_TASK" in os.environ
        if hvd.local_size() > len(gpus) and not is_pinned:
            raise RuntimeError(f"This machine has {hvd.local_size()} ranks and {len(gpus)} GPUs. Start one for each.")
        tf.config.set_visible_devices(gpus[0 if is_pinned else hvd.local_rank()], "GPU")
    return hvd


def require_horovod_if_launched() -> None:
    """Without this, ranks that never started Horovod would each train alone."""
    sizes = [os.environ.get(name, "1") for name in _SIZE_VARIABLES]
    if "PMIX_RANK" in os.environ:  # PMIx tells a process its rank alone, and Slurm adds how many there are
        sizes += [os.environ.get("SLURM_STEP_NUM_TASKS", "1"), "1" if os.environ["PMIX_RANK"] == "0" else "several"]
    if set(sizes) != {"1"} and not horovod() and "TF_CONFIG" not in os.environ:
        raise RuntimeError("This process is one of several ranks. Call zoo.distribute.init() first.")


def horovod() -> Any:
    """`horovod.tensorflow` if this process is one of several ranks, and otherwise None. It imports nothing."""
    module = sys.modules.get("horovod.tensorflow")
    return module if module is not None and module.is_initialized() and module.size() > 1 else None


def in_strategy() -> Any:
    """The replica context if a strategy is running this code on several replicas, and otherwise None."""
    context = tf.distribute.get_replica_context()
    return context if context is not None and context.num_replicas_in_sync > 1 else None


def in_step() -> bool:
    """Whether this code is being traced, or is run by a strategy, as even an eager step of `fit` is."""
    context = tf.distribute.get_replica_context()
    return autodiff.is_tracing() or context not in (None, distribute_lib._get_default_replica_context())


def index() -> int:
    if context := in_strategy():
        return int(tf.get_static_value(context.replica_id_in_sync_group))
    return hvd.rank() if (hvd := horovod()) else 0


def count() -> int:
    if context := in_strategy():
        return context.num_replicas_in_sync
    return hvd.size() if (hvd := horovod()) else 1


def is_spread(model: keras.Model) -> bool:
    """Whether it was built for several devices."""
    return model.distribute_strategy.num_replicas_in_sync > 1


def share_of_loss() -> float:
    """What a replica multiplies its mean loss by: a strategy sums the gradients, where Horovod averages them."""
    return 1 / context.num_replicas_in_sync if (context := in_strategy()) else 1.0


def total(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each one's sum over the replicas."""
    if tensors and (context := in_strategy()):
        return context.all_reduce("SUM", [tf.identity(x) for x in tensors])  # which gives each one a device
    if tensors and (hvd := horovod()):
        sums = hvd.grouped_allreduce(list(tensors), op=hvd.Sum)
        return [tf.ensure_shape(y, x.shape) for x, y in zip(tensors, sums, strict=True)]
    return list(tensors)


def combined(gradients: Gradients, compression: str | None = None) -> Gradients:
    """The gradients of the mean loss of all replicas, from those of each one's `share_of_loss`."""
    if count() == 1:
        return gradients
    own = [tf.convert_to_tensor(g) for g in gradients if g is not None]
    # One message holds one type, and Horovod refuses bfloat16.
    widest = "float64" if any(g.dtype == tf.float64 for g in own) else "float32"
    sums = total([tf.cast(g, compression or widest) for g in own])
    divisor = count() * share_of_loss()
    means = (tf.cast(each, g.dtype) / divisor for each, g in zip(sums, own, strict=True))
    return [None if g is None else next(means) for g in gradients]


@contextlib.contextmanager
def applying_combined() -> Iterator[None]:
    """A context for applying `combined` gradients, which no optimizer inside it may combine again."""
    _applying.add(own := index())
    try:
        yield
    finally:
        _applying.discard(own)


def are_combined() -> bool:
    return index() in _applying


def average(variables: Sequence[keras.Variable]) -> None:
    for variable, summed in zip(variables, total([autodiff.read(v.value) for v in variables]), strict=True):
        variable.assign(summed / count())


def joined_moments(x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of all replicas' `x`, from each one's own."""
    return joined(math.prod(windows.sizes(x)), mean, variance)


def joined(size: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Likewise, for moments of `size` values. One exchange does, with no difference of large sums."""
    if count() == 1:
        return mean, variance
    values = tf.cast(size, mean.dtype)
    own = tf.stack([mean, variance, tf.fill(tf.shape(mean), values)])
    own = tf.where(values > 0, own, tf.zeros((), own.dtype))  # an empty batch has NaN for moments
    table = tf.one_hot(index(), count(), dtype=own.dtype)[:, None, None] * own
    table = autodiff.with_gradient(lambda rows: total([rows])[0], [table], lambda upstream: list(total([upstream])))
    means, variances, sizes = tf.unstack(table, 3, axis=1)
    shares = tf.stop_gradient(sizes / tf.reduce_sum(sizes, 0))
    mean = tf.reduce_sum(shares * means, 0)
    return mean, tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)


def from_first_rank(value: np.ndarray) -> np.ndarray:
    with tf.device("CPU"):
        return horovod().broadcast(tf.constant(value), 0, name="broadcast").numpy()


def own_zeros(like: keras.Variable) -> tf.Variable:
    """A variable of which each replica has a value of its own."""
    local = tf.VariableSynchronization.ON_READ
    return tf.Variable(tf.zeros(like.shape, like.dtype), trainable=False, synchronization=local)


def seed_offset() -> int:
    """What this replica adds to a seed, to draw numbers of its own."""
    return index() * _SEED_STRIDE


def jointly(fn: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """This replica's rows of `fn(the rows of all replicas)`, which each process works out once."""
    size = tf.shape(rows)[:1]
    if context := in_strategy():

        def merged(strategy: tf.distribute.Strategy, rows: Any, size: Any) -> tuple[Tensor, Tensor]:
            return fn(strategy.gather(rows, 0)), strategy.gather(size, 0)

        joined, sizes = context.merge_call(merged, (rows, size))
    elif hvd := horovod():
        joined, sizes = fn(hvd.allgather(rows)), hvd.allgather(size)
    else:
        return fn(rows)
    start = tf.reduce_sum(sizes[: index()])
    return tf.ensure_shape(joined[start : start + size[0]], rows.shape)
