"""The steps of any classifier: a model that maps preprocessed inputs to logits."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

Preprocess = Callable[[Any], Any]


def training_step(
    model: keras.Model, preprocess: Preprocess, optimizer: keras.Optimizer, weight_decay: float, xla: bool
) -> Callable[[Any, Any, float], dict[str, float]]:
    """A function (inputs, labels, learning rate) that updates the model and returns the batch's metrics."""
    weights = model.trainable_weights
    optimizer.build(weights)

    @tf.function(jit_compile=xla, autograph=False)
    def update(inputs: Any, labels: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            loss, accuracy = _score(labels, model(preprocess(inputs), training=True))
            scaled_loss = optimizer.scale_loss(loss)
        # Coupled decay joins the gradient before momentum, which Keras's `weight_decay=` does not.
        # The optimizer divides the sum by the loss scale, so the decay is scaled too.
        decay = optimizer.scale_loss(tf.constant(weight_decay))
        gradients = tape.gradient(scaled_loss, weights)
        optimizer.apply([g + decay * w for g, w in zip(gradients, weights, strict=True)], weights)
        return loss, accuracy

    def step(inputs: Any, labels: Any, learning_rate: float) -> dict[str, float]:
        # Set from outside: the optimizer's own count of steps falls behind whenever an overflow skips one.
        optimizer.learning_rate = learning_rate
        loss, accuracy = update(inputs, labels)
        return {"loss": float(loss), "accuracy": float(accuracy), "learning_rate": learning_rate}

    return step


def evaluation(
    model: keras.Model, preprocess: Preprocess, xla: bool
) -> Callable[[Iterable[tuple[Any, Any]]], dict[str, float]]:
    """A function that scores batches of (inputs, labels), counting each example once."""

    @tf.function(jit_compile=xla, autograph=False, reduce_retracing=True)
    def score(inputs: Any, labels: Any) -> tuple[Any, Any]:
        return _score(labels, model(preprocess(inputs), training=False))

    def evaluate(batches: Iterable[tuple[Any, Any]]) -> dict[str, float]:
        total_loss, correct, count = 0.0, 0, 0
        for inputs, labels in batches:
            loss, accuracy = score(inputs, labels)
            total_loss += float(loss) * len(labels)
            correct += round(float(accuracy) * len(labels))
            count += len(labels)
        return {"test_loss": total_loss / count, "test_accuracy": correct / count}

    return evaluate


def _score(labels: Any, logits: Any) -> tuple[Any, Any]:
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    hits = tf.equal(tf.argmax(logits, axis=-1, output_type=labels.dtype), labels)
    return tf.reduce_mean(losses), tf.reduce_mean(tf.cast(hits, tf.float32))
