"""Reading ahead, with a bound on what is held."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

WORKERS = 4  # each may hold a whole decoded image

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int = WORKERS) -> Iterator[R]:
    """Like `map`, while threads work on up to `ahead` further items. `Executor.map` would start on them all."""
    pool = ThreadPoolExecutor(min(WORKERS, ahead))
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
