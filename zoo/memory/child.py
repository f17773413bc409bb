"""Measuring a step on the CPU of a fresh process, whose allocator keeps statistics and can be capped.

The parent saves the step and asks for measurements, one line of JSON each way.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from zoo.backend import allocator, devices, programs
from zoo.memory import machine
from zoo.memory.step import Measurement, TracedStep
from zoo.units import format_bytes, parse_bytes

Measure = Callable[..., Measurement]  # `TracedStep.measure`, wherever it runs

_KILLED = -getattr(signal, "SIGKILL", 9)
_REFUSED = "ran out of memory trying to allocate"  # the allocator's warning, after which oneDNN crashes


def measure_in_child(
    step: TracedStep, batch_size: int | None = None, steps: int = 3, cap: int | str | None = None, cold: bool = False
) -> Measurement:
    """`step.measure` in a fresh process. Raises MemoryError if it needs more than `cap`, or than the machine has.

    On JAX it stays in this one, since the compiler's plan says what it needs.

    >>> import keras
    >>> from zoo.memory.trace import trace_step
    >>> step = trace_step(keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)]), 32, optimizer="adam")
    >>> measure_in_child(step, cap="64MiB").peak_bytes < 2**20
    True
    """
    cap = None if cap is None else parse_bytes(cap)
    if cap and cap > (free := machine.free_host_memory()):  # the system would kill the process before it got there
        raise ValueError(f"Cannot try {format_bytes(cap)} on this machine, which has {format_bytes(free)} to spare.")
    if not programs.HAVE_PLANS:
        with saved(step) as folder, started(folder, cap) as measure:
            return measure(batch_size, steps, True, cold)
    if (found := step.measure(batch_size, steps, True, cold, cap)).peak_bytes > (cap or found.peak_bytes):
        raise MemoryError(f"The training step needs {format_bytes(found.peak_bytes)}.")
    return found


@contextlib.contextmanager
def saved(step: TracedStep) -> Iterator[Path]:
    """A temporary folder with the step in it."""
    if programs.calls_python(step.function):
        raise ValueError(
            "The step calls Python through tf.py_function or tf.numpy_function, so it cannot run in another process. "
            f"Set {allocator.METER_VARIABLE}=true before importing TensorFlow, and zoo.profile measures it in this one."
        )
    with tempfile.TemporaryDirectory(prefix="zoo-step-") as folder:
        step.save(Path(folder))
        yield Path(folder)


@contextlib.contextmanager
def started(folder: Path, cap: int | None = None) -> Iterator[Measure]:
    """A process that measures the step in `folder` until the context ends. By default it may use all that is free."""
    cap, is_tight = cap or machine.free_host_memory(), cap is not None
    environment = {name: value for name, value in os.environ.items() if name != allocator.CAP_VARIABLE}
    environment |= {allocator.METER_VARIABLE: "true", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment["TF_CPP_MIN_LOG_LEVEL"] = "1"
    script = f"import {__name__} as child; child.serve()"
    command = [sys.executable, "-P", "-c", script, *map(str, (folder, cap, is_tight, *programs.threads()))]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=log, bufsize=0) as process,
    ):

        def measure(batch_size: int | None, steps: int, timed: bool, cold: bool = False) -> Measurement:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):  # it has ended, and its answer or its log says why
                process.stdin.write(json.dumps([batch_size, steps, timed, cold], default=int).encode() + b"\n")
            line = process.stdout.readline()
            if not line and process.wait() != _KILLED:
                log.seek(0)
                if _REFUSED not in (said := log.read().decode(errors="replace")):
                    raise RuntimeError(f"The measuring process ended with status {process.returncode}:\n{said[-2000:]}")
            if not line or (answer := json.loads(line)) is None:
                raise MemoryError(f"The training step ran out of memory in {format_bytes(cap)}.")
            return Measurement(**answer)

        try:
            yield measure
        finally:
            process.kill()


def serve() -> None:
    """The child's side. It answers null, and ends, when it runs out of memory."""
    folder, cap, is_tight, inter_op, intra_op = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # or the parent would read what the model prints as an answer
    programs.use_cpu(int(inter_op), int(intra_op))
    try:
        with devices.raising_memory_error():
            allocator.set_cap(int(cap))
            if is_tight == "True":
                allocator.claim_whole_cap()
            step = TracedStep.load(Path(folder))
        for request in sys.stdin:
            print(json.dumps(dataclasses.asdict(step.measure(*json.loads(request)))), file=answers, flush=True)
    except MemoryError:
        print("null", file=answers, flush=True)
