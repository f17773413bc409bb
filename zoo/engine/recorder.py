"""The one trace of a model's code, however that is written: its operations, within the tree of its layer calls."""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import keras

from zoo.backend import bytes_of, devices, keras_private, segments
from zoo.backend.interface import Recording, Segment
from zoo.engine import composite
from zoo.engine.composite import Composite
from zoo.engine.errors import KeptLayerWarning
from zoo.engine.graph import is_foreign
from zoo.engine.layer import Recompute
from zoo.engine.schedule import Schedule
from zoo.plan.trace import Key, Kind, LayerPolicy, Loop, Node, Operation, Path, Trace, nominal
from zoo.plan.usage import loop_usage

_T = TypeVar("_T")
_current = contextvars.ContextVar["Recorder | None"]("recorder", default=None)


@dataclasses.dataclass(eq=False)
class _Call:
    """One call of a layer, or the recorded code itself."""

    path: Path
    layer: keras.Layer | None = None
    is_closed: bool = False  # no cut falls inside it
    is_users: bool = True  # such code may hold many layers' worth of work, so a cut can follow each product
    inner: list[keras.Layer] = dataclasses.field(default_factory=list)  # the layers that it has called
    shape: tuple[int, ...] | None = None  # of a composite layer's input


@dataclasses.dataclass
class _Visit:
    """The time that the code spends in a call, until it enters another one or returns."""

    key: Key
    call: _Call
    ends: list[_Call] = dataclasses.field(default_factory=list)
    has_own_plan: bool = False

    @property
    def is_divided(self) -> bool:
        return self.call.is_users and not (self.call.is_closed or self.has_own_plan)


class _Part(NamedTuple):
    key: Key
    visit: _Visit
    start: int
    stop: int


