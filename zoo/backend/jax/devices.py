"""The device that a step runs on, or is traced for."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

_pretending = contextvars.ContextVar("tracing_for_gpu", default=False)


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def targets_gpu() -> bool:
    return _pretending.get() or has_gpu()


def compiles(asked: bool | None) -> bool:
    return True


@contextlib.contextmanager
def tracing_for_gpu() -> Iterator[None]:
    token = _pretending.set(True)
    try:
        yield
    finally:
        _pretending.reset(token)


@contextlib.contextmanager
def raising_memory_error() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from error
        raise
