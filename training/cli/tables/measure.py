"""The figures of a cell: a prediction from shapes, the compiler's plan, a real step, and the time of a small step."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import zoo
from training import models
from training.cli.tables.cases import BUDGET, MOST_GAIN, MOST_WORK, STREAMED, TILE, VOLUME_TILE, Case, Subject
from training.cli.tables.cells import PLANNED, PREDICTED, RAN, Cell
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

FULL_PLAN, FULL_RUN = 0.98, 0.94  # a size whose peak is this share of the memory ends a search
_ROUND = sorted({factor * 2**power for factor in range(1, 8) for power in range(24)})  # slices divide these evenly


def predicted(subject: Subject, policy: str, precision: str, memory: int, card: str | None, near: int = 0) -> Cell:
    """The search starts from the size `near`. If nothing fits, the cell has the smallest size's peak."""
    if policy == BUDGET:
        return _in_slices(subject, predicted(subject, "true", precision, memory, card, near), memory, card)

    @functools.cache
    def peak_of(size: int) -> int:
        case = subject.at(size)
        forecast = _forecast(case.model, case.options, precision, policy)
        return forecast.peak(case.batch_size, **vars(_spec(case, precision)))

    size = largest(peak_of, memory / MARGIN, subject.sizes, near, power=subject.power, measured=False)
    peak = peak_of(size or subject.sizes[0])
    return Cell(subject.name, policy, precision, size, PREDICTED, peak, str(machine.Machine.current(card)))


def _in_slices(subject: Subject, whole: Cell, memory: int, card: str | None) -> Cell:
    """The largest round batch that a budget takes at a bearable cost, from about that of the cell `whole` on."""
    sizes = [size for size in _ROUND if whole.largest / 2 <= size <= MOST_GAIN * max(whole.largest, 1)]
    found = {0: dataclasses.replace(whole, policy=BUDGET, largest=0)}

    def is_too_large(size: int) -> bool:
        try:
            plan = _budgeted(subject.at(size), whole.precision, memory, card).plan
        except zoo.BudgetError:
            return True
        if plan.work <= MOST_WORK:
            found[size] = dataclasses.replace(found[0], largest=size, peak_bytes=plan.peak_bytes, work=plan.work)
        return size not in found

    end = bisect.bisect_left(sizes, True, key=is_too_large)
    return dataclasses.replace(found[max(found)], fails_at=sizes[end] if sizes[end:] else None)


def _budgeted(case: Case, precision: str, memory: int, card: str | None) -> keras.Model:
    budget = zoo.Budget(memory, case.batch_size, **vars(dataclasses.replace(_spec(case, precision), card=card)))
    return zoo.checkpoint(_plain(case.model, case.options, precision, False), budget)


def confirmed(subject: Subject, cell: Cell, memory: int, card: str | None, log: Callable[[str], object]) -> Cell:
    """The cell after a search around its predicted size: by the compiler's plans for a `card`, or by real steps."""
    found, tried = {0: cell}, []

    def trial(size: int) -> int | None:
        case = subject.at(size)
        log(f"  {'compiling' if card else 'running'} {case}")
        tried.append(size)
        try:
            step = _step(case, cell.policy, cell.precision, memory=memory, card=card)
            is_here = card or devices.has_gpu()
            measured = step.measure() if is_here else measure_in_child(step, steps=1, cap=memory, cold=True)
        except (MemoryError, zoo.BudgetError):
            return None
        own = cell if card else _with_time(cell, measured.step_seconds, case)
        products, values = step.multiplications(), case.batch_size * math.prod(case.input_shape)
        each = round(products / values) if products and math.isfinite(products) else None
        found[size] = dataclasses.replace(own, peak_bytes=measured.peak_bytes, multiplications=each)
        return measured.peak_bytes

    sizes = [size for size in _ROUND if size <= cell.largest] if cell.policy == BUDGET else subject.sizes
    # The prediction has left a margin, and room for a workspace that a plan does not count.
    scale, enough = (MARGIN * WITHIN**2, FULL_PLAN) if card else (WITHIN, FULL_RUN)
    start = cell.largest * scale ** (1 / subject.power)
    size = largest(trial, memory, sizes, start, power=subject.power, enough=enough)
    fails_at = min((each for each in tried if each > size), default=cell.fails_at)
    return dataclasses.replace(found[size], largest=size, basis=PLANNED if card else RAN, fails_at=fails_at)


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


def _step(case: Case, policy: str, precision: str, memory: int = 0, **options: Any) -> TracedStep:
    if policy == BUDGET:
        model = _budgeted(case, precision, memory, options.get("card"))
    else:
        plain = _plain(case.model, case.options, precision, policy == STREAMED)
        own, tile = _policy_and_tile(case.model, policy)
        model = runtime.streamed(zoo.checkpoint(plain, own), tile)
    return trace_step(model, case.batch_size, _spec(case, precision), **options)


def _policy_and_tile(model: str, policy: str) -> tuple[Any, int | None]:
    if policy != STREAMED:
        return POLICIES[policy], None
    return ("memory", VOLUME_TILE) if model == "unet" else (True, TILE)


def _spec(case: Case, precision: Any) -> StepSpec:
    made = keras.optimizers.SGD(momentum=0.9) if case.optimizer == "sgd" else keras.optimizers.get(case.optimizer)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = runtime.with_loss_scaling(made, precision)
    return StepSpec(input_shape=case.input_shape, optimizer=optimizer, loss=loss, xla=devices.has_gpu())
