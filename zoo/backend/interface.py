"""What the engine asks of a backend, in no backend's terms. Each protocol is met by one module of each backend."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from zoo.plan.trace import Operation, Value

Tensor = Any
Size = Any  # an int, or a tensor that holds one
Gradients = list[Tensor | None]

_T = TypeVar("_T")


class How(enum.Enum):
    """What happens to a segment. `zoo/plan/segments.py` describes each."""

    REPLAY = enum.auto()
    CHEAP_REPLAY = enum.auto()
    TAIL = enum.auto()


class Segment(NamedTuple):
    """`operations[start:stop]` of a recording. Segments lie inside or beside each other, with the outer ones first."""

    start: int
    stop: int
    how: How = How.REPLAY


class Recording(Protocol):
    """The operations that some code ran. Its three lists are complete once that code has returned."""

    operations: list[Operation]
    marks: list[int]  # for each call of `mark`, the number of operations before it
    results: list[Value]  # the tensors that the code returned

    def mark(self) -> None: ...

    def forward_passes(self) -> list[range]:
        """For code that takes gradients itself: the operations of which it does."""

    def is_current(self) -> bool:
        """False inside the body of a loop, a branch or a compiled function."""

    # Operations that run one by one free their memory at once, so a backend must know beforehand what to drop.
    after_product: Callable[[], None]

    def expect(self, is_replayed: bool) -> None:
        """Say that an outermost segment is likely to end here, and whether another one begins."""


class Segments(Protocol):
    """Code runs once, as it would without any of this. The backward pass then replays operations, and no Python."""

    def record(self, code: Callable[[Recording], _T], cut: Callable[[Recording, _T], Iterable[Segment]]) -> _T:
        """Run the code, and then let `cut` choose its segments."""

    def replayed(self, code: Callable[[], _T], has_noise: bool = False) -> _T:
        """Run the code as one segment, inside any that is open."""

    def note_slice(self, part: Tensor, whole: Tensor, start: int) -> None:
        """Say that an input of the open segment is the channels of its output from `start` on."""

    def can_cut_a_step(self) -> bool:
        """Whether segments can still be chosen after the code that runs now has taken their gradients."""

    def is_wanted(self, training: bool | None) -> bool:
        """Whether a gradient may be taken of what runs now."""


class Tracing(Protocol):
    def is_tracing(self) -> bool: ...

    def here(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Gives a context that comes back to the present place from the body of a loop."""

    def dry_run(self, code: Callable[[Any], _T], inputs: Any) -> _T:
        """`code` on tensors like these nested KerasTensors. Nothing is computed, and no variable changes."""

    def shape_of(self, x: Any) -> Sequence[int | None] | None:
        """None for anything but a dense tensor of known rank."""


class Devices(Protocol):
    def targets_gpu(self) -> bool:
        """Whether kernels and estimates should be those of a GPU."""

    def compiles(self, asked: bool | None) -> bool:
        """Whether a step runs under XLA, given `jit_compile`, or None for Keras's default."""
