"""Some rows of a random tensor, equal to those of the whole, so that tiles use the plain model's dropout masks.

JAX's generator, Threefry (Salmon et al. 2011), makes each number from the key and that number's place in the tensor.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from zoo.backend.interface import Tensor


def bits(key: Tensor, width: int, rows: Tensor, inner: int) -> Tensor:
    """`whole[rows]`, where `whole` has `inner` numbers of `width` bits in each row. `key` is a key's data."""
    rows, columns = rows.astype("uint32")[:, None], jnp.arange(inner, dtype="uint32")
    # A place has 64 bits, which JAX does not offer by default.
    (a, b), (c, d) = divmod(rows, 2**16), divmod(inner, 2**16)
    middle = a * d + (b * d >> 16)
    high = a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)
    low = rows * jnp.uint32(inner) + columns
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(key[0], key[1], high + (low < columns), low))
    if width == 64:
        return first.astype("uint64") << 32 | second.astype("uint64")
    return (first ^ second).astype(f"uint{width}")


def can_start_anywhere(key: Any, width: int) -> bool:
    """For the abstract value of a key."""
    is_threefry = not key.shape and key.dtype.name == "key<fry>"
    return is_threefry and _agrees(width, jax.config.jax_threefry_partitionable)


@functools.cache
def _agrees(width: int, setting: bool) -> bool:
    @jax.jit
    def experiment(key: Tensor) -> Tensor:
        whole, rows = jax.random.bits(key, (7, 5), f"uint{width}"), jnp.arange(3, 6)
        return jnp.all(whole[rows] == bits(jax.random.key_data(key), width, rows, 5))

    with jax.core.eval_context():
        return bool(experiment(jax.random.key(1, impl="threefry2x32")))
