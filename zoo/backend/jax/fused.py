"""cuDNN's fused attention, which never makes the matrix of scores but takes a mask of its size."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax.equations import Equation

CUDNN = 9, 7  # the version that a described card has


def is_available(queries: Tensor) -> bool:
    """For (batch, heads, rows, depth) of this type, on the device that the code is traced for."""
    is_supported = queries.dtype in (jnp.float16, jnp.bfloat16) and queries.shape[-1] % 8 == 0
    return is_supported and queries.shape[-1] <= 128 and cudnn.check_compute_capability("8.0")


def is_before_ampere() -> bool:
    """Whether the code is traced for a GPU, real or described, that is too old for the fused kernel."""
    return cudnn.check_compute_capability("1.0") and not cudnn.check_compute_capability("8.0")


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Tensor:
    """On (batch, rows, heads, depth)."""
    rows = queries.shape[1]
    if bias is not None and rows % 2:  # with a bias, the kernel takes only an even number
        queries = jnp.pad(queries, [(0, 0), (0, 1), (0, 0), (0, 0)])
        bias = jnp.pad(bias, [(0, 0), (0, 0), (0, 1), (0, 0)])
    options = {"scale": scale, "is_causal": causal, "implementation": "cudnn"}
    return jax.nn.dot_product_attention(queries, keys, values, bias, **options)[:, :rows]


def with_bias(equation: Equation) -> tuple[float, bool] | None:
    """Its scale and whether it is causal, if it calls the kernel on queries, keys, values, a bias and nothing else."""
    if equation.primitive.name != "custom_vjp_call" or len(equation.outvars) != 1:
        return None
    inner = next(core.jaxprs_in_params(equation.params)).eqns
    if len(inner) != 1 or inner[0].primitive is not cudnn._dot_product_attention_fwd_p_wrapper:
        return None
    params, masks = inner[0].params, (cudnn.MaskType.NO_MASK, cudnn.MaskType.CAUSAL)
    is_plain = not (params["dropout_rate"] or params["sliding_window_length"]) and params["mask_type"] in masks
    is_given = [bool(x.aval.size) for x in equation.invars]
    if not (is_plain and params["layout"] == cudnn.AttentionLayout.BTNH.value and all(is_given[:4])):
        return None
    return None if any(is_given[4:]) else (params["scale"], params["mask_type"] == cudnn.MaskType.CAUSAL)


@contextlib.contextmanager
def as_on(capability: tuple[int, int]) -> Iterator[None]:
    """A context in which JAX and Keras choose their attention for a card of this compute capability."""

    def parsed(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 10_000 * CUDNN[0] + 100 * CUDNN[1],
        check_compute_capability=lambda least: capability >= parsed(least),
        is_cuda_compute_capability_equal=lambda text: capability == parsed(text),
    ):
        yield