class Recorder:
    """Runs one piece of the code of `root` once.

    Args:
        schedule: What is expected to happen to that code.
        is_step: Whether the code takes gradients itself, so that only its forward passes count.
        is_dry: Whether it runs only to be costed.
    """

    def __init__(self, root: keras.Layer, schedule: Schedule, is_step: bool = False, is_dry: bool = False) -> None:
        self.root, self._schedule, self.is_step, self.is_dry = root, schedule, is_step, is_dry
        self._calls, self._visits = [_Call(())], list[_Visit]()
        self._is_followed: list[bool] = []  # for each of Keras's open scopes
        self._counts = collections.Counter[tuple[int, Path]]()
        self._layer = self._part = 0

    def run(self, code: Callable[[], _T], cut: Callable[[_T], Iterable[Segment]] = lambda _: ()) -> _T:
        """`cut` gets the code's result, and may use our other methods."""

        def recorded(recording: Recording) -> _T:
            self._recording, recording.after_product = recording, self._after_product
            recording.expected_length = self._expected_length
            self._begin_visit()
            token = _current.set(self)
            try:
                with keras_private.observing_calls(self._enter, self._leave), composite.following(self._policy_for):
                    return code()
            finally:
                _current.reset(token)

        if (outer := _current.get()) is not None:
            outer._visits[-1].has_own_plan = True
        return segments.record(recorded, lambda _, result: cut(result))

    @property
    def latest_layer(self) -> str:
        return next((name for visit in reversed(self._visits) if (name := "/".join(visit.key.path))), self.root.name)

    @contextlib.contextmanager
    def in_graph(self, layer: int, path: Path, ends: Sequence[Path] = (), is_closed: bool = False) -> Iterator[None]:
        """For a graph of layers that we run ourselves: a context for one of them, inside the models of this path."""
        self._layer = layer
        self._calls.append(_Call(path, is_closed=is_closed))
        self._begin_visit()
        yield
        self._visits[-1].ends += map(_Call, ends)
        self._calls.pop()

    def spans(self) -> dict[Key, tuple[int, int]]:
        return {part.key: (part.start, part.stop) for parts in self._passes() for part in parts}

    def divide_loops(self, schedule: Schedule) -> None:
        """Those that the schedule replays through time."""
        for part in self._passes()[0] if schedule.loops and not self.is_step else ():
            found = {at: op.loops[0] for at, op in enumerate(self._operations(part), part.start) if op.loops}
            if not (found and (stretches := schedule.loops.get(part.key))):
                continue
            if not (divisible := [at for at, loop in found.items() if loop.is_divisible]):
                name = "/".join(part.key.path) or self.root.name
                message = f"{name!r} is kept, not recomputed: a persistent tape, or a second tape, watches its loop."
                warnings.warn(message, KeptLayerWarning, stacklevel=2)
            for at in divisible:
                self._recording.divide(at, stretches.length_for(found[at]))

    def called(self) -> set[Path]:
        return {call.path for visit in self._visits for call in visit.ends}

    def products(self) -> set[Key]:
        """The nodes that hold a product or a composite layer. Code that has the same ones can take the same plan."""
        parts = (part for parts in self._passes() for part in parts)
        return {p.key for p in parts if p.visit.call.shape or any(op.multiplications for op in self._operations(p))}

    def traces(self) -> list[Trace]:
        """One for each forward pass."""
        results = () if self.is_step else self._recording.results
        return [Trace(nodes, results) for parts in self._passes() if (nodes := self._nodes(parts))]

    def _enter(self, layer: keras.Layer | None) -> None:
        around = self._calls[-1]
        is_other = layer is not None and vars(layer) is not vars(self.root)
        self._is_followed.append(is_other and not around.is_closed and self._recording.is_current())
        if layer is not None and self._is_followed[-1]:
            path = (*around.path, layer.name)
            is_closed = isinstance(layer, Recompute) or (isinstance(layer, Composite) and not self._opens(layer))
            self._calls.append(_Call(path, layer, is_closed, is_foreign(layer) or isinstance(layer, keras.Model)))
            around.inner.append(layer)
            self._begin_visit()

    def _leave(self) -> None:
        if self._is_followed.pop():
            self._visits[-1].ends.append(self._calls.pop())
            self._begin_visit()

    def _opens(self, layer: Composite) -> bool:
        """Whether the policy names a layer inside it."""
        names = {name.rpartition("/")[2] for name in self._schedule.names}
        return bool(names) and any(inner.name in names for inner in keras_private.sublayers(layer)[1:])

    def _begin_visit(self) -> None:
        place = self._layer, self._calls[-1].path
        self._visits.append(_Visit(Key(*place, self._counts[place]), self._calls[-1]))
        self._counts[place] += 1
        self._recording.mark()
        self._begin_part(0)

    def _after_product(self) -> None:
        if self._visits[-1].is_divided:
            self._begin_part(self._part + 1)

    def _expected_length(self, loop: Loop) -> int | None:
        """Without a plan yet, every loop that gains by it is divided."""
        if self.is_dry or not (loop.is_divisible and (self.is_step or loop.is_fused)):
            return None
        schedule, key = self._schedule, self._visits[-1].key
        stretches = next((own for node, own in schedule.loops.items() if node._replace(part=0) == key), None)
        if schedule.products is None and schedule.default in (True, "memory") and not schedule.names:
            stretches = loop_usage(loop, devices.compiles(None)).stretches
        return stretches.length_for(loop) if stretches else None

    def _begin_part(self, part: int) -> None:
        self._part = part
        if (is_replayed := self._schedule.outermost.get(self._visits[-1].key._replace(part=part))) is not None:
            self._recording.expect(is_replayed)

    def _policy_for(self, layer: Composite, x: Any) -> LayerPolicy | None:
        if not self._recording.is_current():
            return self._schedule.default
        call = self._calls[-1]
        if not (call.is_closed and call.layer is not None and vars(call.layer) is vars(layer)):
            return False
        call.shape = nominal(x.shape)
        return None if self.is_dry else self._schedule.policies.get(self._visits[-1].key, self._schedule.default)

    def _operations(self, part: _Part) -> Sequence[Operation]:
        return self._recording.operations[part.start : part.stop]

    def _passes(self) -> list[list[_Part]]:
        operations, counts = self._recording.operations, collections.Counter[Key]()
        bounds = list(itertools.pairwise([*self._recording.marks, len(operations)]))
        passes: list[list[_Part]] = []
        for forward in self._recording.forward_passes() if self.is_step else [range(len(operations))]:
            passes.append([])
            for visit, (start, stop) in zip(self._visits, bounds, strict=True):
                if (start := max(start, forward.start)) <= (stop := min(stop, forward.stop)):
                    own = enumerate(operations[start:stop] if visit.is_divided else (), start + 1)
                    cuts = [end for end, op in own if op.multiplications and not op.is_inner]
                    for span in itertools.pairwise([start, *cuts, stop]):
                        passes[-1].append(_Part(visit.key._replace(part=counts[visit.key]), visit, *span))
                        counts[visit.key] += 1
        return passes

    def _nodes(self, parts: Sequence[_Part]) -> list[Node]:
        """A part that makes no activation joins the next one."""
        nodes: list[Node] = []
        pending: list[Operation] = []
        for index, (key, visit, *_) in enumerate(parts):
            pending += (operations := self._operations(parts[index]))
            if any(op.makes_activation for op in operations):
                layer, shape = visit.call.layer, visit.call.shape
                costs = layer.costs(shape) if isinstance(layer, Composite) and shape else None
                nodes.append(Node(key, pending, own_costs=costs, has_own_plan=visit.has_own_plan))
                pending = []
            following = [part.visit for part in parts[index + 1 : index + 3]]
            # Before each call, Keras 3.13 opens an empty scope in which to build the layer.
            is_build = not operations and [each.call.layer for each in following[1:]] == [visit.call.layer]
            if nodes and visit.ends and following[:1] != [visit] and not (is_build and visit.call.layer):
                ends = [*nodes[-1].ends, *(call.path for call in visit.ends)]
                weights = {id(weight): bytes_of(weight) for call in visit.ends for weight in _weights(call)}
                nodes[-1] = dataclasses.replace(nodes[-1], ends=ends, weights={**nodes[-1].weights, **weights})
        if nodes and any(op.kind is not Kind.GIVEN for op in pending):  # such as the mean that gives a loss
            nodes[-1] = dataclasses.replace(nodes[-1], operations=[*nodes[-1].operations, *pending])
        return nodes


def current() -> Recorder | None:
    """The one that will cut the operations which run now."""
    recorder = _current.get()
    return recorder if recorder is not None and recorder._recording.is_current() else None


def _weights(call: _Call) -> list[keras.Variable]:
    """The trainable ones of its layer, apart from those of the layers that it called."""
    others = {id(weight) for layer in call.inner for weight in layer.trainable_weights}
    return [weight for weight in (call.layer.trainable_weights if call.layer else ()) if id(weight) not in others]
