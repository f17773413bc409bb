"""The guide's picture: the allocator's bytes over the time of one step."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from matplotlib.figure import Figure
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import zoo
from benchmarks.pages import Row
from benchmarks.section import Part, section
from zoo.memory.machine import Machine
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step

COLOURS: dict[bool | str, str] = {False: "0.5", "speed": "C1", True: "C0", "memory": "C2"}


def _allocated(step: TracedStep) -> np.ndarray:
    """Rows of seconds and MiB, from the allocator's events in TensorFlow's profiler."""
    step.run(batch := step.batch())
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            step.run(batch)
        space = xplane_pb2.XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    events = sorted(
        (line.timestamp_ns / 1e9 + event.offset_ps / 1e12, (stat.int64_value or stat.uint64_value) / 2**20)
        for plane in space.planes
        for line in plane.lines
        for event in line.events
        for stat in event.stats
        if plane.stat_metadata[stat.metadata_id].name == "bytes_allocated"
    )
    return np.subtract(events, events[0])


@section("memory-over-time")
def memory_over_time() -> Iterator[Part]:
    """Memory over the time of a step.

    **This is a CPU's run.** It is one forward and backward pass of the network of [the guide](../docs/guide.md), at
    batch 32 in float32. Each line is what the allocator holds beyond the weights and the batch. The short spikes are
    the scratch space of the CPU's convolutions.

    ![Memory over the time of one step, under each policy](memory-over-time.png)
    """

    def measure() -> list[Row]:
        plain = keras.Sequential([keras.Input((64, 64, 16))])
        for _ in range(24):
            for layer in (layers.Conv2D(16, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()):
                plain.add(layer)
        figure, rows = Figure(figsize=(8, 3.6), dpi=110, layout="constrained"), list[Row]()
        axes = figure.add_subplot(xlabel="seconds", ylabel="MiB")
        for policy, colour in COLOURS.items():
            seconds, sizes = _allocated(trace_step(zoo.checkpoint(plain, policy), 32)).T
            axes.step(seconds, sizes, colour, where="post", linewidth=0.8, label=repr(policy))
            rows.append({"Policy": f"`{policy!r}`", "Peak, MiB": f"{sizes.max():.0f}", "Seconds": f"{seconds[-1]:.1f}"})
        axes.set_title(f"One training step, run on a {Machine.current().device}", size=10)
        axes.legend(title="policy")
        figure.savefig(Path("results", "memory-over-time.png"))
        return rows

    yield "all", measure
