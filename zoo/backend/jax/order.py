"""Making operations wait for others."""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax import lax

from zoo.backend.interface import Tensor


def barrier(tensors: Sequence[Tensor], after: Sequence[Tensor | None] = ()) -> list[Tensor]:
    return lax.optimization_barrier((list(tensors), list(after)))[0]


firmly_after = barrier


def not_before(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()
