"""The memory and the repeated work of a plan, from shapes alone."""

from collections.abc import Sequence

import numpy as np

from zoo.recompute.composite import Cost
from zoo.recompute.graph import Graph
from zoo.recompute.plan import Keep, Segment, Unit
from zoo.recompute.survey import Survey


class Estimator:
    """Each tensor is charged once, to the node that makes it, so that a long skip connection is not counted twice."""

    def __init__(self, graph: Graph, survey: Survey) -> None:
        self.graph, self.facts = graph, survey.facts
        count = len(graph.nodes)
        kept, self._pressure = np.zeros(count), np.zeros(count)
        # [start, stop]: the bytes that nodes[start:stop] pass on; and those of them that no backward pass needs.
        self.exported, self._exported_unsaved = np.zeros((2, count + 1, count + 1))
        for index in reversed(range(count)):
            node, facts = graph.nodes[index], survey.facts[index]
            self.exported[index], self._exported_unsaved[index] = (
                self.exported[index + 1],
                self._exported_unsaved[index + 1],
            )
            kept[index] = facts.options[False].held if facts.options else facts.inner
            for tensor in node.outputs:
                size, alive = survey.sizes[tensor], slice(index + 1, graph.last_use.get(tensor, index) + 1)
                self.exported[index, alive] += size
                if tensor not in survey.saved:
                    self._exported_unsaved[index, alive] += size
                elif not facts.options:
                    kept[index] += size
            # A node's backward pass makes its inputs' gradients, by way of about two temporaries.
            self._pressure[index] = sum(survey.sizes[t] for t in set(node.inputs)) + 2 * facts.largest
        self._in_flight = self.exported[0, 1:]  # each tensor that crosses a cut has a gradient there
        self._pressure += self._in_flight
        self._kept = np.concatenate([[0], np.cumsum(kept)])
        self._work = np.concatenate([[0], np.cumsum([facts.work for facts in survey.facts])])

    def work(self, start: int, stop: int) -> float:
        return float(self._work[stop] - self._work[start])

    def working(self, start: int, stop: int) -> np.ndarray:
        """For each end from `start + 1` to `stop`: the height of a plain backward pass through the nodes up to it."""
        return np.maximum.accumulate(self._kept[start + 1 : stop + 1] - self._kept[start] + self._pressure[start:stop])

    def cost(self, segments: Sequence[Segment]) -> Cost:
        """Of running consecutive segments. During the backward pass of one, the earlier ones still hold their share."""
        held = working = extra = 0.0
        for segment in segments:
            own = self._cost(segment)
            held, working, extra = held + own.held, max(working, held + own.working), extra + own.extra
        return Cost(held, working, extra)

    def _cost(self, segment: Segment) -> Cost:
        start, stop = segment.start, segment.stop
        if isinstance(segment, Keep):
            held = self._kept[stop] - self._kept[start] + self._exported_unsaved[start, stop]
            return Cost(float(held), float(self.working(start, stop)[-1]), 0)
        if isinstance(segment, Unit):
            own = (self.facts[start].options or {})[segment.policy]
            passing = self._in_flight[start] - self.exported[start, stop]
            return Cost(own.held, own.working + float(passing), own.extra)
        inside = self.cost(segment.inside)
        # A graph prunes a last convolution from the replay, as no gradient needs its output.
        last = self.facts[stop - 1]
        pruned = last.work if last.heavy and self._exported_unsaved[stop - 1, stop] and not last.inner else 0
        return Cost(float(self.exported[start, stop]), inside.working, inside.extra + self.work(start, stop) - pruned)
