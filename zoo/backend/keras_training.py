"""The private parts of Keras's optimizers and compiled losses, and of batch norm across replicas."""

import contextlib
from collections.abc import Callable, Iterator, ValuesView
from typing import Any
from unittest import mock

import keras
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from keras.src.trainers.trainer import model_supports_jit

from zoo.backend import keras_private
from zoo.backend.compatibility import require_keras
from zoo.backend.tf import replicas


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


def skip_own_allreduce(optimizer: keras.Optimizer) -> None:
    """Under tf.distribute Keras sums the gradients itself, but only after it has clipped and checked them."""
    require_keras("_all_reduce_sum_gradients")
    vars(optimizer)["_all_reduce_sum_gradients"] = list


def synchronize(norm: keras.layers.BatchNormalization, joined: Callable[[Any, Any, Any], Any]) -> None:
    """Have a batch norm use `joined(inputs, mean, variance)` in place of its own batch's moments."""

    def moments(inputs: Any, mask: Any) -> Any:
        if mask is not None:
            raise ValueError(f"{norm.name!r} gets a mask, and cannot be synchronised.")
        return joined(inputs, *keras.ops.moments(inputs, norm._reduction_axes))

    require_keras("_moments")
    vars(norm).update(synchronized=True, _moments=moments)


def is_synchronized(norm: keras.layers.BatchNormalization) -> bool:
    """Whether it takes its moments over all replicas. Keras's own option reaches tf.distribute, but not Horovod."""
    is_ours = "_moments" in vars(norm) or hasattr(norm, "moments")
    return norm.synchronized and (is_ours or replicas.in_strategy())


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
