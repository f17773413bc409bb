"""What the engine asks of a backend, in no backend's terms. Each protocol is met by one module of each backend."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from zoo.plan.slices.step import Split, Step
from zoo.plan.trace import Loop as TracedLoop
from zoo.plan.trace import Operation, RowTiles, Value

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

    def divide(self, index: int, length: int) -> None:
        """Have the gradient of `operations[index]`, which is a divisible loop, replay this many steps at a time."""

    # That is too late for code that takes gradients itself, and for some kernels. This gives their length beforehand.
    expected_length: Callable[[TracedLoop], int | None]

    # Operations that run one by one free their memory at once, so a backend must know beforehand what to drop.
    after_product: Callable[[], None]

    def expect(self, is_replayed: bool) -> None:
        """Say that an outermost segment is likely to end here, and whether another one begins."""


class Segments(Protocol):
    """Code runs once, as it would without any of this. The backward pass then replays operations, and no Python."""

    CUTS_STEPS: bool  # whether code that takes gradients itself can ever be recorded as a whole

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


class Loop(NamedTuple):
    """A result of shape (outer, length, inner), some of whose rows `step(tensors, first row)` computes."""

    step: Callable[[Mapping[Any, Tensor], Tensor], Tensor]
    windowed: dict[Any, Tensor]  # with the rows along their second axis. The step gets only its own
    shared: dict[Any, Tensor]  # which it gets whole
    shape: Sequence[Size]
    dtype: str
    rows: Size  # in a tile


class TokenLoop(NamedTuple):
    """Work that treats each token apart. `step` gets some rows of the inputs, and which of them its sums must count.

    It returns those rows of the results, and their share of the sums.
    """

    step: Callable[[Mapping[Any, Tensor], Tensor], tuple[list[Tensor], list[Tensor]]]
    inputs: Mapping[Any, Tensor]  # each of shape (tokens, width)
    results: Sequence[tuple[Size, str]]  # the width and the type of each
    sums: Sequence[tuple[Sequence[Size], str]]  # the shape and the type of each
    rows: Size  # in a tile
    needed: Tensor | None = None  # for each token, whether it must be computed
    groups: int = 1  # a tile takes as many tokens from each of these parts of them, which lie on different devices


class Outcome(NamedTuple):
    """Of a traced step: for each matrix that was found, whether it runs in tiles."""

    attention: Sequence[bool] | None  # None if that is not known
    logits: Sequence[bool]


class Tiler(Protocol):
    """Finds attention and logits in traced code, and has loops compute the small results of them."""

    graph: Any  # the one that it works on
    finds_attention: bool  # and logits that no model has returned
    finds_logits: bool

    def watching(self) -> contextlib.AbstractContextManager[None]: ...

    def paused(self) -> contextlib.AbstractContextManager[None]: ...

    def found(self, outputs: Sequence[Any] = ()) -> RowTiles:
        """The matrices so far, and the logits among `outputs` as if they were to be used in tiles."""

    def add_logits(self, outputs: Sequence[Any]) -> None:
        """The rest of the step may use the logits among a model's outputs in tiles."""

    def step(self, code: Callable[[], _T], tell: Callable[[Outcome], None]) -> tuple[_T, list[str]]:
        """Run a whole step, with logits in tiles wherever it uses them. Also name the code that needs them whole."""

    def on_logits(self, outputs: Sequence[Any], code: Callable[[], _T]) -> tuple[_T, list[str]]:
        """Run code that may use the logits among `outputs` in tiles. Also name its losses and metrics that cannot."""

    def is_in_tiles(self, logits: Tensor) -> bool: ...


class FinishedStep(Protocol):
    """A traced step whose gradients have been taken. Each of its instructions is run whole, or on slices in a loop.

    A slice is `count` examples from the example `first` on.
    """

    described: Step
    needs_fixed_sizes: bool  # whether all slices of one loop must be equally large

    @property
    def batch_size(self) -> Size:
        """As the step runs, which may be another than it is described for."""

    def run(self, index: int) -> None: ...

    def run_on_shape(self, index: int, shape: Sequence[Size]) -> None:
        """For an instruction that reads only this of its input."""

    def run_on_slice(
        self, index: int, split: Split, inputs: list[Tensor], first: Size, count: Size
    ) -> list[Tensor]: ...

    def wait(self, index: int, tensors: list[Tensor], after: Sequence[Tensor]) -> list[Tensor]:
        """Pass some tensors through a barrier like the one of this instruction."""

    def end_range(self, indices: range, last: Sequence[Tensor]) -> None:
        """Say that whatever had to follow one of these instructions must now follow these tensors."""

    def is_whole(self, x: Value) -> bool:
        """Whether it has been run or assigned."""

    def tensor(self, x: Value) -> Tensor: ...

    def shared(self, x: Value) -> Tensor:
        """The whole of it, inside a loop."""

    def assign(self, y: Value, tensor: Tensor) -> None: ...

    def dtype(self, y: Value) -> str: ...

    def shape(self, y: Value) -> list[Size] | None:
        """None if it depends on other open sizes than the batch's."""

    def sizes(self, x: Tensor, rank: int) -> list[Size]: ...

    def slice(self, x: Value, axis: int, first: Size, count: Size) -> Tensor: ...

    def with_slice(self, whole: Tensor, part: Tensor, axis: int, first: Size) -> Tensor: ...


class Tracing(Protocol):
    def is_tracing(self) -> bool: ...

    def here(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Gives a context that comes back to the present place from the body of a loop."""

    def dry_run(self, code: Callable[[Any], _T], inputs: Any) -> _T:
        """`code` on tensors like these nested KerasTensors. Nothing is computed, and no variable changes."""

    def shape_of(self, x: Any) -> Sequence[int | None] | None:
        """None for anything but a dense tensor of known rank."""


class Steps(Protocol):
    """Keras's steps and optimizers, as functions that change variables in place. See `tf/steps.py`."""

    def build(self, model: Any, data: Any) -> None: ...

    def take(self, model: Any, data: Any) -> Any: ...

    def apply(self, optimizer: Any, gradients: Gradients, weights: Sequence[Any]) -> None: ...

    def in_place(self, step: Callable[..., Any]) -> Callable[..., Any]: ...


class Activation(NamedTuple):
    """A tensor that the forward pass of a traced step makes."""

    scopes: tuple[str, ...]  # the names of the layers, losses or metrics around its operation, from the outermost
    readers: frozenset[str]  # the outermost scopes of the forward operations that use it
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    is_kept: bool  # the backward pass reads this very tensor, and not a recomputed copy


class Devices(Protocol):
    def targets_gpu(self) -> bool:
        """Whether kernels and estimates should be those of a GPU."""

    def compiles(self, asked: bool | None) -> bool:
        """Whether a step runs under XLA, given `jit_compile`, or None for Keras's default."""

    def card_named(self, name: str) -> str:
        """The usual name of a card that can be planned for without being there. Otherwise it raises ValueError."""

    def capacity(self) -> int:
        """What this process may use of its GPU."""
