"""The steps of any classifier: a model that maps preprocessed inputs to logits."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training.cluster import ALONE, Cluster
from training.errors import UserError
from training.flags import ClassWeights
from training.recipes.common.scores import Report, Scores, areas_under_curves
from zoo.memory import StepSpec

Preprocess = Callable[[Any], Any]
Infer = Callable[[Any], np.ndarray]
Batches = Iterable[tuple[Any, Any]]  # of inputs and labels


class CrossEntropy(keras.losses.Loss):
    """Each example's loss, times the weight of its class."""

    def __init__(self, class_weights: Sequence[float] | None) -> None:
        super().__init__(reduction=None, dtype="float32")
        self._class_weights = class_weights

    def call(self, labels: Any, logits: Any) -> Any:
        labels = tf.cast(labels, tf.int32)  # Keras has made them floats
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return losses if self._class_weights is None else losses * tf.gather(self._class_weights, labels)


def step_spec(class_weights: Sequence[float] | None = None, **fields: Any) -> StepSpec:
    def metrics(labels: Any, logits: Any) -> dict[str, Any]:
        hits = tf.equal(tf.argmax(logits, axis=-1, output_type=labels.dtype), labels)
        return {"accuracy": tf.reduce_mean(tf.cast(hits, tf.float32))}

    return StepSpec(loss=CrossEntropy(class_weights), metrics=metrics, **fields)


def inference(model: keras.Model, preprocess: Preprocess, xla: bool = False, cluster: Cluster = ALONE) -> Infer:
    """A function from a batch of inputs to float32 logits, traced once for each shape."""
    return cluster.mapped(logits_of(model, preprocess), xla)


def logits_of(model: keras.Model, preprocess: Preprocess) -> Callable[[Any], Any]:
    return lambda inputs: tf.cast(model(preprocess(inputs), training=False), tf.float32)


def score(infer: Infer, batches: Batches, cluster: Cluster = ALONE) -> Scores:
    """Count each labelled example once, over all processes. Inputs beyond a batch's labels only fill its shape."""
    return _counted(((infer(inputs)[: len(labels)], labels) for inputs, labels in batches), cluster)


def report(model: keras.Model, preprocess: Preprocess, batches: Batches, names: Sequence[str], noun: str) -> Report:
    """The figures of `zoo evaluate`."""
    infer = inference(model, preprocess)
    results = [(infer(inputs)[: len(labels)], labels) for inputs, labels in batches]
    logits, labels = map(np.concatenate, zip(*results, strict=True))
    return _counted(results, ALONE).report(names, noun, areas_under_curves(labels, tf.nn.softmax(logits).numpy()))


def _counted(results: Iterable[tuple[np.ndarray, np.ndarray]], cluster: Cluster) -> Scores:
    total_loss, classes, pairs = 0.0, 0, collections.Counter[tuple[int, int]]()
    for logits, labels in results:
        total_loss += float(tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)))
        classes = logits.shape[-1]
        pairs.update(zip(labels.tolist(), logits.argmax(axis=-1).tolist(), strict=True))
    losses, counts = zip(*cluster.gather((total_loss, list(pairs.items()))), strict=True)
    confusion = np.zeros((classes, classes), np.int64)
    for (true, predicted), count in itertools.chain.from_iterable(counts):
        confusion[true, predicted] += count
    return Scores(sum(losses) / int(confusion.sum()), confusion)


def class_weights(given: ClassWeights, labels: Sequence[str], names: Sequence[str]) -> list[float] | None:
    """`--class-weights` as a number for each class. `labels` are those of the training examples."""
    if given is None:
        return None
    if isinstance(given, str):
        counts = collections.Counter(labels)
        given = {name: len(labels) / (len(names) * counts[name]) for name in names}
    if unknown := sorted(given.keys() - {*names}):
        raise UserError(f"--class-weights names {unknown[0]!r}, but the classes are: {', '.join(names)}.")
    return [float(given.get(name, 1)) for name in names]


def prediction(
    given: Mapping[str, str],
    logits: Any,
    error: str | None,
    names: Sequence[str],
    split: str | None,
    others: Mapping[str, str],
) -> dict[str, Any]:
    """A row of `zoo predict`. It ends with the user's `others`, with `input_` before any heading that is taken."""
    each = [None] * len(names) if logits is None else tf.nn.softmax(logits).numpy().tolist()
    row: dict[str, Any] = {**given, "label": None, "probability": None, "error": error}
    if logits is not None:
        row.update(label=names[best := int(np.argmax(logits))], probability=each[best])
    row |= {f"probability_{name}": value for name, value in zip(names, each, strict=True)}
    row["run_split"] = split
    for heading, cell in others.items():
        while heading in row:
            heading = f"input_{heading}"
        row[heading] = cell
    return row
