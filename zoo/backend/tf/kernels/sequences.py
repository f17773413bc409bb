"""Operations for transformers: dropout masks that can be drawn block by block, and a lean GELU."""

import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from zoo.backend import slicing
from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, order
from zoo.backend.tf.replay.segments import saved
from zoo.backend.tf.windows import Size, loop, most

_GENERATOR = "philox"  # a graph's own. Left to choose on a CPU, XLA takes several times as long over each mask


def dropout_mask(seed: Tensor, number: Size, shape: Sequence[Size], rate: float) -> Tensor:
    """The values that dropout keeps. Each `number` is another mask from the same seed."""
    seed = tf.random.experimental.stateless_fold_in(tf.cast(seed, tf.int32), tf.cast(number, tf.int32), _GENERATOR)
    return tf.random.stateless_uniform(shape, seed, alg=_GENERATOR) >= rate


def dropout_mask_in_blocks(seed: Tensor, count: Size, shape: Sequence[Size], rate: float) -> Tensor:
    """The first `count` masks of shape (batch, heads, rows, keys), joined along their rows."""
    if isinstance(count, int) and count == 1:
        return dropout_mask(seed, 0, shape, rate)

    def block(number: Tensor) -> Tensor:
        return dropout_mask(seed, number, shape, rate)

    if isinstance(count, int) and slicing.is_expected():
        return tf.concat([*map(block, range(count))], axis=2)

    def draw(number: Tensor, state: list[Tensor]) -> list[Tensor]:
        # Store the previous block, not the new one. XLA would fuse the generator into the store, and slow it down.
        return [tf.tensor_scatter_nd_update(state[0], [[most(number - 1, 0)]], state[1][None]), block(number)]

    if order.in_xla():  # given constants to start from, it would set aside the masks of all layers at once
        blocks, _ = loop(count + 1, draw, [tf.fill([count, *shape], seed[0] > 0), tf.fill(shape, seed[0] > 0)])
    else:
        blocks = tf.map_fn(block, tf.range(count), fn_output_signature=tf.bool, parallel_iterations=1)
    return tf.reshape(tf.transpose(blocks, [1, 2, 0, 3, 4]), [shape[0], shape[1], count * shape[2], shape[3]])


def gelu(x: Tensor) -> Tensor:
    """The exact GELU, whose gradient keeps `x` and nothing else."""

    def cdf(x: Tensor) -> Tensor:
        return 0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))

    def backward(dy: Tensor) -> Gradients:
        late, dy = order.barrier([*kept(), dy])  # or the slope is worked out in the forward pass, and kept
        return [dy * (cdf(late) + late * tf.exp(late * late * -0.5) * math.sqrt(0.5 / math.pi))]

    kept = saved(x)
    return autodiff.with_gradient(lambda x: x * cdf(x), [x], backward)


def require_at_most(size: Size, limit: int, message: str) -> Size:
    """`size`, once it is checked: now if it is known, or else as the graph runs."""
    if isinstance(size, int):
        if size > limit:
            raise ValueError(f"{message} The input has {size}.")
        return size
    with tf.control_dependencies([tf.debugging.Assert(size <= limit, [f"{message} The input has:", size])]):
        return tf.identity(size)


def rows_of(mask: Tensor, rows: Tensor) -> Tensor:
    return tf.gather(mask, rows, axis=2)


def products(queries: Tensor, keys: Tensor) -> Tensor:
    """Of each query with each key, without a transposed copy of the keys."""
    return tf.matmul(queries, keys, transpose_b=True)


def fused_attention(queries: Tensor, keys: Tensor) -> Callable[..., Tensor] | None:
    """TensorFlow has no such kernel."""
    return None


def dropped_product(weights: Tensor, dropout_mask: Tensor, values: Tensor) -> Tensor:
    """`(weights * dropout_mask) @ values`, whose gradient keeps no second copy of the weights."""

    def backward(dy: Tensor) -> Gradients:
        weights, dropout_mask, values = kept()
        late, dy = order.barrier([weights, dy])
        of_values = tf.matmul(tf.where(dropout_mask, late, tf.zeros((), dy.dtype)), dy, transpose_a=True)
        dy, of_values = order.barrier([dy, of_values])  # one matrix at a time
        return [tf.where(dropout_mask, products(dy, values), tf.zeros((), dy.dtype)), of_values]

    def forward(dropout_mask: Tensor, weights: Tensor, values: Tensor) -> Tensor:
        return tf.matmul(tf.where(dropout_mask, weights, tf.zeros((), weights.dtype)), values)

    kept = saved(weights, dropout_mask, values)
    return autodiff.with_gradient(functools.partial(forward, dropout_mask), [weights, values], backward)
