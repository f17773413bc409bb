"""All that the tester uses of zoo beyond its public names."""

from unittest import mock

from tests.differential.draw import VOCABULARY
from zoo.backend import replay_count, row_sizes
from zoo.engine.weights import Weights

counting_replays = replay_count.counting


def is_loop_over_tiles(replay):
    """Of the things that `counting_replays` collects."""
    return isinstance(replay, Weights)


def is_through_time(replay):
    return isinstance(replay, replay_count.Loop)


def small_tiles():
    """A context in which the attention and the logits of a tiny model take several tiles."""
    return mock.patch.multiple(row_sizes, ATTENTION_ROWS=4, LEAST_VOCABULARY=VOCABULARY, LOGITS_IN_TILE=10 * VOCABULARY)
