"""Keras's steps and optimizers, which on JAX take and return their state, as functions that change variables."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from zoo.backend.interface import Gradients
from zoo.backend.jax import state


def build(model: keras.Model, data: Any) -> None:
    model._symbolic_build(data_batch=data)


def take(model: keras.Model, data: Any) -> Any:
    groups = _state_of(model, "train_step")
    logs, values = model.train_step(tuple(map(state.values_of, groups)), data)
    for group, own in zip(groups, values, strict=True):
        state.assign(group, own)
    return logs


def apply(optimizer: keras.Optimizer, gradients: Gradients, weights: Sequence[keras.Variable]) -> None:
    """Only this way can an optimizer branch, as loss scaling does."""
    trained, own = optimizer.stateless_apply(state.values_of(optimizer.variables), gradients, state.values_of(weights))
    state.assign([*weights, *optimizer.variables], [*trained, *own])


def in_place(step: Callable[..., Any]) -> Callable[..., Any]:
    def stateless(model: keras.Model, values: Sequence[Any], data: Any) -> tuple[Any, Any]:
        groups = _state_of(model, step.__name__)
        with state.scope(keras.tree.flatten(groups), keras.tree.flatten(values)):
            results = step(model, data)
            new = tuple(map(state.values_of, groups))
        return results, new[1] if step.__name__ == "predict_step" else new

    return stateless


def _state_of(model: keras.Model, step: str) -> list[Sequence[keras.Variable]]:
    optimizer = model.optimizer.variables if getattr(model, "optimizer", None) else []
    rest = {"train_step": [optimizer, model.metrics_variables], "test_step": [model.metrics_variables]}
    return [list(group) for group in (model.trainable_variables, model.non_trainable_variables, *rest.get(step, ()))]
