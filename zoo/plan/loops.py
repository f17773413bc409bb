"""Checkpointing through time (Gruslys et al. 2016, arXiv:1606.03401).

A loop runs in *stretches* of some steps, and keeps only its state at the start of each. The backward pass replays the
stretches from the last to the first. It so holds `steps / length` states and the activations of `length` steps, which
is least where the two are equal.
"""

import math
from typing import NamedTuple

from zoo.plan.trace import NOMINAL_SIZE, Kind, Loop, Needs, Operation, Value

_WORTHWHILE = 0.75  # the share of a loop's memory below which stretches are on offer
_MOST_CALLS = 32  # of a fused kernel, which is fast only over many steps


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
        least = math.ceil(steps / _MOST_CALLS) if loop.is_fused else 1
        best = cls(max(round(math.sqrt(steps * loop.state / each)), least), steps)
        return best if best.held(loop) + best.length * each < _WORTHWHILE * steps * each else None

    def length_for(self, loop: Loop) -> int:
        """The same code may run on a sequence of another length."""
        return max(round(self.length * math.sqrt((loop.steps or self.steps) / self.steps)), 1)

    def held(self, loop: Loop) -> float:
        return (steps_of(loop) // self.length_for(loop) + 1) * loop.state


def of_fused_kernel(steps: int | None, state: Value, weights: Value, is_lstm: bool) -> Loop:
    """cuDNN reserves about its gates and two states for each step, and its gradient takes the gates' room again."""
    hidden = state._replace(number=-1, shape=(2 + 2 * (4 if is_lstm else 3), *state.shape))
    step = Operation(Kind.OTHER, [state], [hidden], Needs.OUTPUTS, state.size / state.shape[-1] * weights.size)
    outputs = (steps or NOMINAL_SIZE) * state.bytes  # whose pieces are joined, as are those of their gradient
    return Loop(steps, [step], (1 + is_lstm) * state.bytes, outputs, is_divisible=True, is_fused=True)


def steps_of(loop: Loop) -> int:
    return NOMINAL_SIZE if loop.steps is None else loop.steps
