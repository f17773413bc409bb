"""Marking the code whose activations are dropped, and computed again when a gradient needs them."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from zoo.backend import compatibility, replay_count
from zoo.backend.tf import order, replicas
from zoo.backend.tf.autodiff import Tensor, is_tracing, vjp
from zoo.backend.tf.replay import eager, outside, rewriting
from zoo.backend.tf.replay.forward_graph import ForwardGraph, Options, Segment


@contextlib.contextmanager
def segment(options: Options) -> Iterator[None]:
    """The code inside runs once, as it would without this. Segments can be nested."""
    if not is_tracing():  # an eager segment cannot keep its products, so then only the segments inside it count
        with contextlib.nullcontext() if options.keeps_products or options.is_tail else eager.segment():
            yield
        return
    traced = _Traced.of_graph()
    new = traced.add(position(), 0, options)
    traced.open.append(new)
    try:
        yield
    finally:
        traced.open.remove(new)
        new.stop = position()


def note_slice(part: Tensor, whole: Tensor, start: int) -> None:
    """Say that an input of the open segment is the channels of its output from `start` on, so it need not be kept."""
    if is_tracing():
        _Traced.of_graph().innermost().slices.append((part, whole, start))
    elif log := eager.current_log():
        log.note_slice(part, whole, start)


def note_loop() -> None:
    """Say that a loop is traced here, so that the segments around it get a firm barrier where they need one."""
    if order.needs_firm(True):
        _Traced.of_graph().loops.append(position())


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


def position() -> int:
    """How many operations the graph, or the outermost eager segment, has so far."""
    if is_tracing():
        return tf.compat.v1.get_default_graph().num_operations()
    return len(log.calls) if (log := eager.current_log()) else 0


@contextlib.contextmanager
def cut_later(kept: set[int]) -> Iterator[Callable[[Collection[tuple[int, int, Options]]], None]]:
    """For code whose segments are chosen after it has run. Yields a function that takes each (start, stop, options).

    In eager mode it is too late by then to keep the tensors between them, so the first call recomputes those too. Their
    positions are left in `kept`, for the next call.
    """
    if is_tracing():
        traced = _Traced.of_graph()

        def add(ranges: Collection[tuple[int, int, Options]]) -> None:
            for each in ranges:
                traced.add(*each)

        yield add
        return
    with eager.segment(frozenset(kept)) as log:

        def nest(ranges: Collection[tuple[int, int, Options]]) -> None:
            kept.clear()
            kept.update(
                log.nest([(start, stop) for start, stop, own in ranges if not (own.keeps_products or own.is_tail)])
            )

        yield nest


@compatibility.probe("checkpointing would save nothing")
def require_replays() -> bool:
    """Differentiates one segment in each of the three ways: eagerly, in its own graph, and from outside that graph."""

    def forward(x: Tensor) -> Tensor:
        with segment(Options()):
            return tf.sin(tf.sin(x))

    def slope(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return vjp(lambda: [fn(x)], [x], [tf.ones_like(x)])[0]

    def traced(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return tf.function(fn, autograph=False).get_concrete_function(x)

    x = tf.zeros((1, 1))
    with replay_count.counting() as replayed:
        eager_slope = slope(forward, x)
        traced(lambda x: slope(forward, x))
        traced(lambda x: slope(traced(forward), x))
    return len(replayed) == 3 and eager_slope.numpy().item() == 1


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

    @classmethod
    def of_graph(cls) -> "_Traced":
        graph = tf.compat.v1.get_default_graph()
        if not isinstance(getattr(graph, "outputs", None), cls):
            graph.outputs = cls(graph)
        return graph.outputs

    def add(self, start: int, stop: int, options: Options) -> Segment:
        options = dataclasses.replace(options, firm=order.needs_firm(options.firm))
        self.segments.append(Segment(start, stop, options, _replica_device()))
        return self.segments[-1]

    def innermost(self) -> Segment:
        device = _replica_device()
        return next(each for each in reversed(self.open) if each.device == device)

    def extend(self, outputs: Iterable[Tensor]) -> None:
        self.graph.outputs = [*self, *outputs]
        self.graph._add_scope_exit_callback(self._finish)  # by then, reads and writes of variables are in order

    def _finish(self) -> None:
        for each in self.segments:
            if any(each.start <= loop < each.stop for loop in self.loops):
                each.options = dataclasses.replace(each.options, firm=True)
        forward = ForwardGraph(self.graph, [each for each in self.segments if not each.options.is_tail])
        rewriting.delay_random_draws(forward)
        if forward.gradient_ops:
            with record.stop_recording():
                rewriting.keep_tails(forward, [each for each in self.segments if each.options.is_tail])
                rewriting.rewrite(forward)
        else:
            outside.prepare(forward, self.graph.outputs)


def _replica_device() -> str | None:
    return tf.no_op().device if replicas.in_strategy() else None
