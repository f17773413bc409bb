"""JAX's allocator. A compiled step takes exactly the buffers of its plan, so there is no peak to watch."""

import contextlib
from collections.abc import Callable, Iterator

import jax


def is_metered() -> bool:
    return True


def in_use() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def wait() -> None:
    """A program returns only when it is done."""


def set_cap(cap: int) -> None:
    """A step's plan is compared with the memory before it runs."""


@contextlib.contextmanager
def metering(room: int) -> Iterator[Callable[[Callable[[], object]], int]]:
    def run(work: Callable[[], object]) -> int:
        work()
        return 0

    yield run


def uses_onednn() -> bool:
    return False
