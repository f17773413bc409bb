"""Checkpointing a Functional or Sequential model, whose graph of layers is known before it runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from zoo.backend import costs, keras_private, keras_views
from zoo.recompute.engine import plan, row_tiles, sweep
from zoo.recompute.engine.graph import graph_of
from zoo.recompute.planning import cuts, planner, report
from zoo.recompute.planning.cost_analysis import NOMINAL_BATCH, analyse
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.planning.policy import Policy
from zoo.recompute.step_spec.workload import StepMemory
from zoo.recompute.streaming import streaming
from zoo.recompute.views import traces


def planned(
    plain: keras.Model, cls: type, policy: Policy, memory: StepMemory | None, tiling: streaming.Tiling | None
) -> tuple[keras.Model, report.Plan, bool]:
    """A view of `plain`, of the class `cls`, that runs the policy's plan.

    With it come that plan, for people to read, and whether attention and logits run in tiles.
    """
    whole, workload = graph_of(plain), memory.workload if memory else None
    if isinstance(policy, tuple):
        cuts.require_names(policy, cuts.ends_by_name(whole))

    def attempt(in_tiles: bool) -> tuple[Estimator, list[plan.Segment]]:
        graph, found = whole, analyse(whole, workload, in_tiles)
        if tiling is not None:
            runs = streaming.runs_for(graph, found, tiling, policy, workload)
        else:
            runs = streaming.runs_for_budget(graph, found, policy) if memory and in_tiles else []
        if runs:
            graph, found = streaming.merged(graph, found, runs, workload)
        estimator = Estimator(graph, found)
        return estimator, planner.plan([estimator], streaming.renamed(policy, graph), memory)[0]

    (estimator, segments), in_tiles = planner.with_tiles_if_needed(attempt, policy)
    graph, outputs = estimator.graph, keras_private.functional_of(plain).output
    chosen = report.of([estimator], [segments], graph.symbols[graph.inputs[0]].shape[0] or NOMINAL_BATCH, memory)
    if memory is None and any(None in graph.symbols[t].shape[1:] for t in graph.inputs):
        chosen = dataclasses.replace(chosen, open_size=costs.NOMINAL_SIZE)
    has_tiles = tiling is not None or in_tiles or plan.has_tiles(segments)

    def run(inputs: list[Any], wrap: Callable[[Any], Any] | None) -> Any:
        # Without a gradient there is nothing to recompute, but tiles still save memory.
        if not (sweep.is_enabled() if has_tiles else sweep.is_wanted()):
            return None
        if traces.is_recording() and tiling is None:  # the policy of a subclassed model around it takes over
            return None
        with row_tiles.attention(in_tiles):
            values = dict(zip(graph.inputs, inputs, strict=True))
            values = plan.run(graph.wrapped(wrap) if wrap else graph, segments, values)
        return keras.tree.pack_sequence_as(outputs, [values[tensor] for tensor in graph.outputs])

    return keras_views.with_graph_runner(plain, run, cls), chosen, in_tiles
