"""What Keras lacks for several replicas, added to its classes by `extend`. With one replica it changes nothing.

It is added to the classes, and not to a model, because nobody shows us every object that needs it: a model may be
loaded later, a loss may own a seed generator, and an optimizer may make others as it goes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.layers import BatchNormalization
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from tensorflow.python.framework import random_seed

from zoo.backend.compatibility import require_keras
from zoo.backend.interface import Tensor
from zoo.backend.keras_training import load_synchronized, save_synchronized
from zoo.backend.tf import programs, replicas, windows


@functools.cache
def extend() -> None:
    require_keras("_all_reduce_sum_gradients", "_moments", "current_call_ctx")
    for owner, name, wrapper in (
        (TFOptimizer, "_all_reduce_sum_gradients", _summed_once),
        (keras.random.SeedGenerator, "next", _own_seed),
        (BatchNormalization, "_moments", _joined_moments),
        (random_seed, "get_seed", _own_tensorflow_seeds),
    ):
        setattr(owner, name, _wrapped(getattr(owner, name), wrapper))
    BatchNormalization.save_assets, BatchNormalization.load_assets = save_synchronized, load_synchronized


def synchronize(norm: BatchNormalization) -> None:
    norm.synchronized = True


def is_synchronized(norm: BatchNormalization) -> bool:
    """Whether it takes its moments over all replicas. By itself, Keras's option reaches tf.distribute alone."""
    return norm.synchronized and bool(
        extend.cache_info().currsize or hasattr(norm, "moments") or replicas.in_strategy()
    )


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if replicas.count() > 1 else original(*args, **kwargs)

    return programs.unconverted(call)


def _summed_once(original: Callable[..., Any], optimizer: keras.Optimizer, pairs: Any) -> Any:
    """Under tf.distribute Keras sums the gradients itself, but only after it has clipped and checked them."""
    return list(pairs) if replicas.are_combined() else original(optimizer, pairs)


def _draws_alone() -> bool:
    """Outside a layer or a step, as when the data is split, the replicas may rely on drawing the same numbers."""
    return replicas.in_step() or global_state.get_global_attribute("current_call_ctx") is not None


def _own_seed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """The generator's state stays the same on all replicas, so it can be saved, broadcast and compared."""
    seed = original(*args, **kwargs)
    return seed + np.array([replicas.seed_offset(), 0]) if _draws_alone() else seed


def _own_tensorflow_seeds(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int | None, int | None]:
    """For `tf.random` and `tf.nn.dropout`, which are seeded as their operations are made."""
    first, second = original(*args, **kwargs)
    return (first + replicas.seed_offset() if first is not None and _draws_alone() else first), second


def _joined_moments(original: Callable[..., Any], norm: BatchNormalization, inputs: Tensor, mask: Tensor | None) -> Any:
    if not norm.synchronized:
        return original(norm, inputs, mask)
    if mask is None:
        return replicas.joined_moments(inputs, *ops.moments(inputs, norm._reduction_axes))
    unmasked = ops.mean(ops.cast(mask, "float32")) * ops.cast(math.prod(windows.sizes(inputs)), "float32")
    return replicas.joined(unmasked, *original(norm, inputs, mask))
