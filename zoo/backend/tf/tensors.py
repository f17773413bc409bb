"""Operations on tensors that `keras.ops` lacks."""

from typing import Any

import numpy as np
import tensorflow as tf

from zoo.backend.interface import Tensor
from zoo.backend.tf import autodiff, structure

dense = tf.convert_to_tensor  # the gradient of an embedding has only the rows that were used


def is_composite(x: Any) -> bool:
    return isinstance(x, tf.RaggedTensor | tf.SparseTensor)


def is_dataset(x: Any) -> bool:
    return isinstance(x, tf.data.Dataset)


def dtype_of(array: np.ndarray) -> str:
    return tf.as_dtype(array.dtype).name


def repeated(rows: np.ndarray, count: int) -> Tensor:
    """`count` rows on the device, made by repeating these. They may hold text."""
    return tf.gather(rows, np.arange(count) % len(rows))


def arbitrary_loss(outputs: Any, added_losses: list[Tensor]) -> Tensor:
    """A fixed random projection of all outputs and added losses. A plain sum would not do: a softmax's is constant."""
    total = tf.zeros(())
    for index, y in enumerate(structure.split([outputs, added_losses])[1]):
        if autodiff.is_differentiable(y):
            y = y if y.dtype == tf.float64 else tf.cast(y, tf.float32)
            direction = tf.random.stateless_normal(tf.shape(y), (index, 1), dtype=y.dtype)
            # About unit length, at which gradients neither overflow nor vanish in float16.
            scale = tf.math.rsqrt(tf.cast(tf.maximum(tf.size(y, tf.int64), 1), y.dtype))
            total += tf.cast(tf.reduce_sum(y * direction) * scale, tf.float32)
    return total
