"""Checks of the private parts of TensorFlow whose change would raise no error by itself."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from zoo.backend.compatibility import unsupported


def probe(consequence: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turns a small experiment, which returns whether TensorFlow behaved as we need, into a check that runs once."""

    def decorate(experiment: Callable[[], bool]) -> Any:
        @functools.cache
        def check() -> None:
            with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's graph, tapes and strategy
                if not pool.submit(experiment).result():
                    raise unsupported(f"TensorFlow {tf.__version__} has changed a private part", consequence)

        return check

    return decorate
