"""Recurrent networks on long sequences, plainly and replayed through time, on either backend."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import keras
from keras import layers

import zoo
from benchmarks.pages import Row
from benchmarks.section import Part
from zoo.memory.trace import trace_step

_BATCH, _FEATURES, _WIDTH, _TIMED = 32, 8, 128, 5
_NETWORKS: dict[str, tuple[int, Callable[[], list[keras.Layer]]]] = {
    "LSTM": (10_000, lambda: [layers.LSTM(_WIDTH)]),
    "Two GRUs": (1_000, lambda: [layers.GRU(_WIDTH, return_sequences=True), layers.GRU(_WIDTH)]),
}


def parts(*xla: bool) -> Iterator[Part]:
    """One for each network and each of these settings of XLA."""
    return ((f"{name} {each}", functools.partial(_measure, name, each)) for name in _NETWORKS for each in xla)


def _measure(name: str, xla: bool) -> list[Row]:
    length, middle = _NETWORKS[name]
    plain = keras.Sequential([keras.Input((length, _FEATURES)), *middle(), layers.Dense(1)])
    plain.compile(keras.optimizers.SGD(1e-3), "mse", jit_compile=xla)
    steps = [trace_step(model, _BATCH) for model in (plain, zoo.checkpoint(plain))]
    batch, seconds = steps[0].batch(), [list[float](), list[float]()]
    before, after = (step.measure(steps=1).peak_bytes - _BATCH * length * _FEATURES * 4 for step in steps)
    for _ in range(_TIMED):
        for step, own in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step.run(batch)
            own.append(time.perf_counter() - start)
    plain_time, its_time = map(statistics.median, seconds)
    return [
        {
            "Model": name,
            "Steps": f"{length:,}",
            "XLA": "on" if xla else "off",
            "Plain peak": f"{before / 2**20:,.0f}",
            "Through time": f"{after / 2**20:,.0f}",
            "Share": f"{after / before:.1%}",
            "Plain step": f"{plain_time:.2f} s",
            "Time": f"{its_time / plain_time:.2f}×",
        }
    ]
