"""The planner of slices, on steps that are written out by hand."""

import itertools
import math

import pytest

from zoo.plan.slices import loops
from zoo.plan.slices.search import Search
from zoo.plan.slices.step import Instruction, Split, Step, reshaped
from zoo.plan.trace import Kind, Operation, Value

BATCH, WIDTH = 600, 256
TENSOR = BATCH * WIDTH * 4


class Writer:
    def __init__(self):
        self._numbers, self.instructions = itertools.count(), []
        self.x = self._value(BATCH, 1)

    def _value(self, *shape):
        return Value(next(self._numbers), shape, 4, True)

    def _add(self, inputs, shape, axis, is_known=True, **fields):
        y, split = self._value(*shape), Split(tuple(0 if x.shape[1:] else None for x in inputs), (axis,))
        self.instructions.append(Instruction(Operation(Kind.OTHER, inputs, [y], **fields), [split] * is_known))
        return y

    def each(self, *inputs, width=WIDTH, **fields):
        return self._add(inputs, (BATCH, width), 0, **fields)

    def summed(self, *inputs):
        return self._add(inputs, (WIDTH,), None)

    def mixed(self, x):
        return self._add([x], x.shape, 0, is_known=False)

    def network(self, depth=4, norm=False, loss=lambda y: y):
        """Both passes. Its results are the loss and a gradient for each layer."""
        kept = [self.x]
        for _ in range(depth):
            kept.append(self.each(kept[-1], *([self.summed(kept[-1])] if norm else [])))
        dy = loss(self.each(kept[-1], width=2))
        results = [self.summed(dy)]
        for x in reversed(kept):
            results.append(self.summed(x, dy))
            dy = self.each(x, dy, *[results[-1]] * norm)
        return Step(self.instructions, [self.x], results)


def loops_of(slicing):
    return [part for sliced, _ in slicing.ranges for part in sliced.parts if isinstance(part, loops.Loop)]


def test_independent_examples_take_one_loop_and_repeat_nothing():
    found = Search(Writer().network()).within(TENSOR / 2)
    assert len(loops_of(found)) == 1 and found.extra == 0 and found.working <= TENSOR / 2
    assert BATCH % found.ranges[0][1] == 0


def test_a_step_that_fits_takes_no_slices():
    assert not Search(Writer().network()).within(20 * TENSOR).ranges


@pytest.mark.parametrize("comparisons", [1, 3])
def test_a_loss_that_compares_examples_repeats_one_forward_pass(comparisons):
    writer = Writer()

    def loss(y):
        for _ in range(comparisons):
            y = writer.each(y, writer.summed(y), width=2)
        return writer.mixed(y)

    found = Search(writer.network(loss=loss)).within(TENSOR / 2)
    assert sum(0 in loop.body for loop in loops_of(found)) == 2


def test_norms_get_short_ranges_where_those_fit_and_the_whole_step_otherwise():
    search = Search(Writer().network(8, norm=True))
    roomy, tight = search.within(8.4 * TENSOR), search.within(search.least())
    assert tight.is_whole_step and tight.working < TENSOR / 10
    assert roomy.ranges and roomy.extra < tight.extra / 5


def test_what_mixes_examples_stays_whole():
    writer = Writer()
    step = Step(writer.instructions, [writer.x], [writer.summed(writer.each(writer.mixed(writer.each(writer.x))))])
    assert [split is None for split in loops.Flow(step).splits] == [False, True, False, False]
    assert Search(step).least() >= 2 * TENSOR and Search(step).within(1.9 * TENSOR) is None


def test_a_choice_is_made_once():
    writer = Writer()
    choice = writer.each(writer.each(writer.x), is_kept=True)
    step = Step(writer.instructions, [writer.x], [writer.summed(writer.each(choice, writer.summed(choice)))])
    found = loops_of(Search(step).in_three())
    assert [1 in loop.body for loop in found] == [True, False]


def test_a_step_of_unknown_cost_has_no_plan():
    step = Writer().network()
    search = Search(Step(step.instructions, step.batch, step.results, "runs a loop"))
    assert search.within(100 * TENSOR) is None and search.least() == math.inf


@pytest.mark.parametrize(
    ("before", "after", "pairs"),
    [((6, 5, 4), (30, 4), [(0, 0), (2, 1)]), ((5, 6, 4), (30, 4), [(0, 0), (2, 1)]), ((1, 6), (6, 1), [(1, 0)])],
)
def test_a_reshape_keeps_only_the_outermost_of_merged_axes(before, after, pairs):
    assert reshaped(before, after) == pairs
