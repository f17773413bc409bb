"""A training step of several passes, each of which ends before the next one starts.

Under one tape, a GAN's step keeps the activations of every call of every network until the backward pass, and then
runs their replays side by side. Recomputation alone cannot prevent that. Gradients add up, though, so each
independent term of the loss can have a tape of its own, and the peak is that of the largest term.

TensorFlow compiles each pass by itself, so XLA cannot interleave them and the host can work in between. JAX compiles
the whole step, with a barrier before each pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from zoo.backend import Gradients, Tensor, autodiff, devices, order, programs, replicas
from zoo.engine.replay import Tensors

LOSS = "loss"


@dataclasses.dataclass(frozen=True)
class Pass:
    """`fn` takes the tensors so far, by name. It returns its `LOSS`, and whatever it passes on or reports."""

    fn: Callable[[Tensors], Tensors]
    trains: Sequence[keras.Layer]
    on_host: Mapping[str, Callable[[np.ndarray], np.ndarray]] = dataclasses.field(default_factory=dict)
    """Batches to replace first, each by a function that keeps its shape. It sees the rows of all replicas."""


class MultiPassModel(keras.Model):
    """A model that describes its training step as passes. The meter and `zoo.Budget` follow them."""

    def declared_inputs(self) -> Any:
        """The `keras.Input`s of a batch."""
        raise NotImplementedError

    def named(self, data: Any) -> Tensors:
        """A batch as the tensors that the first pass takes."""
        raise NotImplementedError

    def passes(self) -> Sequence[Pass]:
        raise NotImplementedError

    @programs.unconverted
    def gradients(
        self, data: Any, scale: Callable[[Tensor], Tensor], xla: bool, use_host: bool = True
    ) -> tuple[Gradients, Tensors]:
        """The gradients of the trainable weights, from losses that went through `scale`; and the passes' results."""
        values = self.named(data)
        totals: dict[int, Tensor] = {}
        share = replicas.share_of_loss()
        for each in self.passes():
            for name, fn in each.on_host.items() if use_host else ():
                values[name] = replicas.jointly(functools.partial(programs.on_host, fn), values[name])
            weights = [weight for layer in each.trains for weight in layer.trainable_weights]
            take = programs.compiled(
                functools.partial(_gradients_of, each, weights, lambda loss: scale(loss * share)), xla
            )
            ready = order.barrier(list(values.values()), list(totals.values()))
            gradients, results = take(dict(zip(values, ready, strict=True)))
            values |= results
            for weight, gradient in zip(weights, gradients, strict=True):
                if gradient is not None:
                    totals[id(weight)] = totals[id(weight)] + gradient if id(weight) in totals else gradient
        return [totals.get(id(weight)) for weight in self.trainable_weights], values

    def make_train_function(self, force: bool = False) -> Any:
        """Keras would compile the step as a whole, which only a backend that always does so needs."""
        xla: bool = self.jit_compile  # type: ignore[has-type]
        self.jit_compile = xla and devices.compiles(False)
        try:
            return super().make_train_function(force)
        finally:
            self.jit_compile = xla


def _gradients_of(
    each: Pass, weights: Sequence[keras.Variable], scale: Callable[[Tensor], Tensor], values: Tensors
) -> tuple[Gradients, Tensors]:
    def run() -> tuple[Tensor, Tensors]:
        results = dict(each.fn(values))
        return scale(results.pop(LOSS)), results

    return autodiff.gradients_of(run, weights)
