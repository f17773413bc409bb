"""Operations on tensors that `keras.ops` lacks."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import sparse

dense = jnp.asarray


def is_composite(x: Any) -> bool:
    return isinstance(x, sparse.JAXSparse)
