"""Recording code as a jaxpr, in which equations without results mark the places that we are told of."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax import ad_checkpoint
from jax.extend import core

from zoo.backend import interface, keras_private
from zoo.backend.interface import Tensor
from zoo.backend.jax import choices, equations, last_steps, staging, stretches, tracing
from zoo.backend.jax.costs import Describer
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.replay import KEPT, Evaluator, Segment
from zoo.backend.jax.rows import tiler
from zoo.backend.jax.rows.heads import Head
from zoo.backend.jax.rows.matrix import Code
from zoo.plan.trace import Loop, Operation, Value

CUTS_STEPS = False

_T = TypeVar("_T")
_current = contextvars.ContextVar["Recording | None"]("recording", default=None)

_marker = core.Primitive("zoo_marker")
_marker.multiple_results = True
_marker.def_abstract_eval(lambda *_, **__: [])


class Recording:
    """See `interface.Recording`."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.marks: list[int] = []
        self.results: list[Value] = []
        self.after_product: Callable[[], None] = lambda: None
        self.expected_length: Callable[[Loop], int | None] = lambda _: None
        self.lengths: dict[int, int] = {}  # of the stretches, by the positions of their loops
        self.sources: dict[int, list[stretches.Source]] = {}  # likewise
        self.trace: Any = None
        self.equations: list[Equation] = []
        self.positions = [0]  # among the equations, between our operations
        self.segments: list[Segment] = []
        self.kept: set[int] = set()
        self.describer = Describer()

    def mark(self) -> None:
        _marker.bind(event="mark")

    def forward_passes(self) -> list[range]:
        return []

    def is_current(self) -> bool:
        return tracing.current_graph() is self.trace

    def divide(self, index: int, length: int) -> None:
        self.lengths[self.positions[index]] = length

    def expect(self, is_replayed: bool) -> None:
        """Nothing runs before all segments are known."""

    def read(self, staged: staging.Staged) -> None:
        every = last_steps.carried(staged.equations, staged.outputs)
        constants, is_nested = staged.values, _current.get() is not None
        scope, describer, opened = keras_private.current_scope(), self.describer, list[Segment]()
        state = set(map(id, scope.state_mapping.values() if scope else ()))
        inputs = {x for x, value in constants.items() if isinstance(value, jax.core.Tracer) and id(value) not in state}
        makers: dict[core.Var, Equation] = {}  # since the last marker, of what may be made again
        for equation, is_kept in zip(every, choices.among(every, constants, is_nested), strict=True):
            if equation.primitive is _marker:
                self._note(equation, opened)
                makers.clear()
                continue
            self.kept |= {len(self.equations)} if is_kept else set()
            weights = [x for x in equations.variables(equation.invars) if x in constants and x not in inputs]
            own = [*map(describer.given, weights), *describer.operations(equation)] if equation.outvars else []
            if own and equation.primitive is jax.lax.scan_p:
                found = self.sources[len(self.equations)] = stretches.sources(equation, makers)
                made = frozenset(describer.value(each.outvars[0]).number for source in found for each in source.path)
                own[-1] = own[-1]._replace(loops=[loop._replace(made_in_stretches=made) for loop in own[-1].loops])
            makers |= dict.fromkeys(() if is_kept else equation.outvars, equation)
            self.operations += [*own[:-1], *(op._replace(is_kept=is_kept) for op in own[-1:])]
            self.positions += [len(self.equations)] * len(own)
            self.equations.append(equation)
            self.positions[-1] = len(self.equations)
        self.results = [*map(describer.value, staged.outputs[: staged.returned])]

    def _note(self, marker: Equation, opened: list[Segment]) -> None:
        match marker.params["event"]:
            case "mark":
                self.marks.append(len(self.operations))
            case "open":
                opened.append(Segment(len(self.equations)))
                self.segments.append(opened[-1])
            case "close":
                opened.pop().stop = len(self.equations)
            case start:
                opened[-1].slices[marker.invars[0]] = marker.invars[1], start


def record(code: Callable[[Recording], _T], cut: Callable[[Recording, _T], Iterable[interface.Segment]]) -> _T:
    recording, rows = Recording(), tiler.active()

    def traced() -> _T:
        recording.trace, token = tracing.current_graph(), _current.set(recording)
        try:
            with rows.inside(recording.trace) if rows else contextlib.nullcontext():
                return code(recording)
        finally:
            _current.reset(token)

    def evaluate(staged: staging.Staged, result: _T) -> list[Tensor]:
        recording.read(staged)
        every, heads = recording.equations, list[Head]()
        if rows:
            every, heads = rows.rewritten(Code(every, recording.kept, staged.outputs), recording.describer.value)
        chosen = [Segment(recording.positions[a], recording.positions[b], how) for a, b, how in cut(recording, result)]
        every = list(every)
        for at, length in recording.lengths.items():
            if every[at].primitive is recording.equations[at].primitive:  # unless tiles have made it needless
                every[at] = stretches.divided(every[at], length, recording.sources.get(at, ()))
        heads = heads if rows and rows.finds_logits else []
        wanted = [*staged.outputs, *(x for head in heads for x in head.leaves)]
        found = Evaluator(every, wanted, recording.kept).run([*chosen, *recording.segments], staged.values)
        values = {x: value for x, value in zip(wanted, found, strict=True) if isinstance(x, core.Var)}
        logits = {id(head.logits): tiler.logits_of(head, values) for head in heads}
        return [logits.get(id(y), value) for y, value in zip(staged.outputs, found, strict=False)]

    return staging.staged(traced, evaluate)


def replayed(code: Callable[[], _T], has_noise: bool = False) -> _T:
    if (recording := _current.get()) is None or not recording.is_current():
        return record(lambda _: replayed(code), lambda *_: ())
    _marker.bind(event="open")
    try:
        return code()
    finally:
        _marker.bind(event="close")


def note_slice(part: Tensor, whole: Tensor, start: int) -> None:
    _marker.bind(part, whole, event=start)


def can_cut_a_step() -> bool:
    return False


def is_wanted(training: bool | None) -> bool:
    """Any traced code can be differentiated, and its segments cost nothing if it is not."""
    return tracing.is_tracing()


def note_loop() -> None:
    """`jax.checkpoint` has the same barrier for any code."""


def keep(tensor: Tensor) -> Tensor:
    return ad_checkpoint.checkpoint_name(tensor, KEPT)


def saved(*tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    return lambda: tensors
