"""`zoo.tiled_loss`: what "memory" does in a model's `train_step`, for a training loop of your own."""

import warnings
from typing import Any

import keras

from zoo.backend import tiler
from zoo.engine import row_tiles
from zoo.engine.errors import KeptLayerWarning


def tiled_loss(loss: Any, targets: Any, logits: Any, sample_weight: Any = None) -> Any:
    """`loss(targets, logits)`, with the projection that makes the logits and the loss computed a few rows at a time.

    Call it inside a `tf.function`, on the logits of any model that was called in that function. On JAX, call it inside
    `jax.jit`, on the output of a model under "memory". If nothing else uses the logits, they never exist whole, in
    either pass. `loss` is a Keras loss or its name, a metric, or a function.

    >>> import tensorflow as tf
    >>> head, hidden, targets = keras.layers.Dense(4096), tf.zeros((2, 2048, 8)), tf.zeros((2, 2048))
    >>> entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    >>> print(f"{tf.function(lambda: tiled_loss(entropy, targets, head(hidden)))():.2f}")
    8.32
    """
    if reason := tiler.why_whole(keras.tree.flatten(logits)):
        warnings.warn(f"zoo.tiled_loss saves nothing {reason}", KeptLayerWarning, stacklevel=2)
    function = keras.losses.get(loss) if isinstance(loss, str) else loss
    options = {} if sample_weight is None else {"sample_weight": sample_weight}
    return row_tiles.on_logits(logits, lambda: function(targets, logits, **options))
