"""The memory and the repeated work of a plan, from shapes alone."""

from collections.abc import Sequence

import numpy as np

from zoo.recompute.engine.composite import Cost
from zoo.recompute.engine.graph import Graph
from zoo.recompute.engine.plan import CompositeSegment, Keep, Segment, as_kept
from zoo.recompute.planning.cost_analysis import GraphCosts


class Estimator:
    """Gives the `Cost` of any list of segments of one graph.

    Each tensor is charged once, to the node that makes it, so that a long skip connection is not counted twice.
    """

    def __init__(self, graph: Graph, costs: GraphCosts) -> None:
        self.graph, self.node_costs = graph, costs.node_costs
        self.repeated = sum(cost.repeated for cost in costs.node_costs)  # by tiles, under any plan
        self.streamed = sum(cost.options[False].extra for cost in costs.node_costs if cost.options)  # likewise, by runs
        self.count = count = len(graph.nodes)
        kept, self._transient = np.zeros(count), np.zeros(count)
        # exported[start, stop] is the bytes that nodes[start:stop] pass on to later nodes. unsaved[start, stop] is the
        # part of them that no gradient needs, and that a plain pass would therefore free.
        self.exported, self.unsaved, self._products = np.zeros((3, count + 1, count + 1))
        for index in reversed(range(count)):
            node, cost = graph.nodes[index], costs.node_costs[index]
            self.exported[index], self.unsaved[index] = self.exported[index + 1], self.unsaved[index + 1]
            self._products[index] = self._products[index + 1]
            kept[index] = cost.options[False].held if cost.options else cost.inner
            for tensor in node.outputs:
                size, alive = costs.sizes[tensor], slice(index + 1, graph.last_use.get(tensor, index) + 1)
                self.exported[index, alive] += size
                self._products[index, alive.stop :] += size * cost.heavy
                if cost.options:
                    continue
                if tensor in costs.saved:
                    kept[index] += size
                else:
                    self.unsaved[index, alive] += size
            # A node's backward pass makes its inputs' gradients, by way of about two temporaries.
            self._transient[index] = sum(costs.sizes[t] for t in set(node.inputs)) + 2 * cost.largest + cost.in_loop
        self._crossing = self.exported[0, 1:] + costs.overhead  # each tensor that crosses a cut has a gradient there
        self._transient += self._crossing
        self._pinned = np.concatenate([[0], np.cumsum([cost.pinned for cost in costs.node_costs])])
        self._kept = np.concatenate([[0], np.cumsum(kept)])
        self._work = np.concatenate([[0], np.cumsum([cost.work for cost in costs.node_costs])])

    def work(self, start: int, stop: int) -> float:
        return float(self._work[stop] - self._work[start])

    def kept(self, start: int, stop: int) -> float:
        """The bytes that a plain backward pass through these nodes needs."""
        return float(self._kept[stop] - self._kept[start])

    def held(self, start: int, stop: int) -> float:
        """The bytes that a replay of these nodes holds between the two passes."""
        return float(self.exported[start, stop] + self._pinned[stop] - self._pinned[start])

    def pruned(self, stop: int) -> float:
        """The work that a replay ending here skips. A last convolution is skipped if no gradient needs its output."""
        node, cost = self.graph.nodes[stop - 1], self.node_costs[stop - 1]
        needs_result = any(index >= len(node.inputs) for index in cost.needs) or cost.inner >= max(cost.largest, 1)
        return cost.work if cost.heavy and not cost.options and not needs_result else 0

    def products(self, start: int, stop: int) -> float:
        """The bytes of the convolutions' and matrix products' results that are both made and used up by these nodes."""
        return float(self._products[start, stop])

    def working(self, start: int, stop: int) -> np.ndarray:
        """For each end from `start + 1` to `stop`: the peak of a plain backward pass through the nodes up to it."""
        return np.maximum.accumulate(self._kept[start + 1 : stop + 1] - self._kept[start] + self._transient[start:stop])

    def cost(self, segments: Sequence[Segment]) -> Cost:
        return Cost.consecutive(map(self._cost, segments))

    def _cost(self, segment: Segment) -> Cost:
        start, stop = segment.start, segment.stop
        if isinstance(segment, Keep):
            held = self.kept(start, stop) + float(self.unsaved[start, stop])
            return Cost(held, float(self.working(start, stop)[-1]), 0)
        if isinstance(segment, CompositeSegment):
            own = (self.node_costs[start].options or {})[segment.policy]
            return Cost(own.held, own.working + float(self._crossing[start] - self.exported[start, stop]), own.extra)
        if segment.is_tail:
            return self.cost(as_kept(segment.inside))
        inside = self.cost(segment.inside)
        if segment.keeps_products:
            cheap = sum(cost.work for cost in self.node_costs[start:stop] if not cost.heavy)
            return Cost(self.held(start, stop) + self.products(start, stop), inside.working, inside.extra + cheap)
        extra = inside.extra + self.work(start, stop) - self.pruned(stop)
        return Cost(self.held(start, stop), inside.working, extra)
