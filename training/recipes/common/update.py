"""The training step of every recipe, on one replica or many: gradients, their mean, and the optimizer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training.cluster import Cluster
from zoo import distribute
from zoo.backend import functions, replicas
from zoo.recompute.adapters import batch_norms

# From one replica's batch to the gradients of its scaled share of the loss, and its metrics.
Gradients = Callable[..., tuple[list[Any], dict[str, Any]]]


class Update:
    """Call it with `accumulate` batches and a rate. It updates the model once, and returns the batches' mean metrics.

    Between steps every variable is the same on all replicas, so one process's snapshot is complete.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer,
        gradients: Gradients,
        cluster: Cluster,
        *,
        xla: bool,
        coupled_decay: float = 0.0,
        accumulate: int = 1,
    ) -> None:
        self._weights, self._optimizer, self._gradients = model.trainable_weights, optimizer, gradients
        self._coupled_decay, self._accumulate, self._is_shared = coupled_decay, accumulate, cluster.size > 1
        # It is built first, or a global float16 policy would have it wrapped in loss scaling that `gradients` does not
        # apply and the snapshot does not hold.
        optimizer.build(self._weights)
        if self._is_shared:
            self._optimizer = distribute.DistributedOptimizer(optimizer, cluster.compression)
        self._seeds = replicas.seeds_of(model)
        norms = batch_norms(model)
        self._statistics = [v for norm in norms if norm.trainable for v in (norm.moving_mean, norm.moving_variance)]
        # These are zero between steps, so a snapshot can leave them out. Keras's own accumulation loses its place
        # when an overflow skips a batch.
        self._totals = [replicas.own_zeros(weight) for weight in self._weights] if accumulate > 1 else []
        # No allreduce can be compiled, so with several replicas XLA gets the gradients alone.
        self._xla_inside, whole = xla and self._is_shared, xla and not self._is_shared
        self._learn, self._finish = cluster.function(self._on_batch, whole), cluster.function(self._on_totals, whole)

    def __call__(self, batches: Iterable[Sequence[Any]], learning_rate: float) -> dict[str, float]:
        # Set from outside: the optimizer's own count of steps falls behind whenever an overflow skips one.
        self._optimizer.learning_rate = learning_rate
        results = [own for batch in batches for own in self._learn(*batch)]
        if self._totals:
            self._finish()
        names = sorted(results[0], key=lambda name: name != "loss")
        means = {name: float(np.mean([float(own[name]) for own in results])) for name in names}
        return {**means, "learning_rate": learning_rate}

    def _on_batch(self, *batch: Any) -> dict[str, Any]:
        with replicas.own_randomness(self._seeds if self._is_shared else ()):
            gradients, metrics = functions.compiled(self._gradients, self._xla_inside)(*batch)
        if self._totals:
            for total, gradient in zip(self._totals, gradients, strict=True):
                total.assign_add(tf.convert_to_tensor(gradient) / self._accumulate)
        else:
            self._apply(gradients)
        return metrics

    def _on_totals(self) -> None:
        self._apply([total.read_value() for total in self._totals])
        for total in self._totals:
            total.assign(tf.zeros(total.shape, total.dtype))

    def _apply(self, gradients: list[Any]) -> None:
        if self._coupled_decay:
            # It joins the gradient before momentum, which Keras's `weight_decay=` does not.
            # The optimizer divides the sum by the loss scale, so the decay is scaled too.
            decay = self._optimizer.scale_loss(tf.constant(self._coupled_decay * replicas.share_of_loss()))
            gradients = [g + decay * w for g, w in zip(gradients, self._weights, strict=True)]
        self._optimizer.apply(gradients, self._weights)
        if self._is_shared:
            replicas.average(self._statistics)
