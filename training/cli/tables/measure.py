"""Working a cell out: a prediction from shapes, a step under the cap, and the time of a step."""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import zoo
from training import models
from training.cli.tables.cases import STREAMED, TILE, Subject, Work
from training.cli.tables.cells import PREDICTED, RAN, Cell
from training.flags import POLICIES
from training.recipes.common import runtime
from zoo.backend import allocator
from zoo.memory.child import measure_in_child
from zoo.memory.machine import Machine
from zoo.memory.step import OUT_OF_MEMORY, TrainingStep
from zoo.memory.trace import trace_step
from zoo.recompute.forecast import Forecast
from zoo.recompute.workload import MARGIN

_RETREAT = 0.92  # of the memory, for each step that does not fit


def predicted(subject: Subject, policy: str, precision: str, memory: int, near: int = 0) -> Cell:
    size, peak = largest(functools.partial(_peak, subject, policy, precision), subject, memory / MARGIN, near)
    return Cell(subject.name, policy, precision, size, PREDICTED, peak, str(Machine.current()))


def confirmed(subject: Subject, cell: Cell, memory: int, log: Callable[[str], object]) -> Cell:
    """The cell after a real step at its size, or at the first smaller one that fits."""
    size, allowed = cell.largest, memory / MARGIN
    while size:
        work = subject.at(size)
        log(f"  running {work}")
        try:
            step = _step(work, subject.optimizer, cell.policy, cell.precision)
            on_gpu = allocator.on_gpu()
            measured = step.measure() if on_gpu else measure_in_child(step, steps=1, cap=memory, cold=True)
            if measured.peak_bytes <= memory:
                cell = _with_time(cell, measured.step_seconds, work) if on_gpu else cell
                return dataclasses.replace(cell, largest=size, basis=RAN, peak_bytes=measured.peak_bytes)
        except OUT_OF_MEMORY:
            pass
        failed = size
        while size >= failed:
            allowed *= _RETREAT
            size, _ = largest(functools.partial(_peak, subject, cell.policy, cell.precision), subject, allowed, size)
    return dataclasses.replace(cell, largest=0, basis=RAN)


def timed(subject: Subject, cell: Cell) -> Cell:
    """With the time of a small step, which is all that a CPU has time for."""
    return _with_time(cell, _seconds(subject.small, subject.optimizer, cell.policy, cell.precision), subject.small)


def _with_time(cell: Cell, seconds: float, work: Work) -> Cell:
    return dataclasses.replace(cell, step_seconds=float(f"{seconds:.4g}"), timed_at=str(work))


@functools.cache
def _seconds(work: Work, optimizer: str, policy: str, precision: str) -> float:
    if len(work.input_shape) > 1 or allocator.on_gpu():
        return _step(work, optimizer, policy, precision).measure(steps=1).step_seconds
    step = _for_any_length(dataclasses.replace(work, input_shape=(8,)), optimizer, policy, precision)
    examples = [np.resize(rows, (len(rows), *work.input_shape)[: rows.ndim]) for rows in step.examples]
    return dataclasses.replace(step, examples=examples).measure(steps=1, cold=True).step_seconds


@functools.lru_cache(maxsize=1)
def _for_any_length(work: Work, optimizer: str, policy: str, precision: str) -> TrainingStep:
    """A step that has run once. Tracing and optimising one for each length would take longer than the steps do."""
    step = _step(work, optimizer, policy, precision, any_length=True)
    step.run(step.batch())
    return step


def largest(peak_of: Callable[[int], int], subject: Subject, limit: float, near: int = 0) -> tuple[int, int]:
    """The largest size whose peak is within `limit`, to a percent, and that peak; or 0, and the smallest size's.

    The first guess is `near`. Each later one lies on the line through the two peaks that are nearest to the limit.
    """
    sizes, peaks = subject.sizes, dict[int, int]()
    fits, fails, at = -1, len(sizes), bisect.bisect_left(sizes, near)  # places in `sizes`
    while fails - fits > (step := max(fits // 100, 1)):
        at = min(max(at, fits + step), fails - 1)
        peaks[at] = peak_of(sizes[at])
        fits, fails = (at, fails) if peaks[at] <= limit else (fits, at)
        best, *others = sorted(peaks, key=lambda place: abs(peaks[place] - limit))
        here, guess = sizes[best] ** subject.power, 16 * sizes[at] ** subject.power
        there, other = (sizes[others[0]] ** subject.power, peaks[others[0]]) if others else (0, 0)
        if other != peaks[best]:
            guess = min(guess, max(here + (there - here) / (other - peaks[best]) * (limit - peaks[best]), 0))
        at = bisect.bisect_right(sizes, guess ** (1 / subject.power)) - 1
    return (sizes[fits], peaks[fits]) if fits >= 0 else (0, peaks[0])


def _peak(subject: Subject, policy: str, precision: str, size: int) -> int:
    work = subject.at(size)
    forecast = _forecast(work.model, work.options, precision, policy)
    return forecast.peak(work.batch_size, **_options(work, subject.optimizer, precision))


@functools.lru_cache(maxsize=1)
def _forecast(name: str, options: Any, precision: str, policy: str) -> Forecast:
    plain = _plain(name, options, precision, policy == STREAMED)
    return Forecast(plain, POLICIES.get(policy, True), TILE if policy == STREAMED else None)


@functools.lru_cache(maxsize=1)
def _plain(name: str, options: Any, precision: Any, frozen: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = models.create_model(name, precision, **dict(options))
    return zoo.blocks.freeze_norms(model) if frozen else model


def _step(work: Work, optimizer: str, policy: str, precision: str, any_length: bool = False) -> TrainingStep:
    plain = _plain(work.model, work.options, precision, policy == STREAMED)
    model = zoo.checkpoint(plain, POLICIES.get(policy, True))
    model = zoo.stream(model, TILE) if policy == STREAMED else model
    return trace_step(model, work.batch_size, any_length=any_length, **_options(work, optimizer, precision))


def _options(work: Work, optimizer: str, precision: Any) -> dict[str, Any]:
    made = keras.optimizers.SGD(momentum=0.9) if optimizer == "sgd" else keras.optimizers.get(optimizer)
    return runtime.Step(work.input_shape, runtime.with_loss_scaling(made, precision), allocator.on_gpu()).options()
