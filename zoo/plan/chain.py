"""A forward pass as a chain of steps, and the memory and the repeated work of any plan for it."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from zoo.plan.costs import TILED_LOGITS, Device, Step
from zoo.plan.segments import CheapReplay, Delegated, Group, Keep, Segment, Tail, ThroughTime
from zoo.plan.trace import Cost


class Chain:
    """A segment is a range of the steps. It can end anywhere: its boundary is every tensor that is needed later.

    Each tensor is charged once, to the step that makes it, so that a long skip connection is not counted twice.
    Only with `loss_bytes` does anything but activations count: the loss, weights' gradients and scratch space.
    """

    def __init__(
        self, steps: Sequence[Step], results: Collection[int], device: Device, loss_bytes: float | None = None
    ) -> None:
        self.steps, self.results, self.device, self.loss_bytes = steps, results, device, loss_bytes
        self.count = count = len(steps)
        self.repeated = sum(step.repeated for step in steps)  # by rows in tiles, under any plan
        self.streamed = sum(step.ways[False].extra for step in steps if step.ways)  # likewise, by runs
        self.has_tiled_logits = any(TILED_LOGITS in step.notes for step in steps)
        self.last_use = {t: index for index, step in enumerate(steps) for t in step.inputs}
        self.last_use |= dict.fromkeys(results, count)
        self.overhead = self._overhead()
        saved, kept, self._transient = self._saved(), np.zeros(count), np.zeros(count)
        # exported[start, stop] is the bytes that steps[start:stop] pass on to later steps. unsaved[start, stop] is the
        # part of them that no gradient needs, and that a plain pass would therefore free.
        self.exported, self.unsaved, self._products = np.zeros((3, count + 1, count + 1))
        for index, step in reversed(list(enumerate(steps))):
            for table in (self.exported, self.unsaved, self._products):
                table[index] = table[index + 1]
            kept[index] = step.ways[False].held if step.ways else step.inner
            for tensor, size in step.outputs.items():
                alive = slice(index + 1, self.last_use.get(tensor, index) + 1)
                self.exported[index, alive] += size
                self._products[index, alive.stop :] += size * step.heavy
                if step.ways:
                    continue
                if tensor in saved:
                    kept[index] += size
                else:
                    self.unsaved[index, alive] += size
            # A step's backward pass makes its inputs' gradients, by way of about two temporaries.
            self._transient[index] = sum(step.inputs.values()) + 2 * step.largest + step.in_loop
        self._crossing = self.exported[0, 1:] + self.overhead  # each tensor that crosses a cut has a gradient there
        self._transient += self._crossing
        self._pinned, self._kept, self._work = (
            np.concatenate([[0], np.cumsum(each)])
            for each in ([step.pinned for step in steps], kept, [step.work for step in steps])
        )

    def _saved(self) -> set[int]:
        """The tensors that some backward pass needs."""
        saved = {t for step in self.steps for t in step.needs}
        if self.device.gpu and self.device.xla:  # one between two cheap layers is computed again by the kernels
            written = {*self.results, *(t for step in self.steps if step.heavy for t in step.inputs)}
            cheap = [step for step in self.steps if not step.heavy and saved.issuperset(step.inputs)]
            saved -= {t for step in cheap for t in step.outputs} - written
        return saved

    def _overhead(self) -> list[float]:
        """For each step: the weight gradients of it and the later ones, its scratch space and, at the end, the loss."""
        if self.loss_bytes is None:
            return [0.0] * self.count
        loss = 0 if self.has_tiled_logits else self.loss_bytes  # their loops count as scratch space
        overhead, gradients = list[float](), dict[int, float]()
        for step in reversed(self.steps):
            gradients |= step.weights
            overhead.append(sum(gradients.values()) + max(step.scratch, 0 if overhead else loss))
        return overhead[::-1]

    def work(self, start: int, stop: int) -> float:
        return float(self._work[stop] - self._work[start])

    def kept(self, start: int, stop: int) -> float:
        """The bytes that a plain backward pass through these steps needs."""
        return float(self._kept[stop] - self._kept[start])

    def held(self, start: int, stop: int) -> float:
        """The bytes that a replay of these steps holds between the two passes."""
        return float(self.exported[start, stop] + self._pinned[stop] - self._pinned[start])

    def pruned(self, stop: int) -> float:
        """The work that a replay ending here skips. A last convolution is skipped if no gradient needs its output."""
        step = self.steps[stop - 1]
        needs_result = not step.needs.isdisjoint(step.outputs) or step.inner >= max(step.largest, 1)
        return step.work if step.heavy and not step.ways and not needs_result else 0

    def products(self, start: int, stop: int) -> float:
        """The bytes of the convolutions' and matrix products' results that are both made and used up by these steps."""
        return float(self._products[start, stop])

    def working(self, start: int, stop: int) -> np.ndarray:
        """For each end from `start + 1` to `stop`: the peak of a plain backward pass through the steps up to it."""
        return np.maximum.accumulate(self._kept[start + 1 : stop + 1] - self._kept[start] + self._transient[start:stop])

    def is_replayable(self, start: int, stop: int) -> bool:
        return not any(step.why_kept for step in self.steps[start:stop])

    def cost(self, segments: Sequence[Segment]) -> Cost:
        return Cost.consecutive(map(self._cost, segments))

    def _cost(self, segment: Segment) -> Cost:
        start, stop = segment.start, segment.stop
        if isinstance(segment, Keep):
            held = self.kept(start, stop) + float(self.unsaved[start, stop])
            return Cost(held, float(self.working(start, stop)[-1]), 0)
        if isinstance(segment, ThroughTime):
            step, kept = self.steps[start], self._cost(Keep(start, stop))
            if step.through_time is None:  # a plan is being costed for a sequence that is too short for it
                return kept
            held, working, extra = dataclasses.astuple(step.through_time)
            return Cost(kept.held - step.inner + held, kept.working - step.inner + working, extra)
        if not isinstance(segment, Group):
            own = (self.steps[start].ways or {})[segment.policy if isinstance(segment, Delegated) else False]
            return Cost(own.held, own.working + float(self._crossing[start] - self.exported[start, stop]), own.extra)
        if isinstance(segment, Tail):
            return self.cost(segment.as_kept())
        inside = self.cost(segment.inside)
        if isinstance(segment, CheapReplay):
            cheap = sum(step.work for step in self.steps[start:stop] if not step.heavy)
            return Cost(self.held(start, stop) + self.products(start, stop), inside.working, inside.extra + cheap)
        extra = inside.extra + self.work(start, stop) - self.pruned(stop)
        return Cost(self.held(start, stop), inside.working, extra)
