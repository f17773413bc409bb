"""The one description of a training step, from which it is built, measured and planned for."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSpec:
    """A training step, apart from its model and its batch size. The first eight fields are those of `zoo.profile`."""

    input_shape: Any = None
    sample: Any = dataclasses.field(default=None, compare=False)
    targets: Any = dataclasses.field(default=None, compare=False)
    sample_weight: Any = dataclasses.field(default=None, compare=False)
    optimizer: Any = None
    loss: Any = None
    xla: bool | None = None
    card: str | None = None
    preprocess: Any = None  # a function from a raw batch to the model's inputs
    raw_batch: Callable[[int], Any] | None = None  # makes up a raw batch of this many examples, for the meter
    metrics: Callable[[Any, Any], dict[str, Any]] | None = None  # of targets and outputs, reported beside the loss
    accumulate: int = 1  # batches whose gradients are averaged in each update
    coupled_decay: float = 0.0  # weight decay that joins the gradient before momentum, unlike Keras's `weight_decay`
    compression: str | None = None  # the type in which replicas exchange their gradients

    @property
    def is_like_fit(self) -> bool:
        """Whether it asks for nothing that `model.fit` cannot do."""
        return not (self.preprocess or self.metrics or self.accumulate > 1 or self.coupled_decay)
