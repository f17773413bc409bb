"""Under `keras.distribution` a step is one program over the whole batch, so to our code there is one replica."""

from typing import NoReturn

from zoo.backend.interface import Tensor


def joined_moments(x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    return mean, variance


def is_synchronized(norm: object) -> bool:
    return False


def extend() -> None:
    """Keras lacks nothing here."""


def start_horovod() -> NoReturn:
    raise NotImplementedError("Horovod needs Keras's TensorFlow backend. On JAX, use keras.distribution.")


require_horovod_if_launched = start_horovod
