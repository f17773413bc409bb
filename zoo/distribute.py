"""Data-parallel training with Horovod on Keras 3, where Horovod's own optimizer wrapper averages nothing.

    zoo.distribute.init()
    model.compile(zoo.distribute.DistributedOptimizer(keras.optimizers.Adam()), loss, jit_compile=False)
    model.fit(own_shard, callbacks=[zoo.distribute.Broadcast()])

Horovod is imported by `init` alone. The optimizer and `synchronize_norms` also work under tf.distribute. From the
first use of any of these on, each replica draws random numbers of its own in layers and in steps.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from zoo.backend import Gradients, keras_private, keras_replicas, keras_training, keras_views, order, programs, replicas

COMPRESSIONS = (None, "float16")


def init() -> Any:
    """Start Horovod, give this rank its own GPU, and return `horovod.tensorflow`. Call it before using TensorFlow.

    From then on each rank draws its own dropout masks, and a `synchronized` batch norm spans all ranks.
    """
    keras_replicas.extend()
    return replicas.start_horovod()


class _Distributed:
    """What an optimizer's class gains. A wrapper may hand its gradients on from either method."""

    _compression: str | None

    @programs.unconverted
    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        plain = super().apply  # type: ignore[misc]
        return self._on_combined(list(grads), lambda means: plain(means, trainable_variables))

    @programs.unconverted
    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().apply_gradients  # type: ignore[misc]
        grads, weights = zip(*grads_and_vars, strict=True)
        return self._on_combined(list(grads), lambda means: plain([*zip(means, weights, strict=True)], *args, **kwargs))

    def _on_combined(self, gradients: Gradients, update: Callable[[Gradients], Any]) -> Any:
        if replicas.are_combined():
            return update(gradients)
        if replicas.horovod() and order.in_xla():
            raise ValueError("Horovod's allreduce cannot be compiled by XLA. Compile the model with jit_compile=False.")
        if _is_inside_loss_scaling(self):
            raise ValueError(
                "A DistributedOptimizer must be outside the LossScaleOptimizer, or an overflow on one rank hangs the "
                "others. Use DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))."
            )
        means = replicas.combined(gradients, self._compression)
        with replicas.applying_combined():
            return update(means)


def DistributedOptimizer(optimizer: Any, compression: str | None = None) -> keras.Optimizer:
    """Make an optimizer average its gradients over the ranks before it does anything else with them, and return it.

    So clipping sees the mean gradient, and an overflow on one rank skips the step on all. It keeps its state, and is
    saved as the plain optimizer: after `load_model`, call this on `model.optimizer`. Under a global "mixed_float16"
    policy, it gets the loss scaling that `compile` would add. If it holds other optimizers, wrap only the outermost.

    Args:
        compression: "float16" halves what is sent, and rounds the gradients to that type on the way.

    >>> isinstance(DistributedOptimizer("adam"), keras.optimizers.Adam)
    True
    """
    if compression not in COMPRESSIONS:
        raise ValueError(f"compression must be None or 'float16', not {compression!r}.")
    replicas.require_horovod_if_launched()
    keras_replicas.extend()
    optimizer = keras.optimizers.get(optimizer)
    if not isinstance(optimizer, _Distributed):
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if keras.config.dtype_policy().name == "mixed_float16" and not (is_scaled or optimizer.built):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.__class__ = _distributed(optimizer.__class__)
    vars(optimizer)["_compression"] = compression
    return optimizer


def _averages(optimizer: Any, holders: tuple[Any, ...] = ()) -> bool:
    """Whether it is distributed, or all that it hands its gradients to are."""
    held = [each for each in keras_training.held_optimizers(optimizer) if each not in holders]
    inner = [_averages(each, (*holders, optimizer)) for each in held]
    return isinstance(optimizer, _Distributed) or (bool(inner) and all(inner))


@functools.cache
def _distributed(base: type) -> type:
    cls = type(base.__name__, (_Distributed, base), {"__module__": base.__module__, "plain_class": base})
    return keras_views.saved_as(base, cls)


def _is_inside_loss_scaling(optimizer: Any) -> bool:
    """An optimizer is not told that it has been wrapped, as `compile` may do unasked, so this looks at its callers."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.optimizers.LossScaleOptimizer) and caller is not optimizer:
            return True
        frame = frame.f_back
    return False


def broadcast(state: keras.Model | Iterable[Any]) -> None:
    """Give every rank the values that rank 0 has of these variables, or of a model's weights and optimizer."""
    replicas.require_horovod_if_launched()
    if isinstance(state, keras.Model):
        if not state.built:
            raise ValueError(f"{state.name!r} has no weights to broadcast yet. Call it on a batch first.")
        optimizer = getattr(state, "optimizer", None)
        if optimizer is not None and not optimizer.built:  # rank 0 may have loaded one that is
            optimizer.build(state.trainable_weights)
        state = [*state.weights, *(keras_training.state_of(optimizer) if optimizer is not None else ())]
    for variable in state if replicas.horovod() else ():
        variable.assign(replicas.from_first_rank(np.asarray(variable.numpy())))


class Broadcast(keras.callbacks.Callback):
    """Starts `fit` from rank 0's weights and optimizer, and averages each epoch's metrics over the ranks.

    Put it before the callbacks that read those metrics, so that all ranks decide alike.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        broadcast(self.model)  # first, since an optimizer may make those that it holds as it is built
        if replicas.horovod() and not (self.model.optimizer and _averages(self.model.optimizer)):
            raise ValueError("The ranks would drift apart: wrap the optimizer in zoo.distribute.DistributedOptimizer.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs and replicas.horovod():
            names = sorted(name for name in logs if not np.ndim(logs[name]))
            [sums] = replicas.total([keras.ops.convert_to_tensor([logs[name] for name in names], "float32")])
            logs.update(zip(names, (sums.numpy() / replicas.count()).tolist(), strict=True))


def synchronize_norms(model: keras.Model) -> keras.Model:
    """Make every batch norm take its moments over all replicas, and return the model. It rules out XLA.

    A `.keras` file keeps this.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
    >>> synchronize_norms(model).layers[0].synchronized
    True
    """
    keras_replicas.extend()
    for layer in keras_private.batch_norms(model):
        keras_replicas.synchronize(layer)
    return model
