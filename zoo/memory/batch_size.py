"""`zoo.max_batch_size`: the largest batch that trains in a given memory."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from zoo.backend import bytes_of, devices, inventory, programs
from zoo.memory import child, machine
from zoo.memory.machine import Machine
from zoo.memory.search import AIM, Growth, first_probe, largest, probe
from zoo.memory.step import Measurement, TracedStep
from zoo.memory.trace import trace_step
from zoo.step.spec import StepSpec
from zoo.units import format_bytes, parse_bytes

# Of a whole device, a search leaves this share free: training also holds batches that were read ahead.
RESERVE = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MaxBatch:
    """The largest batch, or 0 if none fits. `peak_bytes` is measured if `confirmed`, and otherwise predicted.

    When none fits, `peak_bytes` is what batch 1 needs, or None if that is more than the machine has.
    """

    model: str
    memory_bytes: int
    batch_size: int
    confirmed: bool
    peak_bytes: int | None
    fails_at: int | None = None  # the smallest batch that was tried and did not fit
    bytes_per_example: float | None = None
    step_seconds: float | None = None
    optimizer: str | None
    xla: bool
    machine: Machine

    def __repr__(self) -> str:
        memory = format_bytes(self.memory_bytes)
        setting = f"{self.optimizer}, XLA {'on' if self.xla else 'off'}, "
        setting += f"{'from' if self.machine.is_described else 'on'} {self.machine}"
        if not self.batch_size:
            needs = "runs out of memory" if self.peak_bytes is None else f"peaks at {format_bytes(self.peak_bytes)}"
            return (
                f"{self.model} does not fit in {memory}, even at batch 1, where a step {needs}. Try the policy "
                f'"memory", mixed precision, smaller inputs or an optimizer with less state.\n  {setting}'
            )
        basis = "planned by the compiler" if self.machine.jax else "predicted from smaller batches"
        basis = "confirmed by running it" if self.confirmed else f"{basis} and not confirmed"
        basis += f", and batch {self.fails_at:,} does not fit" if self.fails_at else ""
        return (
            f"{self.model} trains at batch {self.batch_size:,} in {memory}: {basis}\n"
            f"  peak {format_bytes(self.peak_bytes or 0)}, "
            f"about {format_bytes(self.bytes_per_example or 0)} for each example\n  {setting}"
        )


def max_batch_size(
    model: keras.Model,
    memory: int | str | None = None,
    *,
    input_shape: Any = None,
    sample: Any = None,
    targets: Any = None,
    sample_weight: Any = None,
    optimizer: Any = None,
    loss: Any = None,
    xla: bool | None = None,
    card: str | None = None,
    confirm: bool = True,
    log: Callable[[str], object] = lambda _: None,
) -> MaxBatch:
    """The largest batch whose training step fits in `memory`. The model is left as it was.

    It extrapolates from small batches, then takes real optimizer steps until one size has run and another, at most 5%
    larger, has failed. The result has those two as `batch_size` (0 if nothing fits) and `fails_at`, and `confirmed`
    says that the first really ran. On a GPU, the state of an optimizer that has already trained lowers the result. On a
    CPU, the step may not use `tf.py_function`. The arguments that are not listed here are those of `profile`.

    Args:
        memory: Bytes, or text such as "12GiB". By default, 95% of what the device or the `card` has free.
        optimizer: In place of the compiled one. With neither, Adam.
        confirm: False gives the prediction alone, which also works for more memory than this machine has.
        log: Is told of each trial as it starts; a large one takes minutes on a CPU.

    >>> model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(4096), keras.layers.Dense(1)])
    >>> max_batch_size(model, "1GiB", confirm=False).batch_size > 10_000
    True
    """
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
    return find_max_batch(model, memory, spec, confirm, log)


def find_max_batch(
    model: keras.Model,
    memory: int | str | None,
    spec: StepSpec,
    confirm: bool,
    log: Callable[[str], object],
    most: int = sys.maxsize,
) -> MaxBatch:
    """`max_batch_size` for the step that `spec` describes. No batch above `most` is confirmed."""
    on_gpu = model.weights if devices.has_gpu() and isinstance(model, keras.Model) and not spec.card else ()
    room = machine.free_memory(spec.card) + sum(map(bytes_of, on_gpu))  # the weights are part of a peak
    confirm = confirm and not spec.card
    memory = round(room * (1 - RESERVE)) if memory is None else parse_bytes(memory)
    if confirm and memory > room:
        raise ValueError(
            f"Cannot confirm a batch in {format_bytes(memory)}: this device has {format_bytes(room)} to spare. "
            "For a prediction, pass confirm=False, or --no-confirm on the command line."
        )
    if spec.optimizer is None and (spec.loss is not None or not getattr(model, "compiled", False)):
        spec = dataclasses.replace(spec, optimizer=getattr(model, "optimizer", None) or "adam")
    step, trials = trace_step(model, None, spec), dict[int, Measurement]()
    tried: list[int] = []

    def report(batch_size: int, peak_bytes: int | None, confirmed: bool = False, **more: Any) -> MaxBatch:
        setting = {
            "model": model.name,
            "optimizer": step.optimizer,
            "xla": step.xla,
            "machine": Machine.current(step.card),
        }
        return MaxBatch(
            memory_bytes=memory, batch_size=batch_size, peak_bytes=peak_bytes, confirmed=confirmed, **setting, **more
        )

    with _meters(step) as meter:
        log("Probing small batches.")
        try:
            with meter(None) as measure:
                growth = _probed(step, lambda size: measure(size, 1, False).peak_bytes, memory, min(memory, room))
        except MemoryError:
            if memory > room:
                raise MemoryError(f"Even batch 1 of {model.name!r} is too large to probe on this machine.") from None
            return report(0, None)
        if growth.peaks.get(1, 0) > memory:
            return report(0, growth.peaks[1])
        if not (confirm or programs.HAVE_PLANS):
            size = max(growth.largest_batch(memory), 1)
            return report(size, growth.peak(size), bytes_per_example=growth.bytes_per_example)

        def trial(size: int) -> int | None:
            log(f"Trying batch {size:,} in {format_bytes(memory)}.")
            tried.append(size)
            with contextlib.suppress(MemoryError), meter(memory) as measure:
                trials[size] = measure(size, 1, confirm)  # the step before the measured one must fit as well
                return trials[size].peak_bytes
            return None

        start = growth.largest_batch(memory, AIM)
        best = trials.get(largest(trial, memory, range(1, most + 1), start, known=growth.peaks))
    if best is None:
        return report(0, None)
    slope = Growth({**growth.peaks, best.batch_size: best.peak_bytes}).bytes_per_example
    found = {"bytes_per_example": slope, "step_seconds": best.step_seconds}
    fails_at = min((size for size in tried if size > best.batch_size), default=None)
    return report(best.batch_size, best.peak_bytes, confirm, fails_at=fails_at, **found)


def _probed(step: TracedStep, peak_of: Callable[[int], int], memory: int, room: int) -> Growth:
    """The probes start from a batch that the step's graph suggests, or from 1 if that one does not fit."""
    found = inventory.activations(step.function, step.symbols(1))
    each = sum(x.bytes for x in found if x.is_kept) + 3 * max((x.bytes for x in found), default=0)
    if (size := first_probe(step.held_bytes, each, room)) > 1 and each:
        with contextlib.suppress(MemoryError):
            if (peak := peak_of(size)) <= memory:
                return probe(peak_of, memory, {size: peak})
    return probe(peak_of, memory)


@contextlib.contextmanager
def _meters(step: TracedStep) -> Iterator[Callable[[int | None], contextlib.AbstractContextManager[child.Measure]]]:
    """Yields a function that starts measuring under a cap. A GPU cannot be capped, since this process holds it."""
    if devices.has_gpu() or programs.HAVE_PLANS:
        yield lambda cap: contextlib.nullcontext(functools.partial(step.measure, cap=cap))
    else:
        with child.saved(step) as folder:
            yield lambda cap: child.started(folder, cap)
