"""Operations on tensors that `keras.ops` lacks."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from zoo.backend.interface import Tensor
from zoo.backend.jax import autodiff, structure

dense = jnp.asarray


def is_composite(x: Any) -> bool:
    return isinstance(x, sparse.JAXSparse)


def is_dataset(x: Any) -> bool:
    """Keras takes TensorFlow's on every backend."""
    return "tensorflow" in sys.modules and isinstance(x, sys.modules["tensorflow"].data.Dataset)


def dtype_of(array: np.ndarray) -> str:
    if array.dtype.kind in "OSU":
        raise ValueError("JAX has no tensors of text. Tokenize it first.")
    return jax.dtypes.canonicalize_dtype(array.dtype).name


def repeated(rows: np.ndarray, count: int) -> Tensor:
    """`count` rows on the device, made by repeating these."""
    return jnp.asarray(rows[np.arange(count) % len(rows)])


def arbitrary_loss(outputs: Any, added_losses: list[Tensor]) -> Tensor:
    """A fixed random projection of all outputs and added losses. A plain sum would not do: a softmax's is constant."""
    total = jnp.zeros((), "float32")
    for index, y in enumerate(structure.split([outputs, added_losses])[1]):
        if autodiff.is_differentiable(y):
            y = y.astype(jnp.promote_types(y.dtype, "float32"))
            # About unit length, at which gradients neither overflow nor vanish in float16.
            total += jnp.sum(y * jax.random.normal(jax.random.key(index), y.shape, y.dtype)) * max(y.size, 1) ** -0.5
    return total
