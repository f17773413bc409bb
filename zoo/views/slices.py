"""Slices of the batch, for a budget that nothing else meets. They are planned each time that a step is traced."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from zoo.backend import finished, keras_private, replicas, slicing, tracing
from zoo.backend.interface import FinishedStep
from zoo.engine import replay, sliced
from zoo.engine.errors import KeptLayerWarning
from zoo.plan import report
from zoo.plan.slices.search import Search, Slicing
from zoo.plan.trace import NOMINAL_SIZE
from zoo.step.budget import Budget
from zoo.step.workload import memory_of
from zoo.units import format_bytes

_T = TypeVar("_T")


class Slicer:
    search = Search

    def __init__(self, budget: Budget, model: keras.Model) -> None:
        assert budget.workload is not None
        self._budget, self._model, self._inputs = budget, model, budget.workload.inputs
        self.latest: Slicing | None = None  # of the latest training step
        self._searches: list[Search] | None = None  # while `searched` runs

    def searched(self, trace: Callable[[], Any]) -> Search:
        """The search for the step that `trace` traces, which is left as it is."""
        self._searches = searches = list[Search]()
        try:
            trace()
        finally:
            self._searches = None
        return searches[-1]

    def reported(self, own: report.Report) -> report.Report:
        return report.in_slices(own, self.latest, self._budget.batch_size, memory_of(self._budget, self._model))

    def warning_outside_steps(self, call: Callable[..., _T]) -> Callable[..., _T]:
        @functools.wraps(call)
        def checked(*args: Any, **kwargs: Any) -> _T:
            is_training = keras_private.CallState.current().arguments.get("training")
            if is_training and replay.is_wanted() and not slicing.is_expected():
                message = (
                    "needs slices of the batch, which only a traced step on one device takes. This call runs it whole."
                )
                warnings.warn(f"{self._budget!r} {message}", KeptLayerWarning, stacklevel=2)
            return call(*args, **kwargs)

        return checked

    def run(self, code: Callable[[], _T], data: Any, is_reported: bool = False, forced: bool = False) -> _T:
        batch = [x for x in keras.tree.flatten(data) if tracing.shape_of(x)]
        is_spread = replicas.is_spread(self._model)  # as a file may be loaded
        if slicing.is_expected() or not (batch and replay.is_enabled() and tracing.is_tracing()) or is_spread:
            return code()
        return finished.rewritten(
            code, batch, self._shapes(batch), functools.partial(self._rewrite, is_reported, forced)
        )

    def _shapes(self, batch: list[Any]) -> list[tuple[int, ...]]:
        """With the budget's sizes for the open ones. A target is taken to be as large as the first input."""
        planned, found = [x.shape for x in keras.tree.flatten(self._inputs)], []
        for number, x in enumerate(batch):
            shape, like = tracing.shape_of(x) or (), planned[number if number < len(planned) else 0]
            found.append(tuple(size or [*like, *[NOMINAL_SIZE] * len(shape)][at] for at, size in enumerate(shape)))
        return found

    def _rewrite(self, is_reported: bool, forced: bool, step: FinishedStep) -> bool:
        search, memory = self.search(step.described), memory_of(self._budget, self._model)
        if self._searches is not None:
            self._searches.append(search)
            return False
        if step.described.batch_size == 1:
            return False
        found = (forced and search.in_three()) or search.within(memory.room) or search.within(search.least())
        if found is None or memory.peak(found.working) > memory.limit:
            reason = f"needs {format_bytes(memory.peak(found.working))}" if found else search.obstacle
            warnings.warn(f"This step is not the one that {self._budget!r} was planned for: it {reason}.", stacklevel=2)
        if is_reported and step.described.batch_size == self._budget.batch_size:
            self.latest = found
        if found and found.ranges:
            sliced.run(step, found)
        return bool(found and found.ranges)
