"""The steps of any classifier: a model that maps preprocessed inputs to logits."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training.recipes.scores import Scores

Preprocess = Callable[[Any], Any]
Batches = Iterable[tuple[Any, Any]]  # of inputs and labels


def training_step(
    model: keras.Model,
    preprocess: Preprocess,
    optimizer: keras.Optimizer,
    *,
    xla: bool,
    coupled_decay: float = 0.0,
    class_weights: Sequence[float] | None = None,
    accumulate: int = 1,
) -> Callable[[Batches, float], dict[str, float]]:
    """A function (`accumulate` batches, learning rate) that updates the model once and returns their mean metrics."""
    weights = model.trainable_weights
    optimizer.build(weights)
    # These are zero between steps, so a snapshot can leave them out. Keras's own accumulation loses its place
    # when an overflow skips a batch.
    totals = [tf.Variable(tf.zeros(w.shape, w.dtype), trainable=False) for w in weights] if accumulate > 1 else []

    def apply(gradients: list[Any]) -> None:
        if coupled_decay:
            # It joins the gradient before momentum, which Keras's `weight_decay=` does not.
            # The optimizer divides the sum by the loss scale, so the decay is scaled too.
            decay = optimizer.scale_loss(tf.constant(coupled_decay))
            gradients = [g + decay * w for g, w in zip(gradients, weights, strict=True)]
        optimizer.apply(gradients, weights)

    @tf.function(jit_compile=xla, autograph=False)
    def learn(inputs: Any, labels: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            logits = tf.cast(model(preprocess(inputs), training=True), tf.float32)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_mean(losses if class_weights is None else losses * tf.gather(class_weights, labels))
            objective = optimizer.scale_loss(sum((tf.cast(added, tf.float32) for added in model.losses), loss))
        gradients = tape.gradient(objective, weights, unconnected_gradients="zero")
        if totals:
            for total, gradient in zip(totals, gradients, strict=True):
                total.assign_add(tf.convert_to_tensor(gradient) / accumulate)
        else:
            apply(gradients)
        hits = tf.equal(tf.argmax(logits, axis=-1, output_type=labels.dtype), labels)
        return loss, tf.reduce_mean(tf.cast(hits, tf.float32))

    @tf.function(jit_compile=xla, autograph=False)
    def apply_totals() -> None:
        apply([total.read_value() for total in totals])
        for total in totals:
            total.assign(tf.zeros_like(total))

    def step(batches: Batches, learning_rate: float) -> dict[str, float]:
        # Set from outside: the optimizer's own count of steps falls behind whenever an overflow skips one.
        optimizer.learning_rate = learning_rate
        loss, accuracy = np.mean([[float(value) for value in learn(*batch)] for batch in batches], axis=0).tolist()
        if totals:
            apply_totals()
        return {"loss": loss, "accuracy": accuracy, "learning_rate": learning_rate}

    return step


def inference(model: keras.Model, preprocess: Preprocess, xla: bool = False) -> Callable[[Any], Any]:
    """A function from a batch of inputs to float32 logits, traced once for each shape."""

    @tf.function(jit_compile=xla, autograph=False)
    def logits(inputs: Any) -> Any:
        return tf.cast(model(preprocess(inputs), training=False), tf.float32)

    return logits


def score(infer: Callable[[Any], Any], batches: Batches) -> Scores:
    """Count each labelled example once. Inputs beyond a batch's labels only fill its shape."""
    total_loss, confusion = 0.0, None
    for inputs, labels in batches:
        logits = infer(inputs)[: len(labels)]
        total_loss += float(tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)))
        if confusion is None:
            confusion = np.zeros((logits.shape[-1],) * 2, np.int64)
        np.add.at(confusion, (labels, logits.numpy().argmax(axis=-1)), 1)
    assert confusion is not None, "the readers refuse data with nothing held out"
    return Scores(total_loss / int(confusion.sum()), confusion)
