"""The peak of a training step under a named policy, from shapes alone. It is the estimate that budgets plan with."""

from typing import Any

import keras

from zoo.backend import keras_private
from zoo.recompute.engine.composite import LayerPolicy
from zoo.recompute.engine.graph import graph_of
from zoo.recompute.planning import planner
from zoo.recompute.planning.cost_analysis import GraphCosts, analyse
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.step_spec.budget import Budget, Workload
from zoo.recompute.step_spec.workload import StepMemory, resolved
from zoo.recompute.streaming import streaming
from zoo.recompute.views import traces


class Forecast:
    """For a plain model, as `checkpoint(model, policy)` would run it, and `stream` if there is a `tile`.

    >>> model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64, "tanh") for _ in range(16))])
    >>> Forecast(model, True).peak(4096) < Forecast(model, False).peak(4096)
    True
    """

    def __init__(self, model: keras.Model, policy: LayerPolicy, tile: int | None = None) -> None:
        self._model, self._policy = model, policy
        if keras_private.functional_of(model):
            self._graph = graph_of(model)
            costs = analyse(self._graph, None, policy == "memory")
            self._runs = streaming.runs_for(self._graph, costs, streaming.Tiling(tile), policy, None) if tile else []
            self._segments = planner.by_name(self._estimator(costs, None), policy)

    def peak(self, batch_size: int, **step: Any) -> int:
        """In bytes. The keywords are those of `Budget`."""
        memory = StepMemory.of(resolved(Budget(1, batch_size, **step), self._model), self._model)
        in_tiles = self._policy == "memory"
        if not keras_private.functional_of(self._model):
            found = traces.of_model(self._model, memory.workload.inputs, in_tiles, memory.workload).values()
            passes = [estimator for trace in found for _, estimator in trace.passes(memory.workload)]
            return memory.peak(max(each.cost(planner.by_name(each, self._policy)).working for each in passes))
        costs = analyse(self._graph, memory.workload, in_tiles)
        return memory.peak(self._estimator(costs, memory.workload).cost(self._segments).working)

    def _estimator(self, costs: GraphCosts, workload: Workload | None) -> Estimator:
        if not self._runs:
            return Estimator(self._graph, costs)
        return Estimator(*streaming.merged(self._graph, costs, self._runs, workload))
