"""The peak of a training step under a named policy, from shapes alone. It is the estimate that budgets plan with."""

from typing import Any

import keras

from zoo.plan.tiles import Tiling
from zoo.plan.trace import LayerPolicy
from zoo.step.budget import Budget
from zoo.step.workload import memory_of, resolved
from zoo.views import entry_points
from zoo.views.plans import Plans


class Forecast:
    """For a plain model, as `checkpoint(model, policy)` would run it, and `stream` if there is a `tile`.

    >>> model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64, "tanh") for _ in range(16))])
    >>> Forecast(model, True).peak(4096) < Forecast(model, False).peak(4096)
    True
    """

    def __init__(self, model: keras.Model, policy: LayerPolicy, tile: int | None = None) -> None:
        self._model, self._plans = model, Plans(model, policy, Tiling(tile) if tile else None)
        self._plans.begin(entry_points.planned(model, type(model), self._plans))

    def peak(self, batch_size: int, **step: Any) -> int:
        """In bytes. The keywords are those of `Budget`."""
        budget = resolved(Budget(1, batch_size, **step), self._model)
        assert budget.workload is not None
        return memory_of(budget, self._model).peak(self._plans.working(budget.workload))
