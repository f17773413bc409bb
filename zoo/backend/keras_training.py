"""The private parts of Keras's optimizers and compiled losses."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
from keras.src.backend import Variable
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from keras.src.trainers.trainer import model_supports_jit

from zoo.backend import keras_private
from zoo.backend.compatibility import require_keras

_MULTI_OPTIMIZER = getattr(keras.optimizers, "MultiOptimizer", ())  # Keras 3.13 has none
_TINY_RATE = 1e-6
_MARK = "synchronized"  # an empty file among a norm's assets


def held_optimizers(owner: Any) -> list[keras.Optimizer]:
    """The optimizers among an object's attributes, in lists and dicts too."""

    def among(value: Any) -> Iterator[keras.Optimizer]:
        if isinstance(value, keras.Optimizer):
            yield value
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from among(item)

    return list({id(each): each for each in among(vars(owner))}.values())


def with_held(optimizers: Iterable[keras.Optimizer]) -> list[keras.Optimizer]:
    """These optimizers and those that they hold, at any depth, each once."""
    found: dict[int, keras.Optimizer] = {}
    waiting = list(optimizers)
    while waiting:
        if id(each := waiting.pop(0)) not in found:
            found[id(each)] = each
            waiting += held_optimizers(each)
    return list(found.values())


def state_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Its variables, with those of the optimizers that it holds, which a user's wrapper need not list."""
    return list({id(variable): variable for each in with_held([optimizer]) for variable in each.variables}.values())


