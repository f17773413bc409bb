"""`zoo.Budget`: a policy that says how much memory there is."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from zoo.step.spec import StepSpec
from zoo.units import check_count, format_bytes, parse_bytes


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a budget has learnt of the training step around a model. It is saved with the model."""

    inputs: Any  # KerasTensors of known shape, nested as the model takes them
    optimizer_copies: float  # bytes of optimizer state for each byte of trainable weights
    target_bytes: float
    loss_bytes: float  # what the loss and its gradient need for a moment
    xla: bool
    loss_is_rowwise: bool = False  # whether the loss and the metrics can take the logits in tiles
    with_slices: bool | str | None = None  # if the batch runs in slices, the named policy that the model runs under


@dataclasses.dataclass(frozen=True)
class Budget(StepSpec):
    """The fastest plan whose training step fits in `memory`.

    If no plan fits the whole batch, the step runs it in slices, and makes the same update. A saved budget is planned
    again when its model is loaded. The arguments that are not listed here are for the zoo's own use.

    Args:
        memory: Bytes, or text such as "6GiB" or "500MB". It is for tensors, so leave room for CUDA itself.
        batch_size: The examples in a step, on one device.
        input_shape, sample: The shape of one example, or a batch of any length, if the model leaves sizes open.
            For a model that has a `train_step` and no `call`, they describe that step's data.
        targets, sample_weight, optimizer, loss, xla: As for `zoo.profile`. With no optimizer, room is left for Adam.

    >>> Budget("6GiB", batch_size=32).memory
    6442450944
    """

    memory: Any
    batch_size: int = 32
    _: dataclasses.KW_ONLY
    workload: Workload | None = dataclasses.field(default=None, compare=False)  # filled in by `checkpoint`

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory", parse_bytes(self.memory))
        object.__setattr__(self, "batch_size", check_count("batch_size", self.batch_size))

    def __repr__(self) -> str:
        return f'Budget("{format_bytes(self.memory).replace(",", "")}", batch_size={self.batch_size})'


class BudgetError(ValueError):
    """No plan fits. `smallest` is the least memory, in bytes, for which one does."""

    def __init__(
        self, budget: Budget, smallest: float, fixed: Mapping[str, float], why_whole: str | None = None
    ) -> None:
        mebibytes = math.ceil(smallest / 2**20)  # rounded up, so that the figure in the message works as it stands
        self.smallest = mebibytes * 2**20
        parts = ", ".join(f"{format_bytes(size)} for {name}" for name, size in fixed.items() if size)
        rest = f"what must exist for all examples at once, since {why_whole}" if why_whole else "one example"
        super().__init__(
            f"No plan fits a step at batch {budget.batch_size} in {format_bytes(budget.memory)}. The smallest budget "
            f"that works is {mebibytes}MiB. Nothing can shrink these: {parts}. The rest is a margin, the gradients, "
            f"and {rest}."
        )
