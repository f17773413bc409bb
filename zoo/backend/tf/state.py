"""Running a model, its loss and its optimizer without leaving a trace on them."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, ValuesView
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator
from keras.src.trainers.compile_utils import CompileLoss
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from zoo.backend import compatibility


class Snapshot:
    """The values of `tf.Variable`s, kept on the host. As a context, it puts them back at the end."""

    def __init__(self, variables: Iterable[tf.Variable] = ()) -> None:
        self._saved: dict[int, tuple[tf.Variable, np.ndarray]] = {}
        self._reading = False
        for variable in variables:
            self.add(variable)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __iter__(self) -> Iterator[tuple[tf.Variable, np.ndarray]]:
        return iter(list(self._saved.values()))

    def add(self, variable: tf.Variable) -> None:
        """Note the variable's present value, unless an earlier one is known."""
        if id(variable) in self._saved or self._reading:
            return
        self._reading = True
        try:
            with tf.init_scope():
                self._saved[id(variable)] = variable, np.asarray(variable.numpy())
        finally:
            self._reading = False

    def restore(self) -> None:
        for variable, value in self:
            variable.assign(value)

    def adding_all_used(self) -> contextlib.AbstractContextManager[None]:
        """Add each variable just before it is first used, eagerly or in a trace, even if no layer tracks it."""
        _require_handles_to_show()
        return self._watching_handles()

    @contextlib.contextmanager
    def _watching_handles(self) -> Iterator[None]:
        def handle(variable: Any) -> Any:  # every read and write asks for it
            if type(variable).__name__ != "_UnreadVariable":  # what `assign` returns: a view of another
                self.add(variable)
            return original.fget(variable)

        original = BaseResourceVariable.handle
        with mock.patch.object(BaseResourceVariable, "handle", property(handle)):
            yield


@compatibility.probe("measuring a model would change the variables that no layer tracks")
def _require_handles_to_show() -> bool:
    variable = tf.Variable(0.0)
    with Snapshot() as snapshot, snapshot._watching_handles():
        variable.assign_add(1.0)
    return variable.numpy() == 0


@contextlib.contextmanager
def keeping_losses(*models: keras.Layer) -> Iterator[None]:
    """Put back the losses that the layers added in their last call, which the next call replaces."""
    before = [(layer, list(layer._losses)) for model in models for layer in model._flatten_layers()]
    try:
        yield
    finally:
        for layer, losses in before:
            layer._losses[:] = losses


@contextlib.contextmanager
def intercepting_updates(model: keras.Model) -> Iterator[list[tuple[Any, keras.Variable]]]:
    """A context in which the model's optimizers do nothing. It collects the (gradient, weight) pairs that they get."""
    groups = (each.values() if isinstance(each, dict) else each for each in vars(model).values())
    values = (
        value for group in groups for value in (group if isinstance(group, list | tuple | ValuesView) else [group])
    )
    found = [value for value in values if isinstance(value, keras.Optimizer)]
    if not found:
        raise ValueError(f"{model.name!r} has only a train_step, which needs an optimizer. Compile the model first.")
    pairs: list[tuple[Any, keras.Variable]] = []

    def apply(gradients: Any, weights: Any = None) -> None:
        pairs.extend(zip(gradients, weights or model.trainable_weights, strict=True))

    with contextlib.ExitStack() as patches:
        for optimizer in {id(each): each for each in found}.values():
            patches.enter_context(mock.patch.dict(vars(optimizer), apply=apply))
        yield pairs


def global_seed() -> keras.Variable:
    """The state behind unseeded `keras.random` calls. Keras would make it mid-trace, and so trace twice."""
    before = random.getstate()  # its first value is drawn from here, as are the seeds of layers yet to be made
    try:
        return global_seed_generator().state
    finally:
        random.setstate(before)


def similar_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A new optimizer that takes the same memory and time, and hardly moves the weights."""
    kind = getattr(optimizer, "plain_class", type(optimizer))  # one that is distributed is measured alone
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # At the usual scale the first steps overflow, and their updates would be skipped.
        return kind(similar_optimizer(optimizer.inner_optimizer), initial_scale=1.0)
    unscheduled = object.__new__(kind)  # a user's schedule need not have a config
    vars(unscheduled).update(vars(optimizer), _learning_rate=None)
    config = unscheduled.get_config()
    return kind.from_config({**config, "learning_rate": 1e-6} if "learning_rate" in config else config)


def compiled_loss(model: keras.Model, loss: Any = None) -> Any:
    """A new function of (targets, outputs) from `loss` as `compile` takes it, or else the model's; None if neither."""
    compatibility.require_keras("_compile_loss")
    weights = None
    if loss is None:
        if (compiled := getattr(model, "_compile_loss", None)) is None:
            return None
        loss, weights = compiled._user_loss, compiled._user_loss_weights
    return CompileLoss(loss, weights, output_names=getattr(model, "output_names", None))


def parts_of_loss(loss: Any, outputs: Any) -> dict[tuple[Any, ...], Callable[[Any, Any], Any]]:
    """The loss of each output that has one, by its path in `outputs`. This builds `loss`, outside any trace."""
    loss.build(outputs, outputs)
    return {tuple(part.path): part.loss for part in loss._flat_losses}
