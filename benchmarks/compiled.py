"""The memory that XLA sets aside for a step, which it fixes as it compiles. Nothing runs, so any batch is cheap."""

import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tensorflow as tf

from zoo.memory.step import TracedStep


def planned_peaks(trace: Callable[[], TracedStep], sizes: Sequence[int]) -> dict[int, int]:
    """By batch size. XLA reads its flags once, so `trace` runs in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_planned, trace, sizes).result()


def _planned(trace: Callable[[], TracedStep], sizes: Sequence[int]) -> dict[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder} --xla_dump_hlo_as_text"
        step, peaks = trace(), {}
        compiled = tf.function(lambda *batch: step.function(*batch), jit_compile=True, autograph=False)
        for size in sizes:
            compiled.experimental_get_compiler_ir(*step.batch(size))(stage="optimized_hlo")
            report = max(Path(folder).glob("*memory-usage-report.txt"), key=lambda path: path.stat().st_mtime)
            peaks[size] = int(re.findall(r"Total bytes\D*(\d+)", report.read_text())[0])
        return peaks
