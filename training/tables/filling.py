"""Working a cell out: a prediction from shapes, a step under the cap, and the time of a step."""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

import zoo
from training import models, runtime
from training.flags import POLICIES
from training.tables.cells import PREDICTED, RAN, Cell
from training.tables.subjects import STREAMED, TILE, Subject, Work
from zoo.backend import allocator
from zoo.memory.child import measure_in_child
from zoo.memory.machine import Machine
from zoo.memory.step import OUT_OF_MEMORY, TrainingStep
from zoo.memory.trace import trace_step
from zoo.recompute.forecast import Forecast
from zoo.recompute.workload import MARGIN

_RETREAT = 0.92  # of the memory, for each step that does not fit


def predicted(subject: Subject, policy: str, precision: str, memory: int) -> Cell:
    size, peak = largest(functools.partial(_peak, subject, policy, precision), subject, memory / MARGIN)
    return Cell(subject.name, policy, precision, size, PREDICTED, peak, str(Machine.current()))


def confirmed(subject: Subject, cell: Cell, memory: int, log: Callable[[str], object]) -> Cell:
    """The cell after a real step at its size, or at the first smaller one that fits."""
    size, allowed = cell.largest, memory / MARGIN
    while size:
        work = subject.at(size)
        log(f"  running {work}")
        try:
            step = _step(subject, work, cell)
            on_gpu = allocator.on_gpu()
            measured = step.measure() if on_gpu else measure_in_child(step, steps=1, cap=memory, cold=True)
            if measured.peak_bytes <= memory:
                times = {"step_seconds": measured.step_seconds, "timed_at": str(work)} if on_gpu else {}
                return dataclasses.replace(cell, largest=size, basis=RAN, peak_bytes=measured.peak_bytes, **times)  # type: ignore[arg-type]
        except OUT_OF_MEMORY:
            pass
        failed = size
        while size >= failed:
            allowed *= _RETREAT
            size, _ = largest(functools.partial(_peak, subject, cell.policy, cell.precision), subject, allowed)
    return dataclasses.replace(cell, largest=0, basis=RAN)


def timed(subject: Subject, cell: Cell) -> Cell:
    """With the time of a small step, which is all that a CPU has time for."""
    measured = _step(subject, subject.small, cell).measure(steps=1)
    return dataclasses.replace(cell, step_seconds=float(f"{measured.step_seconds:.4g}"), timed_at=str(subject.small))


def largest(peak_of: Callable[[int], int], subject: Subject, limit: float) -> tuple[int, int]:
    """The largest size whose peak is within `limit`, to a percent, and that peak; or 0, and the smallest size's.

    Each guess lies on the line through the two peaks that are nearest to the limit.
    """
    sizes, peaks = subject.sizes, dict[int, int]()
    fits, fails, at = -1, len(sizes), 0  # places in `sizes`
    while fails - fits > (step := max(fits // 100, 1)):
        at = min(max(at, fits + step), fails - 1)
        peaks[at] = peak_of(sizes[at])
        fits, fails = (at, fails) if peaks[at] <= limit else (fits, at)
        near, *others = sorted(peaks, key=lambda place: abs(peaks[place] - limit))
        guess = sizes[at] * 16 ** (1 / subject.power)
        if others and peaks[near] != peaks[others[0]]:
            here, there = (sizes[place] ** subject.power for place in (near, others[0]))
            slope = (there - here) / (peaks[others[0]] - peaks[near])
            guess = min(guess, max(here + slope * (limit - peaks[near]), 0) ** (1 / subject.power))
        at = bisect.bisect_right(sizes, guess) - 1
    return (sizes[fits], peaks[fits]) if fits >= 0 else (0, peaks[0])


def _peak(subject: Subject, policy: str, precision: str, size: int) -> int:
    work = subject.at(size)
    return _forecast(work.model, work.options, precision, policy).peak(
        work.batch_size, **_options(subject, work, precision)
    )


@functools.lru_cache(maxsize=1)
def _forecast(name: str, options: Any, precision: str, policy: str) -> Forecast:
    plain = _plain(name, options, precision, policy == STREAMED)
    return Forecast(plain, POLICIES.get(policy, True), TILE if policy == STREAMED else None)


@functools.lru_cache(maxsize=1)
def _plain(name: str, options: Any, precision: Any, frozen: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = models.create_model(name, precision, **dict(options))
    return zoo.blocks.freeze_norms(model) if frozen else model


def _step(subject: Subject, work: Work, cell: Cell) -> TrainingStep:
    plain = _plain(work.model, work.options, cell.precision, cell.policy == STREAMED)
    model = zoo.checkpoint(plain, POLICIES.get(cell.policy, True))
    model = zoo.stream(model, TILE) if cell.policy == STREAMED else model
    return trace_step(model, work.batch_size, **_options(subject, work, cell.precision))


def _options(subject: Subject, work: Work, precision: Any) -> dict[str, Any]:
    optimizer = (
        keras.optimizers.SGD(momentum=0.9) if subject.optimizer == "sgd" else keras.optimizers.get(subject.optimizer)
    )
    return runtime.Step(work.input_shape, runtime.with_loss_scaling(optimizer, precision), allocator.on_gpu()).options()
