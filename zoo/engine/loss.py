"""`zoo.tiled_loss`: what "memory" does for the loss of `fit`, for a training step of your own."""

import warnings
from typing import Any

import keras

from zoo.backend import require_tensorflow, tracing
from zoo.engine import row_tiles
from zoo.engine.errors import KeptLayerWarning


def tiled_loss(loss: Any, targets: Any, logits: Any, sample_weight: Any = None) -> Any:
    """`loss(targets, logits)`, with the projection that makes the logits and the loss computed a few rows at a time.

    Call it inside a `tf.function`, on the logits of any model that was called in that function. If nothing else uses
    the logits, they never exist whole, in either pass. `loss` is a Keras loss or its name, a metric, or a function.

    >>> import tensorflow as tf
    >>> head, hidden, targets = keras.layers.Dense(4096), tf.zeros((2, 2048, 8)), tf.zeros((2, 2048))
    >>> entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    >>> print(f"{tf.function(lambda: tiled_loss(entropy, targets, head(hidden)))():.2f}")
    8.32
    """
    require_tensorflow("zoo.tiled_loss")
    if not tracing.is_tracing():
        message = "zoo.tiled_loss saves nothing in eager mode, where the logits exist already. Use a tf.function."
        warnings.warn(message, KeptLayerWarning, stacklevel=2)
    function = keras.losses.get(loss) if isinstance(loss, str) else loss
    with row_tiles.logits(logits):
        return function(targets, logits, **({} if sample_weight is None else {"sample_weight": sample_weight}))
