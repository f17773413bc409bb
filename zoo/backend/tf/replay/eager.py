"""Recomputation in eager mode, where there is no graph to rewrite.

Inside a segment, each operation is written to a log as it runs. A tape holds an operation's tensors for its gradient,
so the tape's entry is replaced by one that holds only their places in the log. When that gradient needs a tensor, the
logged operations run again. So the Python runs once here too, and the tape keeps the plain model's structure.

The results of stateful or unknown operations are kept, and so are choices. So is whatever the closure of a
`tf.custom_gradient` holds.
"""

import collections
import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context, execute, record
from tensorflow.python.framework import op_callbacks

from zoo.backend import replay_count
from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf.autodiff import has_tangents
from zoo.backend.tf.replay import operations
from zoo.backend.tf.replay.choices import Choices
from zoo.backend.tf.windows import channels

_values: "weakref.WeakValueDictionary[int, Value]" = weakref.WeakValueDictionary()  # by the id of their tensors
_thread = threading.local()


@dataclasses.dataclass(eq=False)
class Segment:
    """The operations of a log from position `start` up to `stop`."""

    start: int
    stop: float = math.inf


@dataclasses.dataclass(eq=False)
class Call:
    """One operation that ran."""

    position: int
    type: str
    attrs: tuple[Any, ...]
    device: str
    inputs: list["Value"]
    segments: tuple[Segment, ...]  # around it, from the outermost
    outputs: list["weakref.ref[Value]"] = dataclasses.field(default_factory=list)  # a cycle would delay freeing them
    anchor: Tensor | None = None  # see `_record_again`


class Value:
    """Stands for a tensor without holding it. It has the two attributes by which a tape knows that tensor."""

    def __init__(self, tensor: Tensor, call: Call | None) -> None:
        self._id, self.dtype = tensor._id, tensor.dtype
        self.call, self.last_use = call, call.position if call else 0
        self.is_needed = False  # by a gradient
        self.kept: Tensor | None = None
        self.replayed: Tensor | None = None
        self.slice: tuple[Value, int, int] | None = None  # (a later value, first channel, channels)
        self._original = weakref.ref(tensor)
        _values[self._id] = self

    def keep(self, tensor: Tensor) -> None:
        self.kept, self.call = tensor, None

    def get(self) -> Tensor:
        """The tensor or an equal one, which passes for it on any tape that is recording the backward pass."""
        if (original := self._original()) is not None:
            return original
        with tf.init_scope(), record.stop_recording():
            tensor = self.available()
            tensor = tf.identity(_recomputed(self) if tensor is None else tensor)
        record.record_operation_backprop_only("Replayed", [tensor], [self], lambda upstream: [upstream])
        return tensor

    def available(self) -> Tensor | None:
        """The tensor, if no logged operation has to run for it."""
        whole, first = self, 0
        while (tensor := whole._at_hand()) is None and whole.slice:
            whole, start, _ = whole.slice
            first += start
        if self.slice and tensor is not None and whole is not self:
            return channels(tensor, first, self.slice[2])
        return tensor

    def holders(self) -> tuple[Segment, ...]:
        """The segments that make it and hold all of its uses."""
        return tuple(segment for segment in self.call.segments if self.last_use < segment.stop) if self.call else ()

    def is_worth_holding(self) -> bool:
        """Whether a gradient needs it, or a later segment starts from it."""
        passes_on = self.call is not None and len(self.holders()) < len(self.call.segments)
        return (self.is_needed or passes_on) and not self.slice

    def _at_hand(self) -> Tensor | None:
        return self._original() if self.replayed is None else self.replayed


