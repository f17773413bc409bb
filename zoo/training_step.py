"""The training step that the recipes take and the meter measures: gradients, their mean, and the optimizer."""

from typing import Any

import keras
from keras import ops

from zoo import distribute
from zoo.backend import Gradients, Tensor, autodiff, keras_private, programs, replicas, steps, tensors
from zoo.engine.multi_pass import MultiPassModel
from zoo.step.spec import StepSpec
from zoo.views.model import in_slices, in_step, on_logits


def inferred(model: keras.Model, inputs: Any) -> Any:
    """The model's outputs outside training, in slices of the batch if its budget needs them."""
    return in_slices(model, lambda: model(inputs, training=False), inputs)


class TrainingStep:
    """One replica's step, as functions to trace: `on_batch` for each of `spec.accumulate` batches, then `on_totals`.

    `spec.loss` is a function of targets and outputs; with None, every output gets a gradient. A `distributed` step
    leaves every variable the same on all replicas. Without `use_host`, no Python runs in it, so it can be saved.
    """

    def __init__(self, model: keras.Model, spec: StepSpec, distributed: bool = False, use_host: bool = True) -> None:
        self._model, self._spec, self._distributed, self._use_host = model, spec, distributed, use_host
        self._weights, self.optimizer = model.trainable_weights, spec.optimizer
        if not self._weights:
            raise ValueError(f"{model.name!r} has no trainable weights, so it has no training step.")
        if self.optimizer is not None:
            self.optimizer.build(self._weights)  # first, or a global float16 policy would add loss scaling to it
        if distributed:
            self.optimizer = distribute.DistributedOptimizer(self.optimizer, spec.compression)
        self._preprocess, self._metrics = spec.preprocess or (lambda x: x), spec.metrics or (lambda *_: {})
        self._scale = (lambda loss: loss) if self.optimizer is None else self.optimizer.scale_loss
        # These are zero between steps, so a snapshot can leave them out. Keras's own accumulation loses its place
        # when an overflow skips a batch.
        self._totals = [replicas.own_zeros(weight) for weight in self._weights] if spec.accumulate > 1 else []
        # XLA cannot compile an allreduce, and must not merge a model's several passes. Then it gets just the passes.
        self.compiles_whole = bool(spec.xla) and not (distributed or isinstance(model, MultiPassModel))

    def gradients(self, x: Any, y: Any = None) -> tuple[Gradients, dict[str, Tensor]]:
        """The gradients of this replica's scaled share of the loss, and the batch's metrics."""
        model, spec = self._model, self._spec
        if isinstance(model, MultiPassModel):
            options = self._scale, bool(spec.xla), self._use_host
            gradients, results = in_slices(model, lambda: model.gradients(self._preprocess(x), *options), x)
            return gradients, self._metrics(y, results)
        return programs.compiled(self._in_one_pass, bool(spec.xla) and self._distributed)(x, y)

    def on_batch(self, x: Any, y: Any = None) -> dict[str, Tensor]:
        """Apply the batch's gradients, or add them to the totals. Returns its metrics."""
        found, metrics = self.gradients(x, y)
        gradients = [ops.zeros(w.shape, w.dtype) if g is None else g for g, w in zip(found, self._weights, strict=True)]
        if self._totals:
            for total, gradient in zip(self._totals, gradients, strict=True):
                total.assign_add(tensors.dense(gradient) / self._spec.accumulate)
        else:
            self._apply(gradients)
        return metrics

    def on_totals(self) -> None:
        """Apply the accumulated gradients, if there are any."""
        if self._totals:
            self._apply([total.read_value() for total in self._totals])
        for total in self._totals:
            total.assign(ops.zeros(total.shape, total.dtype))

    def _in_one_pass(self, x: Any, y: Any) -> tuple[Gradients, dict[str, Tensor]]:
        model, spec = self._model, self._spec

        def forward() -> tuple[Tensor, dict[str, Tensor]]:
            outputs = model(self._preprocess(x), training=True)
            if spec.loss is None:
                total = loss = tensors.arbitrary_loss(outputs, model.losses)
            else:
                loss = on_logits(model, outputs, lambda: ops.mean(spec.loss(y, outputs)))
                total = sum((ops.sum(ops.cast(added, loss.dtype)) for added in model.losses), loss)
            metrics = on_logits(model, outputs, lambda: self._metrics(y, outputs))
            return self._scale(total * replicas.share_of_loss()), {"loss": loss, **metrics}

        return in_step(model, lambda: autodiff.gradients_of(forward, self._weights), (x, y))

    def _apply(self, gradients: list[Tensor]) -> None:
        if self._spec.coupled_decay:  # the optimizer divides the sum by the loss scale, so the decay is scaled too
            decay = self._scale(ops.convert_to_tensor(self._spec.coupled_decay * replicas.share_of_loss()))
            gradients = [g + decay * w for g, w in zip(gradients, self._weights, strict=True)]
        steps.apply(self.optimizer, gradients, self._weights)
        if self._distributed:
            norms = [norm for norm in keras_private.batch_norms(self._model) if norm.trainable]
            replicas.average([v for norm in norms for v in (norm.moving_mean, norm.moving_variance)])
