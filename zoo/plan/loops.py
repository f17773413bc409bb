"""Checkpointing through time (Gruslys et al. 2016, arXiv:1606.03401).

A loop runs in *stretches* of some steps, and keeps only its state at the start of each. The backward pass replays the
stretches from the last to the first. It so holds `steps / length` states and the activations of `length` steps, which
is least where the two are equal.
"""

import math
from typing import NamedTuple

from zoo.plan.trace import NOMINAL_SIZE, Loop

_WORTHWHILE = 0.75  # the share of a loop's memory below which stretches are on offer


class Stretches(NamedTuple):
    """A loop of `steps` steps is replayed `length` of them at a time."""

    length: int
    steps: int

    @classmethod
    def best(cls, loop: Loop, each: float) -> "Stretches | None":
        """For a loop that would keep `each` bytes of every step. None if it gains little."""
        if not (loop.is_divisible and each):
            return None
        steps = steps_of(loop)
        best = cls(max(round(math.sqrt(steps * loop.state / each)), 1), steps)
        return best if best.held(loop) + best.length * each < _WORTHWHILE * steps * each else None

    def length_for(self, loop: Loop) -> int:
        """The same code may run on a sequence of another length."""
        return max(round(self.length * math.sqrt((loop.steps or self.steps) / self.steps)), 1)

    def held(self, loop: Loop) -> float:
        return (steps_of(loop) // self.length_for(loop) + 1) * loop.state


def steps_of(loop: Loop) -> int:
    return NOMINAL_SIZE if loop.steps is None else loop.steps