class Log:
    """The operations of the segments that follow each other in one call."""

    def __init__(self) -> None:
        self.calls: list[weakref.ref[Call]] = []
        self.open: tuple[Segment, ...] = ()
        self._thread = threading.get_ident()
        self._made: dict[int, Value] = {}
        self._choices = Choices()

    def restart(self, is_replayed: bool) -> None:
        """End the outermost segment, and perhaps begin another one."""
        for segment in self.open:
            segment.stop = len(self.calls)
        self.open, self._made, self._choices = (Segment(len(self.calls)),) * is_replayed, {}, Choices()

    def value(self, tensor: Tensor) -> Value:
        """A tensor that no logged operation made is an input of the segment, and is kept."""
        if (value := self._made.get(tensor._id)) is None:
            value = _values.get(tensor._id) or Value(tensor, None)
            value.keep(tensor)
            self._made[tensor._id] = value
        return value

    def note_slice(self, part: Tensor, whole: Tensor, start: int) -> None:
        value, source = self.value(part), self.value(whole)
        if len(self.open) == 1:
            source.keep(whole)
        elif value.call is None:  # an enclosing replay needs the part to make the whole
            return
        value.kept, value.slice = None, (source, start, part.shape[-1])

    def nest(self, start: int, stop: int) -> None:
        """Add a segment after its operations have run."""
        new = Segment(start, stop)
        for call in filter(None, (reference() for reference in self.calls[start:stop])):
            call.segments = tuple(sorted((*call.segments, new), key=lambda each: (each.start, -each.stop)))

    def observe(self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if not tf.executing_eagerly():
            return list(outputs) if outputs else None  # a graph hands this to the next callback
        op_type, inputs = tf.compat.as_str(op_type), tf.nest.flatten(inputs)
        if threading.get_ident() != self._thread or not (self.open and outputs) or not operations.is_pure(op_type):
            return None  # the threads of a strategy's replicas share their callbacks
        if not all(isinstance(x, tf.Tensor) and x.dtype != tf.resource for x in inputs):
            return None
        if self._choices.is_made_by(op_type, inputs, outputs):
            return None
        position = len(self.calls)
        call = Call(
            position, op_type, attrs or (), context.context().device_name, [*map(self.value, inputs)], self.open
        )
        results = [Value(y, call) for y in outputs]
        self.calls.append(weakref.ref(call))
        for value in call.inputs:
            value.last_use = position
        for value in results:
            call.outputs.append(weakref.ref(value))
            self._made[value._id] = value
        # In forward mode, taking the entry off the tapes would also discard the results' tangents.
        if record.should_record_backprop(outputs) and not has_tangents(*outputs):
            _record_again(call, results, inputs, list(outputs))
        return None


def current_log() -> Log | None:
    """None outside all segments."""
    log = getattr(_thread, "log", None)
    return log if log and log.open else None


@contextlib.contextmanager
def segment() -> Iterator[Log]:
    with contextlib.ExitStack() as stack:
        if (log := getattr(_thread, "log", None)) is None:
            log = _thread.log = Log()
            op_callbacks.add_op_callback(log.observe)
            stack.callback(op_callbacks.remove_op_callback, log.observe)
            stack.callback(delattr, _thread, "log")
        around = log.open
        log.open += (Segment(len(log.calls)),)
        try:
            yield log
        finally:
            if around:
                log.open[-1].stop, log.open = len(log.calls), around
            else:
                log.restart(False)


def saved(tensors: Sequence[Tensor], log: Log) -> Callable[[], list[Tensor]]:
    values = [log.value(x) for x in tensors]
    for value in values:
        value.is_needed = True
    return lambda: [value.get() for value in values]


class _Tensors(Sequence[Tensor]):
    """An operation's inputs or outputs, of which only those that its gradient looks at are recomputed."""

    def __init__(self, values: list[Value]) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        return [value.get() for value in self._values[index]] if isinstance(index, slice) else self._values[index].get()


def _record_again(call: Call, results: list[Value], inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Replace the entry that the tapes have just made with one that holds no tensor."""
    unwatched = [number for number, x in enumerate(inputs) if not record.should_record_backprop([x])]
    for value in (*call.inputs, *results):
        value.is_needed = True

    def backward(*upstream: Tensor) -> Gradients:
        arguments = call.type, call.attrs, len(call.inputs), _Tensors(call.inputs), _Tensors(results)
        gradients = backprop._gradient_function(*arguments, upstream, tuple(unwatched), None)
        for value in results:
            value.replayed = None
        gradients = gradients if isinstance(gradients, list | tuple) else [gradients]
        return [None if number in unwatched else gradient for number, gradient in enumerate(gradients)]

    for y in outputs:
        pywrap_tfe.TFE_Py_TapeSetDeleteTrace(y._id)  # as if the tensor had died unused
    record.record_operation_backprop_only(call.type, outputs, inputs, backward)
    if len(outputs) > 1:
        # A tape forgets a result that dies unused, but a gradient of this gradient may still have to pass through it.
        call.anchor = tf.convert_to_tensor(0.0)
        record.record_operation_backprop_only("Anchor", [call.anchor], outputs, lambda _: None)


def _recomputed(target: Value) -> Tensor:
    """Run the operations that lead to `target`. The results that its own segments will need stay with their values."""
    tensors: dict[Value, Tensor] = {}
    calls: set[Call] = set()
    stack = [target]
    while stack:
        if (value := stack.pop()) in tensors or value.call in calls:
            continue
        if (tensor := value.available()) is not None:
            tensors[value] = tensor
        else:
            assert value.call
            calls.add(value.call)
            stack.extend(value.call.inputs)
    holders, uses = target.holders(), collections.Counter(value for call in calls for value in call.inputs)
    replay_count.add(holders[-1:])
    for call in sorted(calls, key=lambda call: call.position):
        for reference, tensor in zip(call.outputs, _run(call, [tensors[x] for x in call.inputs]), strict=True):
            if (result := reference()) is not None:
                own = result.holders()
                if own == holders[: len(own)] and result.is_worth_holding():
                    result.replayed = tensor
                if uses[result] or result is target:
                    tensors[result] = tensor
        uses.subtract(call.inputs)
        for value in call.inputs:
            if not uses[value]:
                tensors.pop(value, None)
    return tensors[target]


def _run(call: Call, inputs: list[Tensor]) -> list[Tensor]:
    pairs = zip(call.attrs[::2], call.attrs[1::2], strict=True)
    attrs = tuple(item for pair in pairs if pair[1] is not None for item in pair)  # None stands for the default
    with tf.device(call.device):
        return execute.quick_execute(call.type, len(call.outputs), inputs, attrs, context.context())
