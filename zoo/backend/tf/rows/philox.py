"""Some rows of a random tensor, equal to those of the whole, so that tiles use the plain model's dropout masks.

Philox (Salmon et al. 2011) makes the numbers `4 * i` to `4 * i + 3` from the counter plus `i`. So a draw can start
anywhere, if we add to its counter.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import order

_BITS = 128  # for each value of the counter


def uniform_rows(
    key: Tensor, counter: Tensor, algorithm: int, dtype: tf.DType, shape: list[Size], first: Size, count: Size
) -> Tensor:
    """`whole[:, first : first + count]`, where `whole` is the uniform draw of this shape, which has three axes."""
    blocks, length, width = shape
    group = _BITS // max(8 * dtype.size, 32)
    spare = 0 if isinstance(width, int) and width % group == 0 else group - 1

    def draw(block: Tensor) -> Tensor:
        start = (tf.cast(block, tf.int64) * tf.cast(length, tf.int64) + tf.cast(first, tf.int64)) * tf.cast(
            width, tf.int64
        )
        # A counter that was made from a seed starts with 64 bits of zeros, so nothing is carried.
        moved = tf.bitcast(counter, tf.int64) + tf.one_hot(0, counter.shape[0], dtype=tf.int64) * (start // group)
        values = _uniform([count * width + spare], key, tf.bitcast(moved, tf.uint64), algorithm, dtype)
        return tf.slice(values, [tf.cast(start % group, tf.int32)], [count * width]) if spare else values

    return tf.reshape(tf.map_fn(draw, tf.range(blocks), fn_output_signature=dtype), [blocks, count, width])


def can_start_anywhere(algorithm: int, dtype: tf.DType) -> bool:
    """Tries it on this machine's device. XLA has a generator of its own, so it is tried as the step will run."""
    return _can_start_anywhere(algorithm, dtype, order.in_xla())


@functools.cache
def _can_start_anywhere(algorithm: int, dtype: tf.DType, xla: bool) -> bool:
    def agrees(seed: Tensor) -> Tensor:
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        rows = uniform_rows(key, counter, algorithm, dtype, [2, 7, 5], 3, 3)
        return tf.reduce_all(rows == _uniform([2, 7, 5], key, counter, algorithm, dtype)[:, 3:6])

    def experiment() -> bool:
        return bool(tf.function(agrees, autograph=False, jit_compile=xla)(tf.constant([1, 2])))

    with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's graph, tapes and strategy
        return pool.submit(experiment).result()


def _uniform(shape: list[Size], key: Tensor, counter: Tensor, algorithm: int, dtype: tf.DType) -> Tensor:
    return tf.raw_ops.StatelessRandomUniformV2(shape=shape, key=key, counter=counter, alg=algorithm, dtype=dtype)
