"""The memory and the repeated work of a plan, from shapes alone."""

from collections.abc import Sequence

import numpy as np

from zoo.recompute.engine.composite import Cost
from zoo.recompute.engine.graph import Graph
from zoo.recompute.engine.plan import Keep, Segment, Unit
from zoo.recompute.planning.cost_analysis import Survey


class Estimator:
    """Each tensor is charged once, to the node that makes it, so that a long skip connection is not counted twice."""

    def __init__(self, graph: Graph, survey: Survey) -> None:
        self.graph, self.facts = graph, survey.facts
        count = len(graph.nodes)
        kept, self._pressure = np.zeros(count), np.zeros(count)
        # [start, stop]: the bytes that nodes[start:stop] pass on; and those of them that no backward pass needs.
        self.exported, self.unsaved = np.zeros((2, count + 1, count + 1))
        for index in reversed(range(count)):
            node, facts = graph.nodes[index], survey.facts[index]
            self.exported[index], self.unsaved[index] = self.exported[index + 1], self.unsaved[index + 1]
            kept[index] = facts.options[False].held if facts.options else facts.inner
            for tensor in node.outputs:
                size, alive = survey.sizes[tensor], slice(index + 1, graph.last_use.get(tensor, index) + 1)
                self.exported[index, alive] += size
                if facts.options:
                    continue
                if tensor in survey.saved:
                    kept[index] += size
                else:
                    self.unsaved[index, alive] += size
            # A node's backward pass makes its inputs' gradients, by way of about two temporaries.
            self._pressure[index] = sum(survey.sizes[t] for t in set(node.inputs)) + 2 * facts.largest
        self._around = self.exported[0, 1:] + survey.beside  # each tensor that crosses a cut has a gradient there
        self._pressure += self._around
        self._kept = np.concatenate([[0], np.cumsum(kept)])
        self._work = np.concatenate([[0], np.cumsum([facts.work for facts in survey.facts])])

    def work(self, start: int, stop: int) -> float:
        return float(self._work[stop] - self._work[start])

    def kept(self, start: int, stop: int) -> float:
        """The bytes that a plain backward pass through these nodes needs."""
        return float(self._kept[stop] - self._kept[start])

    def pruned(self, stop: int) -> float:
        """The work that a graph drops from a replay that ends here: a last convolution, whose output nothing needs."""
        node, facts = self.graph.nodes[stop - 1], self.facts[stop - 1]
        needs_result = any(index >= len(node.inputs) for index in facts.needs) or facts.inner >= max(facts.largest, 1)
        return facts.work if facts.heavy and not facts.options and not needs_result else 0

    def working(self, start: int, stop: int) -> np.ndarray:
        """For each end from `start + 1` to `stop`: the height of a plain backward pass through the nodes up to it."""
        return np.maximum.accumulate(self._kept[start + 1 : stop + 1] - self._kept[start] + self._pressure[start:stop])

    def cost(self, segments: Sequence[Segment]) -> Cost:
        return Cost.in_turn(map(self._cost, segments))

    def _cost(self, segment: Segment) -> Cost:
        start, stop = segment.start, segment.stop
        if isinstance(segment, Keep):
            held = self.kept(start, stop) + float(self.unsaved[start, stop])
            return Cost(held, float(self.working(start, stop)[-1]), 0)
        if isinstance(segment, Unit):
            own = (self.facts[start].options or {})[segment.policy]
            return Cost(own.held, own.working + float(self._around[start] - self.exported[start, stop]), own.extra)
        inside = self.cost(segment.inside)
        extra = inside.extra + self.work(start, stop) - self.pruned(stop)
        return Cost(float(self.exported[start, stop]), inside.working, extra)
