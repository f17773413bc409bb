"""Under `keras.distribution` a step is one program over the whole batch, so to our code there is one replica."""

from collections.abc import Callable
from typing import NoReturn

import keras

from zoo.backend.interface import Tensor


def joined_moments(x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    return mean, variance


def is_spread(model: keras.Model) -> bool:
    return keras.distribution.distribution() is not None


def share_of_loss() -> float:
    return 1.0


def jointly(fn: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return fn(rows)


def synchronize(norm: object) -> None:
    """It sees the whole batch already."""


def is_synchronized(norm: object) -> bool:
    return False


def extend() -> None:
    """Keras lacks nothing here."""


def start_horovod() -> NoReturn:
    raise NotImplementedError("Horovod needs Keras's TensorFlow backend. On JAX, use keras.distribution.")


require_horovod_if_launched = start_horovod
