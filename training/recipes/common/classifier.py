"""The steps of any classifier: a model that maps preprocessed inputs to logits."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training import models
from training.cluster import ALONE
from training.data.splits import Example
from training.errors import UserError
from training.flags import ClassWeights
from training.recipes.common import scores, trainer
from zoo.memory import StepSpec
from zoo.training_step import inferred

Preprocess = Callable[[Any], Any]
Infer = Callable[[Any], np.ndarray]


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


class Trainer(trainer.Trainer):
    held_out: Callable[[], Iterable[Any]]  # gives the batches that hold each held-out example once

    @functools.cached_property
    def _infer(self) -> Infer:
        return self.cluster.mapped(logits_of(self.model, self.spec.preprocess or dict), bool(self.spec.xla))

    def evaluate(self) -> dict[str, float]:
        return scores.metrics(*results(self._infer, self.held_out()), self.held_out_split, self.cluster)


def logits_of(model: keras.Model, preprocess: Preprocess) -> Callable[[Any], Any]:
    return lambda inputs: tf.cast(inferred(model, preprocess(inputs)), tf.float32)


def of_run(path: Path, preprocess: Preprocess) -> Infer:
    """A function from a batch of inputs to float32 logits, traced once for each shape."""
    return ALONE.mapped(logits_of(models.of_run(path), preprocess), xla=False)


def results(infer: Infer, batches: Iterable[tuple[Any, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The logits and the label of each labelled example. Inputs beyond a batch's labels only fill its shape."""
    logits, labels = zip(*((infer(inputs)[: len(labels)], labels) for inputs, labels in batches), strict=True)
    return np.concatenate(logits), np.concatenate(labels)


def class_weights(given: ClassWeights, train: Sequence[Example], names: Sequence[str]) -> list[float] | None:
    """`--class-weights` as a number for each class."""
    if given is None:
        return None
    if isinstance(given, str):
        counts = collections.Counter(example.label for example in train)
        given = {name: len(train) / (len(names) * counts[name]) for name in names}
    if unknown := sorted(given.keys() - {*names}):
        raise UserError(f"--class-weights names {unknown[0]!r}, but the classes are: {', '.join(names)}.")
    return [float(given.get(name, 1)) for name in names]


def numbers(examples: Iterable[Example], names: Sequence[str]) -> np.ndarray:
    places = {name: number for number, name in enumerate(names)}
    return np.array([places[example.label] for example in examples], np.int32)


def served(logits: Any, names: Sequence[str]) -> dict[str, Any]:
    """What an exported model returns."""
    return {"label": tf.gather(list(names), tf.argmax(logits, -1)), "probabilities": tf.nn.softmax(logits)}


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
