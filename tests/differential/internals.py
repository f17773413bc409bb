"""All that the tester uses of zoo beyond its public names."""

import dataclasses
import itertools
import types
from unittest import mock

import keras

import zoo
from tests.differential.draw import VOCABULARY
from zoo.backend import replay_count, row_sizes
from zoo.engine.weights import Weights
from zoo.plan.slices import loops, search
from zoo.step.workload import resolved
from zoo.views import model as views

counting_replays = replay_count.counting
without_slices = views.with_policy


def is_loop_over_tiles(replay):
    """Of the things that `counting_replays` collects."""
    return isinstance(replay, Weights)


def is_through_time(replay):
    return isinstance(replay, replay_count.Loop)


def small_tiles():
    """A context in which the attention and the logits of a tiny model take several tiles."""
    return mock.patch.multiple(row_sizes, ATTENTION_ROWS=4, LEAST_VOCABULARY=VOCABULARY, LOGITS_IN_TILE=10 * VOCABULARY)


def in_drawn_slices(d, plain, policy, sample):
    """A model whose steps run in slices between drawn cuts. Any cuts must be exact, not only good ones."""
    budget = resolved(zoo.Budget("1TiB", len(keras.tree.flatten(sample)[0]), sample=sample), plain)
    model = zoo.checkpoint(
        plain, dataclasses.replace(budget, workload=dataclasses.replace(budget.workload, with_slices=policy))
    )
    count, rows = d.pick(0, 0, 2, 5), d.random.randint(1, budget.batch_size - 1)

    def drawn(step):
        flow = loops.Flow(step)
        cuts = [at for at, each in enumerate(step.instructions) if each.barrier in (None, at)]
        ends = sorted({0, len(step.instructions), *d.random.sample(cuts, count)})
        ranges = (loops.sliced(flow, *span) for span in itertools.pairwise(ends))
        found = search.Slicing([(each, rows) for each in ranges if each], flow.splits, 0, 0)
        return types.SimpleNamespace(within=lambda room: found)

    views.slicer_of(model).search = drawn
    return model
