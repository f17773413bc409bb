"""What the drawn cases need of JAX itself."""

import contextlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

from tests.differential import blocks
from tests.differential.parts import chain, custom


class _Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self._batches = batches

    def __len__(self):
        return len(self._batches)

    def __getitem__(self, index):
        return self._batches[index]


def dataset(batches, count):
    return _Batches(batches[:count])


def trace_at_open_sizes(model, dataset):
    """JAX traces for each size that it meets."""


def outputs_of(model, x):
    """Only their shapes are needed, and running the layers one by one would compile each operation."""
    with keras.StatelessScope():
        return jax.eval_shape(model, x)


def rows_where(mask, *tensors):
    """Their number must be known, so it is the first dozen."""
    return [x[jnp.nonzero(mask, size=12)] for x in tensors]


def as_reference():
    """Under XLA, JAX's own maximum can lose its gradient, since it looks for the operand that equals the result."""

    def share(x, result, y):
        return jnp.where(x == y, 0.5, abs(x - result) < abs(y - result)).astype(result.dtype)

    return mock.patch("jax._src.lax.lax._balanced_eq", share)


def forget_traces():
    """A new `jax.jit` of the same method would use the old trace."""
    jax.clear_caches()


def build_trackers(model, batch, outputs, with_loss):
    """`fit` does that before it traces."""


@contextlib.contextmanager
def allowing(dtype):
    """Keras's own switch for 64 bits leaves JAX's constants in 32, on which many of its layers then fail.

    JAX's attention would also take its softmax in 32 bits, whose rounding the tolerance of float64 does not allow. In
    float16 it would ask for a kind of product that a CPU lacks.
    """
    is_wide = dtype == "float64"
    numpy = types.SimpleNamespace(**vars(np) | {"float16": bool, "float32": np.float64 if is_wide else np.float32})
    jax.config.update("jax_enable_x64", is_wide)
    try:
        with (
            mock.patch("keras.src.backend.config._X64_MODE", "explicit_x64" if is_wide else "off", create=True),
            mock.patch("jax._src.nn.functions.np", numpy),
        ):
            yield
    finally:
        jax.config.update("jax_enable_x64", False)


def _control_flow(d):
    @jax.custom_vjp
    def reversed_gradient(x):
        return jnp.tanh(x)

    reversed_gradient.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, upstream: (-0.5 * upstream * (1 - y * y),))
    ways = {
        "custom_vjp": lambda x, gain: reversed_gradient(x * gain),
        "cond": lambda x, gain: lax.cond(jnp.isfinite(x).all(), lambda: jnp.sin(x * gain), lambda: x * gain),
        "fori_loop": lambda x, gain: lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y * gain + x), x),
        "jit": jax.jit(lambda x, gain: jnp.sin(x * gain) * x),
        "checkpoint": jax.checkpoint(lambda x, gain: jnp.sin(x * gain) * x),
    }
    way = d.pick(*ways)
    layer = custom(way, lambda self, x, mask: ways[way](x, self.gain.value), gain=(d.width,))
    return chain(blocks.pointwise(d), layer)


BLOCKS = {_control_flow: 2}
