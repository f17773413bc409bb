"""The device that a step runs on."""

import contextlib
from collections.abc import Iterator

import jax


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


targets_gpu = has_gpu


def compiles(asked: bool | None) -> bool:
    return True


@contextlib.contextmanager
def raising_memory_error() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from error
        raise
