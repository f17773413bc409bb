"""The figures of a cell: a prediction from shapes, a step under the cap, and the time of a step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import zoo
from training import models
from training.cli.tables.cases import BUDGET, MOST_IN_SLICES, STREAMED, TILE, VOLUME_TILE, Case, Subject
from training.cli.tables.cells import PREDICTED, RAN, Cell
from training.flags import POLICIES
from training.recipes.common import runtime
from zoo.memory import (
    MARGIN,
    WITHIN,
    Forecast,
    StepSpec,
    TracedStep,
    devices,
    largest,
    machine,
    measure_in_child,
    trace_step,
)

_STEP_PASSES = 3  # a plain step has the work of this many forward passes


def predicted(subject: Subject, policy: str, precision: str, memory: int, near: int = 0) -> Cell:
    """The search starts from the size `near`. If nothing fits, the cell has the smallest size's peak."""
    if policy == BUDGET:
        return _in_slices(subject, precision, memory, near)

    @functools.cache
    def peak_of(size: int) -> int:
        case = subject.at(size)
        forecast = _forecast(case.model, case.options, precision, policy)
        return forecast.peak(case.batch_size, **vars(_spec(case, precision)))

    size = largest(peak_of, memory / MARGIN, subject.sizes, near, power=subject.power, measured=False)
    peak = peak_of(size or subject.sizes[0])
    return Cell(subject.name, policy, precision, size, PREDICTED, peak, str(machine.Machine.current()))


def _in_slices(subject: Subject, precision: str, memory: int, near: int) -> Cell:
    """The largest batch for which a budget is accepted, to within 5%."""

    def least(size: int) -> int:
        try:
            _budgeted(subject.at(size), precision, 1)
        except zoo.BudgetError as refusal:
            return refusal.smallest
        raise AssertionError("No step fits in a byte.")

    where = str(machine.Machine.current())
    if not (size := largest(least, memory, range(1, MOST_IN_SLICES + 1), near)):
        return Cell(subject.name, BUDGET, precision, 0, PREDICTED, least(1), where)
    plan = _budgeted(subject.at(size), precision, memory).plan
    work = round(1 + plan.extra_passes / _STEP_PASSES, 2)
    return Cell(subject.name, BUDGET, precision, size, PREDICTED, plan.peak_bytes, where, work=work)


def _budgeted(case: Case, precision: str, memory: int) -> keras.Model:
    budget = zoo.Budget(memory, case.batch_size, **vars(_spec(case, precision)))
    return zoo.checkpoint(_plain(case.model, case.options, precision, False), budget)


def confirmed(subject: Subject, cell: Cell, memory: int, log: Callable[[str], object]) -> Cell:
    """The cell after real steps, from its predicted size up or down, until a size that ran is near one that failed."""
    ran, tried = {0: cell}, []

    def trial(size: int) -> int | None:
        case = subject.at(size)
        log(f"  running {case}")
        tried.append(size)
        try:
            step = _step(case, cell.policy, cell.precision, memory=memory)
            measured = step.measure() if devices.has_gpu() else measure_in_child(step, steps=1, cap=memory, cold=True)
        except (MemoryError, zoo.BudgetError):
            return None
        with_time = _with_time(cell, measured.step_seconds, case) if devices.has_gpu() else cell
        ran[size] = dataclasses.replace(with_time, peak_bytes=measured.peak_bytes)
        return measured.peak_bytes

    # The prediction has left a margin, which a real step can use.
    sizes = range(1, cell.largest + 1) if cell.policy == BUDGET else subject.sizes
    size = largest(trial, memory, sizes, cell.largest * WITHIN ** (1 / subject.power), power=subject.power)
    fails_at = min((each for each in tried if each > size), default=None)
    return dataclasses.replace(ran[size], largest=size, basis=RAN, fails_at=fails_at)


def timed(subject: Subject, cell: Cell) -> Cell:
    """The cell with the time of a small step. A step at the largest size would take too long on a CPU."""
    return _with_time(cell, _seconds(subject.small, cell.policy, cell.precision), subject.small)


def _with_time(cell: Cell, seconds: float | None, case: Case) -> Cell:
    return dataclasses.replace(cell, step_seconds=float(f"{seconds:.4g}"), timed_at=str(case))


@functools.cache
def _seconds(case: Case, policy: str, precision: str) -> float | None:
    if len(case.input_shape) > 1 or devices.has_gpu():
        return _step(case, policy, precision).measure(steps=1).step_seconds
    step = _for_any_length(dataclasses.replace(case, input_shape=(8,)), policy, precision)
    examples = [np.resize(rows, (len(rows), *case.input_shape)[: rows.ndim]) for rows in step.examples]
    return dataclasses.replace(step, examples=examples).measure(steps=1, cold=True).step_seconds


@functools.lru_cache(maxsize=1)
def _for_any_length(case: Case, policy: str, precision: str) -> TracedStep:
    """A step that has run once. Tracing and optimising one for each length would take longer than the steps do."""
    step = _step(case, policy, precision, any_length=True)
    step.run(step.batch())
    return step


@functools.lru_cache(maxsize=1)
def _forecast(name: str, options: Any, precision: str, policy: str) -> Forecast:
    plain = _plain(name, options, precision, policy == STREAMED)
    return Forecast(plain, *_policy_and_tile(name, policy))


@functools.lru_cache(maxsize=1)
def _plain(name: str, options: Any, precision: Any, frozen: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = models.create_model(name, precision, **dict(options))
    return zoo.blocks.freeze_norms(model) if frozen else model


def _step(case: Case, policy: str, precision: str, any_length: bool = False, memory: int = 0) -> TracedStep:
    if policy == BUDGET:
        return trace_step(_budgeted(case, precision, memory), case.batch_size, _spec(case, precision))
    plain = _plain(case.model, case.options, precision, policy == STREAMED)
    own, tile = _policy_and_tile(case.model, policy)
    model = runtime.streamed(zoo.checkpoint(plain, own), tile)
    return trace_step(model, case.batch_size, _spec(case, precision), any_length=any_length)


def _policy_and_tile(model: str, policy: str) -> tuple[Any, int | None]:
    if policy != STREAMED:
        return POLICIES[policy], None
    return ("memory", VOLUME_TILE) if model == "unet" else (True, TILE)


def _spec(case: Case, precision: Any) -> StepSpec:
    made = keras.optimizers.SGD(momentum=0.9) if case.optimizer == "sgd" else keras.optimizers.get(case.optimizer)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = runtime.with_loss_scaling(made, precision)
    return StepSpec(input_shape=case.input_shape, optimizer=optimizer, loss=loss, xla=devices.has_gpu())
