"""`zoo.profile`: the memory and time of one training step."""

import dataclasses
from typing import Any

import keras

from zoo.backend import allocator
from zoo.memory.breakdown import Breakdown, break_down
from zoo.memory.child import measure_in_child
from zoo.memory.machine import Machine
from zoo.memory.step import Measurement, TracedStep
from zoo.memory.trace import trace_step
from zoo.step.spec import StepSpec
from zoo.units import check_count, format_bytes


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Profile:
    """What a training step costs. `held_bytes` is the part of the peak that stays between steps."""

    model: str
    batch_size: int
    peak_bytes: int
    held_bytes: int
    step_seconds: float | None  # None for a card that is not there, as is `first_step_seconds`
    trace_seconds: float
    first_step_seconds: float | None
    optimizer: str | None
    xla: bool
    machine: Machine
    breakdown: Breakdown

    def __repr__(self) -> str:
        held = "weights and optimizer state" if self.optimizer else "weights"
        times = "not timed"
        if self.step_seconds is not None:
            times = f"{self.step_seconds:.3g} s, after {self.trace_seconds:.3g} s of tracing "
            times += f"and a first step of {self.first_step_seconds:.3g} s"
        return (
            f"{self.model}, batch {self.batch_size}, {self.optimizer or 'no optimizer'}, "
            f"XLA {'on' if self.xla else 'off'}\n"
            f"  peak  {format_bytes(self.peak_bytes)}, of which {format_bytes(self.held_bytes)} is {held}\n"
            f"  step  {times}\n"
            f"  {'from' if self.machine.is_described else 'on':<5} {self.machine}\n"
            f"Where the peak goes:\n{self.breakdown}"
        )


def profile(
    model: keras.Model,
    batch_size: int = 64,
    *,
    input_shape: Any = None,
    sample: Any = None,
    targets: Any = None,
    sample_weight: Any = None,
    optimizer: Any = None,
    loss: Any = None,
    xla: bool | None = None,
    card: str | None = None,
    steps: int = 3,
) -> Profile:
    """Run training steps, and report their peak and the time of one. The model is left as it was.

    A compiled model takes the step of `fit`, with its optimizer and metrics. Ragged and sparse inputs are not
    supported. Print the result to see where the peak goes. It has `peak_bytes`, `step_seconds`, and a `breakdown` of
    the peak into `weights`, `optimizer`, `batch`, `activations`, `loss` and `working`. Only their total is measured.

    Args:
        input_shape: The shape of one example, where the model leaves sizes open; nested for several inputs.
        sample: Instead, a batch of real inputs of any length, which is repeated or cut to `batch_size`.
        targets: A batch of targets, if the loss takes neither values in the output's shape nor class indices.
        sample_weight: A batch of them, if `fit` will get some.
        optimizer, loss, xla: These take the place of the compiled ones. With no loss, every output gets a gradient.
        card: On JAX, one such as "H100" that need not be there. The peak is then the compiler's plan, and no step runs.
        steps: How many are measured, after a first one that is not. The peak is their highest, and the time their
            median.

    Raises:
        MemoryError: The step does not fit.

    >>> model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(1024), keras.layers.Dense(1)])
    >>> profile(model, batch_size=1024).peak_bytes > 1024 * 1024 * 4
    True
    """
    batch_size, steps = check_count("batch_size", batch_size), check_count("steps", steps)
    spec = StepSpec(
        input_shape=input_shape,
        sample=sample,
        targets=targets,
        sample_weight=sample_weight,
        optimizer=optimizer,
        loss=loss,
        xla=xla,
        card=card,
    )
    try:
        step = trace_step(model, batch_size, spec)
        found = measured(step, steps)
    except MemoryError as error:
        raise MemoryError(
            f"{model.name!r} ran out of memory at batch {batch_size}. zoo.max_batch_size finds the largest that fits."
        ) from error
    return Profile(
        model=model.name,
        batch_size=batch_size,
        peak_bytes=found.peak_bytes,
        held_bytes=step.held_bytes,
        step_seconds=found.step_seconds,
        trace_seconds=step.trace_seconds,
        first_step_seconds=found.first_step_seconds,
        optimizer=step.optimizer,
        xla=step.xla,
        machine=Machine.current(step.card),
        breakdown=break_down(model, step, batch_size, found.peak_bytes),
    )


def measured(step: TracedStep, steps: int) -> Measurement:
    """In this process if its allocator keeps statistics, and otherwise in one whose allocator does."""
    return step.measure(steps=steps) if allocator.is_metered() else measure_in_child(step, steps=steps)