@contextlib.contextmanager
def intercepting_updates(model: keras.Model) -> Iterator[list[tuple[Any, keras.Variable]]]:
    """A context in which the model's optimizers do nothing. It collects the (gradient, weight) pairs that they get."""
    found = with_held(each for layer in keras_private.sublayers(model) for each in held_optimizers(layer))
    if not found:
        raise ValueError(f"{model.name!r} has only a train_step, which needs an optimizer. Compile the model first.")
    pairs: list[tuple[Any, keras.Variable]] = []

    def apply(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
        weights = trainable_variables or optimizer._trainable_variables or model.trainable_weights
        pairs.extend(zip(grads, weights, strict=True))

    def apply_gradients(optimizer: keras.Optimizer, grads_and_vars: Any, *_: Any, **__: Any) -> keras.Variable:
        pairs.extend(grads_and_vars)
        return optimizer._iterations

    def stateless_apply(
        optimizer: keras.Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        apply(optimizer, grads)
        return trainable_variables, optimizer_variables

    with contextlib.ExitStack() as patches:
        for optimizer in found:
            methods = {
                way.__name__: functools.partial(way, optimizer) for way in (apply, apply_gradients, stateless_apply)
            }
            patches.enter_context(mock.patch.dict(vars(optimizer), methods))
        yield pairs


def similar_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A new optimizer that takes the same memory and time, and hardly moves the weights. It shares no state."""
    made: dict[int, tuple[keras.Optimizer, keras.Optimizer]] = {}  # the original too, or its id could be reused

    def similar(value: Any) -> Any:
        """A copy of an optimizer or of its attribute, without the lists of variables that `build` makes anew."""
        if isinstance(value, keras.Variable):
            return keras.Variable(value.numpy(), dtype=value.dtype, trainable=False, name=value.name)
        if isinstance(value, dict):
            return {key: similar(item) for key, item in value.items() if not isinstance(item, keras.Variable)}
        if isinstance(value, list | tuple):
            return [similar(item) for item in value if not isinstance(item, keras.Variable)]
        if not isinstance(value, keras.Optimizer):
            return value
        if id(value) not in made:
            is_holder = isinstance(value, _MULTI_OPTIMIZER) or bool(held_optimizers(value))
            made[id(value)] = value, _unbuilt(value, is_holder)
            if is_holder:
                fill(value, made[id(value)][1])
        return made[id(value)][1]

    def fill(holder: keras.Optimizer, new: keras.Optimizer) -> None:
        vars(new).update({name: similar(value) for name, value in vars(holder).items() if name not in vars(new)})
        if isinstance(new, _MULTI_OPTIMIZER):
            new._optimizer_map = lambda weight: similar(holder._optimizer_map(weight))
        if isinstance(new, keras.optimizers.LossScaleOptimizer):
            new.initial_scale = 1.0  # at the usual scale the first steps overflow, and their updates would be skipped

    return similar(optimizer)


def _unbuilt(optimizer: keras.Optimizer, is_holder: bool) -> keras.Optimizer:
    """One of the same class and options. A holder gets only the common options, since its config may not rebuild it."""
    kind = getattr(optimizer, "plain_class", type(optimizer))  # one that is distributed is measured alone
    unscheduled = object.__new__(kind)  # a user's schedule need not have a config
    vars(unscheduled).update(vars(optimizer), _learning_rate=None)
    if not is_holder:
        config = unscheduled.get_config()
        return kind.from_config({**config, "learning_rate": _TINY_RATE} if "learning_rate" in config else config)
    new = object.__new__(kind)
    keras.Optimizer.__init__(new, **{**keras.Optimizer.get_config(unscheduled), "learning_rate": _TINY_RATE})
    return new


def state_for(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> list[keras.Variable]:
    """The variables that the optimizer would have for these weights. They have shapes, but take no memory."""
    probe = similar_optimizer(optimizer)
    with _without_values():
        probe.build(weights)
        for each in with_held([probe]):
            # A wrapper may leave that to the first update. A MultiOptimizer has built all that get a weight.
            for inner in () if isinstance(each, _MULTI_OPTIMIZER) else held_optimizers(each):
                if not inner.built:
                    inner.build(weights)
    return state_of(probe)


def _without_values() -> contextlib.AbstractContextManager[Any]:
    """A context in which the initializers of new variables run only for those that are read."""

    def initialize(variable: keras.Variable, initializer: Any) -> None:
        vars(variable).update(_value=None, _initializer=initializer, _direct_assign=lambda _: None)

    return mock.patch.object(Variable, "_initialize_with_initializer", initialize)


def compiled_loss(model: keras.Model, loss: Any = None) -> Any:
    """A new function of (targets, outputs) from `loss` as `compile` takes it, or else the model's; None if neither."""
    require_keras("_compile_loss")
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


def save_synchronized(norm: keras.layers.BatchNormalization, folder: str) -> None:
    """A norm's `save_assets`. Its config would not do: a layer that makes its own norms does not store theirs."""
    if norm.synchronized:
        Path(folder, _MARK).touch()


def load_synchronized(norm: keras.layers.BatchNormalization, folder: str | None) -> None:
    if folder and Path(folder, _MARK).exists():
        norm.synchronized = True


def why_no_xla(model: keras.Model) -> str | None:
    """The reason for which Keras would not compile this model with XLA, if it has one."""
    if model_supports_jit(model):
        return None
    unsupported = [layer for layer in keras_private.sublayers(model) if not layer.supports_jit]
    if unsupported:
        return f"its layer {unsupported[-1].name!r} ({type(unsupported[-1]).__name__}) does not support XLA"
    return "Keras rules XLA out when operations must be deterministic, and on Apple's GPUs"


def compiled_metrics(model: keras.Model) -> Any:
    """A new container of the model's compiled metrics, which is not yet tied to a kind of target; or None."""
    require_keras("_compile_metrics")
    if (own := getattr(model, "_compile_metrics", None)) is None:
        return None
    return CompileMetrics(own._user_metrics, own._user_weighted_metrics, output_names=own.output_names)


@contextlib.contextmanager
def compiled_with(model: keras.Model, optimizer: keras.Optimizer | None, loss: Any, metrics: Any) -> Iterator[None]:
    """A context in which `train_step` uses these. The last two come from `compiled_loss` and `compiled_metrics`."""
    swapped = {"optimizer": optimizer, "_compile_loss": loss, "_compile_metrics": metrics}
    before = {name: getattr(model, name, None) for name in swapped}
    vars(model).update(swapped)
    try:
        yield
    finally:
        vars(model).update(before)
