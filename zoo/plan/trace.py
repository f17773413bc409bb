"""A forward pass as the planner sees it: operations in no backend's terms, within a tree of layer calls."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zoo.plan.layers import LayerGraph

# These stand in for the sizes that a model leaves open. The second can be halved often, as U-Nets need.
NOMINAL_BATCH, NOMINAL_SIZE = 32, 256

# False keeps everything, "speed" keeps convolution and matmul outputs, True keeps as little as the layer can.
# "memory" keeps as little, and also works piece by piece. A layer that cannot do that treats it as True.
LayerPolicy = bool | str
Path = tuple[str, ...]  # the names of the layers whose calls are under way, from the outermost


def nominal(shape: Iterable[int | None]) -> tuple[int, ...]:
    return tuple((NOMINAL_SIZE if axis else NOMINAL_BATCH) if size is None else size for axis, size in enumerate(shape))


def work(multiplications: float, bytes_written: float) -> float:
    """An estimate of time: arithmetic, plus memory traffic at the rate that CPUs and GPUs roughly trade them."""
    return 2 * multiplications + 16 * bytes_written


@dataclasses.dataclass(frozen=True)
class Cost:
    """One way to run a part of a model."""

    held: float  # bytes that it keeps from its forward pass until its backward pass
    working: float  # bytes at the peak of its backward pass, the held ones included
    extra: float  # the work that it repeats, in the unit of `work`

    @classmethod
    def consecutive(cls, parts: Iterable["Cost"]) -> "Cost":
        """The cost of parts that run in this order. During one's backward pass, the earlier ones still hold theirs."""
        held = working = extra = 0.0
        for part in parts:
            held, working, extra = held + part.held, max(working, held + part.working), extra + part.extra
        return cls(held, working, extra)


class Value(NamedTuple):
    """A tensor, without its memory."""

    number: int
    shape: tuple[int, ...]
    itemsize: int  # 0 for text and handles
    is_float: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize


class Kind(enum.Enum):
    """What the planner needs to know of an operation's type."""

    GIVEN = enum.auto()  # its result exists already, as a weight does
    CONSTANT = enum.auto()
    VIEW = enum.auto()  # of its first input's memory
    DETACH = enum.auto()  # a view that no gradient passes
    SUM = enum.auto()
    IN_PLACE = enum.auto()  # it overwrites its input, and the sum with a bias before that
    WIDEN = enum.auto()  # a float32 copy that the gradient makes again from the original
    SOFTMAX = enum.auto()
    LOOP = enum.auto()
    OTHER = enum.auto()


class Needs(enum.Enum):
    """What an operation's gradient reads."""

    NOTHING = enum.auto()
    INPUTS = enum.auto()
    OUTPUTS = enum.auto()
    BOTH = enum.auto()
    CONDITION = enum.auto()  # the first input
    FACTORS = enum.auto()  # if either input gets no gradient then that one, and otherwise both
    DIVISOR = enum.auto()  # likewise, for the second input


class Loop(NamedTuple):
    """What a plain gradient of a loop keeps is what its body keeps, for each step."""

    steps: int | None  # the most that it takes; None if that is known only when it runs
    body: Sequence["Operation"]  # the first of them makes the state that enters a step
    state: float  # the bytes that pass from one step to the next
    sequences: float = 0  # the bytes of its own copies of what it reads step by step
    weights: float = 0  # those that its body reads, of which XLA keeps a copy for each step
    is_divisible: bool = False  # it can be replayed from its state at any step
    # TensorFlow's lists start as zeros. Under XLA, all those of one shape are made at once, as the step starts.
    result_lists: float = 0  # the bytes of those that it fills, and that a replay would need again
    gradient_lists: float = 0  # the bytes of those that its gradient fills
    is_fused: bool = False  # it is one call of cuDNN's kernel for a recurrent layer
    made_in_stretches: frozenset[int] = frozenset()  # the tensors before it, by number, that then never exist whole


class Operation(NamedTuple):
    kind: Kind
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    needs: Needs = Needs.INPUTS
    multiplications: float = 0  # in a convolution or a matrix product
    scratch: float = 0  # bytes that its gradient's kernels take for themselves, on a CPU
    workspace: float = 0  # the same on a GPU
    early: float = 0  # bytes of a part of its gradient that a graph computes ahead of time, since it needs no other
    is_kept: bool = False  # it cannot be repeated
    is_inner: bool = False  # it is in the body of a loop, a branch or a function, whose own operation follows
    loops: Sequence[Loop] = ()  # the one that it is, or those in its branches or its function

    @property
    def makes_activation(self) -> bool:
        is_own = not self.is_inner and self.kind not in (Kind.GIVEN, Kind.CONSTANT)
        return is_own and any(y.is_float and len(y.shape) > 1 for y in self.outputs)


class Key(NamedTuple):
    """Names a node by its place among the layer calls, and so finds it in a trace of the same code at another size."""

    layer: int  # in a Functional model, the number of the one that it belongs to
    path: Path
    visit: int  # how often the code has entered or come back to that path before
    part: int = 0  # the user's own code is divided after each product


@dataclasses.dataclass(frozen=True)
class Node:
    """What a layer's call does between its calls of other layers. A cut can fall before any node."""

    key: Key
    operations: Sequence[Operation]
    ends: Sequence[Path] = ()  # the calls that return after it, before the next node
    weights: Mapping[int, float] = dataclasses.field(default_factory=dict)  # the bytes of each trainable one, by id
    own_costs: tuple[float, Mapping[LayerPolicy, Cost]] | None = None  # of a composite layer: its work, and its ways
    has_own_plan: bool = False  # it holds a loop or a function, inside which layers are planned by themselves


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """The attention matrices and logits that can exist a few rows at a time, by the numbers of their values."""

    sizes: Mapping[int, float]  # the bytes of one tile
    logits: frozenset[int]
    least_rows: float  # that a matrix of attention must exceed to be worth tiles


@dataclasses.dataclass(frozen=True)
class Trace:
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    rows: RowTiles | None = None  # if they were looked for
    layers: LayerGraph | None = None  # if layers may run on tiles of an image
