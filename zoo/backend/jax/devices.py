"""The device that a step runs on."""

import contextlib
from collections.abc import Iterator

import jax

from zoo.backend.jax import cards

card_named = cards.named


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def targets_gpu() -> bool:
    """XLA fuses a step on any device, so one plan serves them all, and also a card that is only described."""
    return True


def compiles(asked: bool | None) -> bool:
    return True


def card_capacity(name: str) -> int:
    return cards.CARDS[name].gibibytes * 2**30


def capacity() -> int:
    return jax.local_devices()[0].memory_stats()["bytes_limit"]


def gpu_name() -> str:
    return jax.local_devices()[0].device_kind


def gpu_capability() -> tuple[int, ...] | None:
    text = getattr(jax.local_devices()[0], "compute_capability", "")
    return tuple(map(int, text.split("."))) if text.replace(".", "").isdecimal() else None


def full_float32() -> contextlib.AbstractContextManager[None]:
    """Turn TensorFloat-32 off. From Ampere on, a GPU otherwise rounds the factors of each product to 10 bits."""
    return jax.default_matmul_precision("highest")


@contextlib.contextmanager
def raising_memory_error() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from error
        raise
