"""Keras's steps and optimizers, which on TensorFlow change their variables in place."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from zoo.backend.interface import Gradients


def build(model: keras.Model, data: Any) -> None:
    """Make the variables that `take` needs, given KerasTensors. A `tf.function` does that by itself."""


def take(model: keras.Model, data: Any) -> Any:
    """The model's `train_step`. Returns its logs."""
    return model.train_step(data)


def apply(optimizer: keras.Optimizer, gradients: Gradients, weights: Sequence[keras.Variable]) -> None:
    optimizer.apply(gradients, weights)


def in_place(step: Callable[..., Any]) -> Callable[..., Any]:
    """A model's `train_step`, `test_step` or `predict_step`, from one that takes only the data."""
    return step
