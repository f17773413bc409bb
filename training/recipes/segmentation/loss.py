"""Dice with cross-entropy, as in nnU-Net (Isensee et al. 2021), and the step that takes it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training.data.segmentation.legend import IGNORED
from zoo.memory import StepSpec


class DiceAndCrossEntropy(keras.losses.Loss):
    """Each case's own loss, so that it does not matter how cases are shared among batches and replicas.

    Dice is averaged over the classes without the background. One pixel is added above and below the line, so that a
    class which the case lacks has a gradient too, and scores 1 once it is no longer predicted. That term is weighted
    by the class's frequency, which is the share of the training cases that have it. Otherwise, where most masks are
    empty, the quickest way down would be to predict nothing at all.
    """

    def __init__(self, frequencies: Sequence[float]) -> None:
        super().__init__(reduction=None, dtype="float32")
        self._frequencies = list(frequencies[1:])

    def call(self, labels: Any, logits: Any) -> Any:
        truth, counts = _truth(labels, logits)
        logs = tf.nn.log_softmax(logits)
        entropy = -tf.reduce_sum(_total(truth * logs), -1) / tf.maximum(_total(counts)[:, 0], 1)
        both, true, predicted = tf.unstack(_overlaps(truth, tf.exp(logs) * counts)[..., 1:], axis=1)
        dice = (2 * both + 1) / (true + predicted + 1)
        return entropy + 1 - tf.reduce_mean(tf.where(true > 0, dice, 1 - (1 - dice) * self._frequencies), -1)


def overlaps(labels: Any, logits: Any) -> Any:
    """For each case and class, the pixels that are (both, true, predicted). The result is (cases, 3, classes)."""
    truth, counts = _truth(labels, logits)
    return _overlaps(truth, tf.one_hot(tf.argmax(logits, -1, tf.int32), logits.shape[-1]) * counts)


def step_spec(shape: tuple[int, ...], frequencies: Sequence[float], **fields: Any) -> StepSpec:
    """For cases of this shape, with their channels."""

    def metrics(labels: Any, logits: Any) -> dict[str, Any]:
        both, true, predicted = tf.unstack(overlaps(labels, logits)[..., 1:], axis=1)
        total = tf.reduce_sum(tf.math.divide_no_nan(2 * both, true + predicted))
        count = tf.reduce_sum(tf.sign(true + predicted))
        return {"dice": tf.where(count > 0, total / tf.maximum(count, 1), 1.0)}

    targets = np.zeros((1, *shape[:-1]), np.uint8)
    return StepSpec(
        input_shape=shape, targets=targets, loss=DiceAndCrossEntropy(frequencies), metrics=metrics, **fields
    )


def _truth(labels: Any, logits: Any) -> tuple[Any, Any]:
    """The labels one-hot, and whether each pixel counts. One that is ignored belongs to no class."""
    labels = tf.cast(labels, tf.int32)  # Keras has made them floats
    return tf.one_hot(labels, logits.shape[-1]), tf.cast(tf.not_equal(labels, IGNORED), tf.float32)[..., None]


def _total(values: Any) -> Any:
    """Over each case's pixels. One axis at a time, since a float32 that is added to stops growing at 2²⁴."""
    for _ in values.shape[1:-1]:
        values = tf.reduce_sum(values, 1)
    return values


def _overlaps(truth: Any, predicted: Any) -> Any:
    return tf.stack([_total(truth * predicted), _total(truth), _total(predicted)], axis=1)
