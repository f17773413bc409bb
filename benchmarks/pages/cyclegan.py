"""CycleGAN's memory and time."""

import functools
from collections.abc import Iterator

import zoo
from benchmarks import race
from benchmarks.page import Part, Row, mib, page
from zoo.memory.child import measure_in_child
from zoo.memory.trace import trace_step


@page("cyclegan")
def step() -> Iterator[Part]:
    """A full CycleGAN step at 256×256, batch 1.

    Six passes through the generators and six through the discriminators, then Adam's update, in float32. The peak
    counts the weights and Adam's state, which take 324 MiB. The pools are in host memory, and are left out. Times are
    by the method of [DenseNet-BC-100](densenet-bc100.md). The plain model takes its passes in turns too.
    """
    shape = (256, 256, 3)

    def timed() -> list[Row]:
        gan = zoo.cyclegan(input_shape=shape)
        return race.run({f"checkpoint={policy}": zoo.checkpoint(gan, policy) for policy in (False, True)}, 1, "plain")

    yield "race", timed


@page("cyclegan-1024")
def large() -> Iterator[Part]:
    """A full CycleGAN step at 1024×1024, batch 1, under `checkpoint=True`.

    The step of [the smaller size](cyclegan.md), once, in a fresh process whose allocator has a hard cap of 6.5 GiB,
    which is what an 8 GB card leaves. The process's peak is its resident memory, with TensorFlow and the compiler.
    """

    def measure(xla: bool) -> list[Row]:
        step = trace_step(zoo.cyclegan(input_shape=(1024, 1024, 3), checkpoint=True), 1, xla=xla)
        row = {"Mode": "XLA" if xla else "graph", "Cap": "6.5GiB"}
        try:
            measured = measure_in_child(step, steps=1, cap=row["Cap"], cold=True)
        except MemoryError:
            return [{**row, "Peak, MiB": "out of memory"}]
        return [{**row, "Peak, MiB": mib(measured.peak_bytes), "Process, MiB": mib(measured.peak_resident_bytes)}]

    return ((name, functools.partial(measure, xla)) for name, xla in (("graph", False), ("xla", True)))
