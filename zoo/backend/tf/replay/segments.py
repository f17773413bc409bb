"""Marking the code whose activations are dropped, and computed again when a gradient needs them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording

from zoo.backend import interface, replay_count
from zoo.backend.interface import How, Tensor
from zoo.backend.tf import costs, order, replicas
from zoo.backend.tf.autodiff import is_tracing, tape_is_open, vjp
from zoo.backend.tf.probing import probe
from zoo.backend.tf.replay import eager, outside, rewriting
from zoo.backend.tf.replay.forward_graph import ForwardGraph, Segment
from zoo.backend.tf.replay.recording import Recording

CUTS_STEPS = True

_T = TypeVar("_T")


def record(code: Callable[[Recording], _T], cut: Callable[[Recording, _T], Iterable[interface.Segment]]) -> _T:
    owns_log = eager.current_log() is None
    with contextlib.nullcontext() if is_tracing() else eager.segment() as log:
        recording = Recording(log, owns_log)
        with recording.watching():
            result = code(recording)
    recording.results = [costs.value_of(y) for y in tf.nest.flatten(result) if isinstance(y, tf.Tensor)]
    for start, stop, how in cut(recording, result):
        span = recording.positions[start], recording.positions[stop]
        if log is None:
            _Traced.of_graph().add(*span, how)
        elif how is How.REPLAY:  # an eager segment can keep neither its products nor a tail
            log.nest(*span)
    return result


def replayed(code: Callable[[], _T], has_noise: bool = False) -> _T:
    if not is_tracing():
        with eager.segment():
            return code()
    traced = _Traced.of_graph()
    new = traced.add(_position(), 0, How.REPLAY, has_noise)
    traced.open.append(new)
    try:
        return code()
    finally:
        traced.open.remove(new)
        new.stop = _position()


def can_cut_a_step() -> bool:
    return is_tracing()


def is_wanted(training: bool | None) -> bool:
    """A traced function can be differentiated later, from outside."""
    wanted = tape_is_open() or (is_tracing() and training is True)
    if wanted:
        require_replays()
    return wanted


def note_slice(part: Tensor, whole: Tensor, start: int) -> None:
    if is_tracing():
        _Traced.of_graph().innermost().slices.append((part, whole, start))
    elif log := eager.current_log():
        log.note_slice(part, whole, start)


def note_loop() -> None:
    """Say that a loop is traced here, so that the segments around it get a firm barrier where they need one."""
    if order.needs_firm(True):
        _Traced.of_graph().loops.append(_position())


def keep(tensor: Tensor) -> Tensor:
    """A copy that no traced segment drops, for one that is small beside the work of making it."""
    kept = tf.identity(tensor)
    if is_tracing():
        kept.op.is_kept = True
    return kept


def saved(*tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """For a gradient function of our own: a way to get these tensors back that does not keep them alive."""
    log = None if is_tracing() else eager.current_log()
    return (lambda: tensors) if log is None else eager.saved([tf.convert_to_tensor(x) for x in tensors], log)


def when_finished(action: Callable[[], None]) -> None:
    """Have the graph that is being traced call this once it is complete, with its replays."""
    _Traced.of_graph().actions.append(action)


def _position() -> int:
    return tf.compat.v1.get_default_graph().num_operations()


@probe("checkpointing would save nothing")
def require_replays() -> bool:
    """Differentiates one segment in each of the three ways: eagerly, in its own graph, and from outside that graph."""

    def forward(x: Tensor) -> Tensor:
        return replayed(lambda: tf.sin(tf.sin(x)))

    def slope(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return vjp(lambda x: [fn(x)], [x], [tf.ones_like(x)])[0]

    def traced(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return tf.function(fn, autograph=False).get_concrete_function(x)

    x = tf.zeros((1, 1))
    with replay_count.counting() as counted:
        eager_slope = slope(forward, x)
        traced(lambda x: slope(forward, x))
        traced(lambda x: slope(traced(forward), x))
    return len(counted) == 3 and eager_slope.numpy().item() == 1


class _Traced(list[Tensor]):
    """A graph's list of outputs, which also holds its segments, and rewrites the graph when the outputs are set.

    That moment marks the end of a trace. The end of the graph's scope does not, because each replica has a scope.
    """

    def __init__(self, graph: Any) -> None:
        super().__init__(getattr(graph, "outputs", ()))
        self.graph = graph
        self.segments: list[Segment] = []
        self.open: list[Segment] = []
        self.loops: list[int] = []  # their positions
        self.actions: list[Callable[[], None]] = []

    @classmethod
    def of_graph(cls) -> "_Traced":
        graph = tf.compat.v1.get_default_graph()
        if not isinstance(getattr(graph, "outputs", None), cls):
            graph.outputs = cls(graph)
        return graph.outputs

    def add(self, start: int, stop: int, how: How, has_noise: bool = False) -> Segment:
        self.segments.append(Segment(start, stop, how, order.needs_firm(has_noise), _replica_device()))
        return self.segments[-1]

    def innermost(self) -> Segment:
        device = _replica_device()
        return next(each for each in reversed(self.open) if each.device == device)

    def extend(self, outputs: Iterable[Tensor]) -> None:
        self.graph.outputs = [*self, *outputs]
        self.graph._add_scope_exit_callback(self._finish)  # by then, reads and writes of variables are in order

    def _finish(self) -> None:
        if self.segments:
            self._add_replays()
        for action in self.actions:
            action()

    def _add_replays(self) -> None:
        for each in self.segments:
            each.firm |= any(each.start <= loop < each.stop for loop in self.loops)
        forward = ForwardGraph(self.graph, [each for each in self.segments if each.how is not How.TAIL])
        rewriting.delay_random_draws(forward)
        if forward.gradient_ops:
            with stop_recording():
                rewriting.keep_tails(forward, [each for each in self.segments if each.how is How.TAIL])
                rewriting.rewrite(forward)
        else:
            outside.prepare(forward, self.graph.outputs)


def _replica_device() -> str | None:
    return tf.no_op().device if replicas.in_strategy() else None
