"""Several policies on one model, each measured from the same weights, seeds and batch."""

import contextlib
import dataclasses
import gc
from typing import Any

import keras
import numpy as np

from zoo.backend import bytes_of, devices, tensors
from zoo.memory.difference import Arrays, difference
from zoo.memory.search import MARGIN, probe
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step
from zoo.step.spec import StepSpec
from zoo.views.model import with_policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One policy's forward and backward pass. If that ran out of memory, only the prediction is given."""

    peak_bytes: int | None = None
    step_seconds: float | None = None
    trace_seconds: float | None = None
    gradient_error: float | None = None  # relative to the plain gradients, if those fitted
    max_batch_size: int | None = None  # predicted, with room for Adam's state


class Comparison:
    """Measures a model in this process, with one trace for each policy. Measure False first.

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
    >>> comparison = Comparison(model, batch_size=16)
    >>> [comparison.measure(policy).gradient_error < 1e-5 for policy in (False, True)]
    [True, True]
    """

    def __init__(self, model: keras.Model, batch_size: int, spec: StepSpec | None = None) -> None:
        self._model, self._batch_size, self._spec = model, batch_size, spec
        self._plain: Arrays | None = None

    def measure(self, policy: Any, memory: int | None = None, steps: int = 2) -> Row:
        """With `memory`, other batch sizes are probed too, to predict the largest that fits in it."""
        gc.collect()  # the last policy's graph
        model = with_policy(self._model, policy)
        step = trace_step(model, None, self._spec, update=False)
        try:
            gradients = None if step.card else self._gradients(step)
            measured = step.measure(self._batch_size, steps)
        except MemoryError:
            return Row(max_batch_size=self._largest(step, memory, {}))
        if policy is False:
            self._plain = gradients
        error = None if gradients is None or self._plain is None else difference(gradients, self._plain).error
        return Row(
            peak_bytes=measured.peak_bytes,
            step_seconds=measured.step_seconds,
            trace_seconds=step.trace_seconds,
            gradient_error=error,
            max_batch_size=self._largest(step, memory, {self._batch_size: measured.peak_bytes}),
        )

    def _gradients(self, step: TracedStep) -> Arrays:
        """On half the batch: XLA compiles once for each size, and the timed step is to keep TensorFloat-32."""
        with step.preserved(), devices.full_float32():
            gradients = step.run(step.batch(max(self._batch_size // 2, 1)))
        return {str(i): None if g is None else np.asarray(tensors.dense(g)) for i, g in enumerate(gradients)}

    def _largest(self, step: TracedStep, memory: int | None, known: dict[int, int]) -> int | None:
        if memory is None:
            return None
        memory -= round(2 * sum(map(bytes_of, self._model.trainable_weights)) / (1 - MARGIN))  # Adam's moments

        def peak_of(size: int) -> int:
            return step.measure(size, steps=1, timed=False).peak_bytes

        with contextlib.suppress(MemoryError):
            return probe(peak_of, memory, known).largest_batch(memory)
        return None
