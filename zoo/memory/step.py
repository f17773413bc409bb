"""A traced training step, which can be run and measured at will, and saved for a process that lacks the model."""

import dataclasses
import functools
import gc
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from zoo.backend import Tensor, allocator, bytes_of, devices, programs, state, tensors
from zoo.memory import machine
from zoo.units import check_count, format_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    batch_size: int
    peak_bytes: int  # the compiler's plan, or else the highest of the steps: the order of a graph's operations varies
    step_seconds: float | None  # their median; None if the step was only planned
    first_step_seconds: float | None  # with graph optimisation and XLA's compilation
    peak_resident_bytes: int  # of the whole process, over its life so far


@dataclasses.dataclass
class TracedStep:
    """Made by `trace_step`. Running it changes the model, as training does; `measure` and `preserved` undo that."""

    function: Any  # a traced function of the batch's flat tensors
    examples: Sequence[np.ndarray]  # a few rows of each of them, which are repeated to fill a batch
    variables: Sequence[Any]  # all that it uses
    resources: Sequence[Any]  # lookup tables and their like
    held_bytes: int  # what is held between steps: weights, optimizer state and constants
    batch_size: int | None  # None if it takes any
    xla: bool
    optimizer: str | None
    trace_seconds: float
    card: str | None = None  # that it is compiled for, which is not there
    is_whole: bool = False  # the examples are the batch as they stand. See `samples.is_whole`
    _first_seconds: dict[int, float] = dataclasses.field(default_factory=dict, init=False)

    def symbols(self, batch_size: int | None = None) -> list[keras.KerasTensor]:
        return [keras.KerasTensor((n, *rows.shape[1:]), tensors.dtype_of(rows)) for rows, n in self._rows(batch_size)]

    @devices.raising_memory_error()
    def batch(self, batch_size: int | None = None) -> list[Tensor]:
        """The argument of `run`, on the device."""
        return [tensors.repeated(rows, length) for rows, length in self._rows(batch_size)]

    @devices.raising_memory_error()
    def run(self, batch: Sequence[Tensor]) -> Any:
        """Take one step and wait for it. Without an optimizer, the result is the gradients of the weights."""
        start = time.perf_counter()
        result = self.function(*batch)
        allocator.wait()
        self._first_seconds.setdefault(self.batch_size or len(batch[0]), time.perf_counter() - start)
        return result

    def preserved(self) -> state.Snapshot:
        """A context after which weights, statistics and seeds are as they were."""
        return state.Snapshot(self.variables)

    @devices.raising_memory_error()
    def measure(
        self,
        batch_size: int | None = None,
        steps: int = 3,
        timed: bool = True,
        cold: bool = False,
        cap: int | None = None,
    ) -> Measurement:
        """Take `steps` steps in this process, after a first one that is not counted.

        The first step at each size also compiles, so its time is misleading. Without `timed` it is counted anyway,
        unless its peak would mislead too. With `cold` it is always counted, which suits steps that take minutes.

        Where the compiler's plan gives the peak, steps are taken only to be timed, and not if it is above `cap`.
        """
        check_count("steps", steps)
        size, start = self._size(batch_size), time.perf_counter()
        planned = programs.planned_bytes(self.function, self.symbols(size))
        compiling, peaks, seconds = time.perf_counter() - start, list[int](), list[float]()
        if planned is None or (timed and not self.card and planned <= (cap or planned)):
            if planned and planned - self.held_bytes > machine.free_memory():  # a host would kill the process
                raise MemoryError(f"The training step needs {format_bytes(planned)}, which is more than is free.")
            gc.collect()  # old tensors that were freed during a step would lower its measured peak
            with self.preserved(), allocator.metering(machine.free_host_memory() // 2) as rise:
                run = functools.partial(self.run, self.batch(size))
                # Optimising the graph takes memory once, and a GPU's trial of kernels takes it for each size.
                warms = not cold and (timed or devices.has_gpu() or not self._first_seconds)
                if warms and size not in self._first_seconds:
                    run()
                for _ in range(steps):
                    start = time.perf_counter()
                    peaks.append(rise(run))
                    seconds.append(time.perf_counter() - start)
        return Measurement(
            batch_size=size,
            peak_bytes=planned or max(peaks) + self.held_bytes + sum(map(bytes_of, self.symbols(size))),
            step_seconds=statistics.median(seconds) if seconds else None,
            first_step_seconds=compiling + self._first_seconds[size] if seconds else None,
            peak_resident_bytes=machine.peak_resident_bytes(),
        )

    def multiplications(self) -> float | None:
        """In the convolutions and matrix products that the compiler plans for a GPU. None without such a plan."""
        return programs.multiplications(self.function, self.symbols())

    def save(self, folder: Path) -> None:
        programs.save(folder, self.function, self.examples, self.variables, self.resources)
        names = ("held_bytes", "batch_size", "xla", "optimizer", "trace_seconds", "is_whole")
        (folder / "step.json").write_text(json.dumps({name: getattr(self, name) for name in names}))

    @classmethod
    def load(cls, folder: Path) -> "TracedStep":
        return cls(*programs.load(folder), **json.loads((folder / "step.json").read_text()))

    def _rows(self, batch_size: int | None) -> list[tuple[np.ndarray, int]]:
        """Each of the examples' arrays, with its length in a batch."""
        size = self._size(batch_size)
        return [(rows, len(rows) if self.is_whole else size) for rows in self.examples]

    def _size(self, batch_size: int | None) -> int:
        size = check_count("batch_size", self.batch_size if batch_size is None else batch_size)
        if self.batch_size not in (None, size):
            raise ValueError(f"This step was traced for batch {self.batch_size}. Trace it with batch_size=None.")
        return size
