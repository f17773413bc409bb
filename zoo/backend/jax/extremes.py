"""Maxima and minima whose derivatives survive XLA's fusions.

JAX finds the winner by comparing each operand with the result. XLA may compute an operand anew for that, with other
rounding, so that nothing wins and the gradient is lost or NaN. Recomputing changes the fusions, and so where that
happens.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from zoo.backend.interface import Tensor
from zoo.backend.jax import order

NAMES = {"max", "min", "reduce_max", "reduce_min"}


def with_safe_derivative(name: str, extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """As in JAX's own, equal operands share it evenly."""

    def derivative(operands: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
        if name.startswith("reduce"):
            return jax.jvp(extreme, [order.computed_once(*operands)], list(tangents))[1]
        (x, y), (dx, dy) = operands, tangents
        return jnp.where(x == y, (dx + dy) / 2, jnp.where(x > y if name == "max" else x < y, dx, dy))

    result = jax.custom_jvp(lambda *operands: extreme(*operands))
    result.defjvp(lambda operands, tangents: (result(*operands), derivative(operands, tangents)))
    return result
