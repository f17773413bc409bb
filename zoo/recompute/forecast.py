"""The peak of a training step under a named policy, from shapes alone. It is the estimate that budgets plan with."""

from typing import Any

import keras

from zoo.recompute import adapters, planner, streaming, traces
from zoo.recompute.budget import Budget
from zoo.recompute.composite import UnitPolicy
from zoo.recompute.estimate import Estimator
from zoo.recompute.graph import graph_of
from zoo.recompute.survey import survey
from zoo.recompute.workload import Room, resolved


class Forecast:
    """For a plain model, as `checkpoint(model, policy)` would run it, and `stream` if there is a `tile`.

    >>> model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64, "tanh") for _ in range(16))])
    >>> Forecast(model, True).peak(4096) < Forecast(model, False).peak(4096)
    True
    """

    def __init__(self, model: keras.Model, policy: UnitPolicy, tile: int | None = None) -> None:
        self._model, self._policy = model, policy
        if adapters.functional_of(model):
            graph = graph_of(model)
            self._graph = graph if tile is None else streaming.streamed(graph, streaming.Tiling(tile), policy)[0]
            self._segments = planner.by_name(Estimator(self._graph, survey(self._graph)), policy)

    def peak(self, batch_size: int, **step: Any) -> int:
        """In bytes. The keywords are those of `Budget`."""
        room = Room.of(resolved(Budget(1, batch_size, **step), self._model), self._model)
        if not adapters.functional_of(self._model):
            found = traces.of_model(self._model, room.workload.inputs).values()
            passes = [estimator for trace in found for _, estimator in trace.passes(room.workload)]
            return room.peak(max(each.cost(planner.by_name(each, self._policy)).working for each in passes))
        return room.peak(Estimator(self._graph, survey(self._graph, room.workload)).cost(self._segments).working)
