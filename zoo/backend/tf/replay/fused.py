"""cuDNN's kernel for a whole LSTM or GRU, run on stretches of the sequence.

Its forward pass fills a buffer for all the steps that it is given. So unlike a loop, it cannot be divided afterwards.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from zoo.backend import replay_count
from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, costs
from zoo.plan import loops
from zoo.plan.trace import Loop

TYPE = "CudnnRNNV3"
_TENSORS = ("input", "input_h", "input_c", "params")
_length_for = contextvars.ContextVar[Callable[[Loop], int | None]]("length_for", default=lambda _: None)


def described(x: Tensor, state: Tensor, weights: Tensor, mode: str, time_major: bool) -> Loop:
    steps = x.shape[0 if time_major else 1]
    return loops.of_fused_kernel(steps, costs.value_of(state), costs.value_of(weights), is_lstm=mode == "lstm")


@contextlib.contextmanager
def dividing(length_for: Callable[[Loop], int | None]) -> Iterator[None]:
    """A context in which each call of the kernel runs in stretches of the length that this gives, if any."""
    _intercept()
    token = _length_for.set(length_for)
    try:
        yield
    finally:
        _length_for.reset(token)


@functools.cache
def _intercept() -> None:
    """Outside `dividing`, the kernel is called as before."""
    kernel = tf.raw_ops.CudnnRNNV3

    @functools.wraps(kernel)
    def call(**given: Any) -> Any:
        options: dict[str, Any] = {"rnn_mode": "lstm", "time_major": True} | given
        is_as_in_keras = options.keys() - {"is_training"} == {*_TENSORS, "sequence_lengths", "rnn_mode", "time_major"}
        if is_as_in_keras and autodiff.is_tracing():
            x, h, _, weights = (tf.convert_to_tensor(options[name]) for name in _TENSORS)
            loop = described(x, h, weights, options["rnn_mode"], options["time_major"])
            if autodiff.is_watched(x, h, weights) and (length := _length_for.get()(loop)):
                return _Stretches(kernel, options, length).run()
        return kernel(**given)

    tf.raw_ops.CudnnRNNV3 = call


class _Stretches:
    def __init__(self, kernel: Callable[..., Any], options: dict[str, Any], length: int) -> None:
        self._kernel, self._options, self._length = kernel, options, length
        names = ["input_h", "input_c"] if options["rnn_mode"] == "lstm" else ["input_h"]
        self._names, self._axis = names, 0 if options["time_major"] else 1

    def run(self) -> tuple[Tensor | None, ...]:
        """The kernel's results, without the buffers for its own gradient."""
        given = [tf.convert_to_tensor(self._options[name]) for name in ("input", "params", *self._names)]
        with autodiff.unrecorded(given) as inputs:
            x, weights, *first = inputs
            count = (tf.shape(x)[self._axis] + self._length - 1) // self._length

            def stretch(index: Tensor, outputs: Any, starts: Any, state: list[Tensor]) -> tuple[Any, ...]:
                y, *after = self._stretch(index, self._part(x, index), weights, *state)
                return index + 1, outputs.write(index, self._swapped(y)), starts.write(index, tf.stack(state)), after

            start = (0, _pieces(x, count), _pieces(x, count), first)
            _, outputs, starts, last = tf.while_loop(lambda at, *_: at < count, stretch, start, parallel_iterations=1)
            y = self._joined(outputs, x.shape[:2].concatenate(first[0].shape[2:]))
            last = [tf.identity(each) for each in last]  # so that no gradient reaches that loop, whoever records it
        record.record_operation(TYPE, [y, *last], inputs, functools.partial(self._backward, inputs, count, starts))
        return y, last[0], last[-1], None, None

    def _backward(self, inputs: list[Tensor], count: Tensor, starts: Any, dy: Tensor, *later: Tensor) -> Gradients:
        replay_count.add(replay_count.Loop())
        x, weights, *first = inputs

        def stretch(left: Tensor, dx: Any, total: Tensor, upstream: list[Tensor]) -> tuple[Any, ...]:
            index = left - 1
            state = _like(tf.unstack(starts.read(index), len(first)), first)
            sources = [self._part(x, index), autodiff.copy(weights), *state]
            run = functools.partial(self._stretch, index)
            of_part, of_weights, *earlier = autodiff.vjp(run, sources, [self._part(dy, index), *upstream])
            [total] = _like([total + of_weights], [weights])
            return index, dx.write(index, self._swapped(of_part)), total, _like(earlier, first)

        with tf.name_scope("gradient_tape"):
            dy = tf.convert_to_tensor(dy)
            start = (
                count,
                _pieces(x, count),
                tf.zeros_like(weights),
                _like([*map(tf.convert_to_tensor, later)], first),
            )
            _, dx, total, earliest = tf.while_loop(lambda left, *_: left > 0, stretch, start, parallel_iterations=1)
            return [self._joined(dx, x.shape), total, *earliest]

    def _stretch(self, index: Tensor, part: Tensor, weights: Tensor, *state: Tensor) -> list[Tensor]:
        """The kernel takes no empty sequence. One that has ended runs for a step, whose results are not used."""
        left = self._options["sequence_lengths"] - index * self._length
        lengths = tf.clip_by_value(left, 1, tf.shape(part)[self._axis])
        own = {"input": part, "params": weights, "sequence_lengths": lengths} | dict(
            zip(self._names, state, strict=True)
        )
        y, *after = self._kernel(**self._options | own)[: 1 + len(state)]
        goes_on = self._swapped(left[None, :, None] > 0)
        after = _like([tf.where(goes_on, new, old) for new, old in zip(after, state, strict=True)], state)
        return [tf.where(goes_on, y, tf.zeros((), y.dtype)), *after]

    def _part(self, x: Tensor, index: Tensor) -> Tensor:
        steps = slice(index * self._length, (index + 1) * self._length)
        return x[:, steps] if self._axis else x[steps]

    def _swapped(self, x: Tensor) -> Tensor:
        """Between the caller's order of axes and that with time first."""
        return tf.transpose(x, (1, 0, 2)) if self._axis else x

    def _joined(self, pieces: Any, shape: tf.TensorShape) -> Tensor:
        return tf.ensure_shape(self._swapped(pieces.concat()), shape)


def _pieces(like: Tensor, count: Tensor) -> Any:
    return tf.TensorArray(like.dtype, count, infer_shape=False)


def _like(tensors: Any, others: Any) -> list[Tensor]:
    """A loop's variables may not forget their sizes."""
    return [tf.ensure_shape(x, other.shape) for x, other in zip(tensors, others, strict=True)]
