"""A whole step in no backend's terms, and the axis along which each of its tensors holds the batch."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from zoo.plan.trace import Kind, Operation, Value


class Combine(enum.Enum):
    """How the slices' results make the whole batch's."""

    SUM = enum.auto()
    MEAN = enum.auto()
    ANY = enum.auto()
    ALL = enum.auto()


class Split(NamedTuple):
    """One way to run an operation on slices: the axis to cut in each input and each output.

    An input without one is given whole. An output without one is combined over the slices.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    combine: Combine = Combine.SUM


class Scratch(NamedTuple):
    """The bytes that a kernel takes for itself."""

    whole: float = 0
    fixed: float = 0  # on a slice of any size
    growing: float = 0  # on slices besides, for all examples together


@dataclasses.dataclass(frozen=True)
class Instruction:
    operation: Operation
    splits: Sequence[Split] = ()  # none if it mixes the positions of every axis, or if we do not know
    after: Sequence[int] = ()  # the indices of earlier ones that it must follow, although it reads nothing of theirs
    barrier: int | None = None  # a barrier is a view of each of its inputs. This is the index of the first of those
    reads_shape: bool = False  # and no value
    picks_winner: bool = False  # a gradient compares its result with its input, so both must come from the same run
    scratch: Scratch = dataclasses.field(default_factory=Scratch)

    @property
    def is_view(self) -> bool:
        return self.operation.kind is Kind.VIEW


@dataclasses.dataclass(frozen=True)
class Step:
    instructions: Sequence[Instruction]  # in an order in which they can run
    batch: Sequence[Value]  # with the examples along their first axis
    results: Sequence[Value]
    obstacle: str | None = None  # why its memory is unknown, as a phrase about it
    is_compiled: bool = True  # if not, a loop was seen to take about one more of the tensors that it stores
    changes_layouts: bool = False  # before Ampere, a GPU wants the channels first, and XLA transposes whole images

    @property
    def batch_size(self) -> int:
        return self.batch[0].shape[0]


def follow_batch(step: Step, axes: dict[int, int], size: int) -> list[Split | None]:
    """The split of each instruction that is along the batch, if it has one.

    `axes` has the batch's axis in some tensors, by their numbers, and gains it for the others. It is followed forwards,
    and backwards to what is made from nothing, such as a dropout mask. An axis may hold several positions for each of
    the `size` examples, as long as those lie together. Any choice here gives the right result, since each split is
    right by itself. A poor one leaves more tensors whole.
    """
    chosen: list[Split | None] = [None] * len(step.instructions)

    def cut(op: Operation, split: Split) -> list[tuple[Value, int]]:
        pairs = zip((*op.inputs, *op.outputs), (*split.inputs, *split.outputs), strict=True)
        return [(x, axis) for x, axis in pairs if axis is not None]

    def agreement(pairs: list[tuple[Value, int]]) -> int:
        is_possible = all(x.bytes and x.shape[axis] % size == 0 for x, axis in pairs)
        return is_possible * sum(x.bytes for x, axis in pairs if axes.get(x.number) == axis)

    waiting, known = list(range(len(chosen))), 0
    while known < (known := len(axes) + len(chosen) - len(waiting)):
        for index in waiting:
            op, splits = step.instructions[index].operation, step.instructions[index].splits
            if not any(x.number in axes for x in (*op.inputs, *op.outputs)):
                continue
            best = max(splits, key=lambda split: agreement(cut(op, split)), default=None)
            if best and agreement(pairs := cut(op, best)):
                chosen[index] = best
                axes.update({x.number: axis for x, axis in pairs if x.number not in axes})
            else:  # it runs whole, and most likely leaves the examples where they were
                given = {x.shape[0] for x in op.inputs if axes.get(x.number) == 0}
                axes.update({y.number: 0 for y in op.outputs if y.number not in axes and given & {*y.shape[:1]}})
        waiting = [index for index in reversed(waiting) if chosen[index] is None]
    return chosen


def reshaped(before: Sequence[int], after: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of axes along which equal shares of a tensor and of its reshaped view are the same values."""

    def by_outer_size(shape: Sequence[int]) -> dict[int, int]:
        return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}

    ours, theirs = by_outer_size(before), by_outer_size(after)
    return [(axis, theirs[outer]) for outer, axis in ours.items() if outer in theirs]
