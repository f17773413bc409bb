"""CycleGAN at high resolution."""

import functools
from collections.abc import Iterator
from typing import Any

import zoo
from benchmarks.gpu import export, plans
from benchmarks.page import VERSIONS, Part, Row, mib, page
from zoo.memory.child import measure_in_child
from zoo.memory.trace import trace_step

TILE = 256


def _gan(side: int) -> Any:
    return zoo.stream(zoo.cyclegan(input_shape=(side, side, 3), checkpoint="memory"), TILE)


def _described(side: int, kind: str) -> Row:
    return {"Size": f"{side}×{side}", "Policy": f"`'memory'`, in tiles of {TILE}", "Is": kind}


@page("cyclegan")
def cyclegan() -> Iterator[Part]:
    """A whole CycleGAN step at high resolution.

    Six passes through the generators and six through the discriminators, then Adam's update, at batch 1 in float32. The
    pools of earlier translations are in host memory, and are left out.

    A CPU's run is one step in graph mode, in a fresh process whose allocator has a hard cap of 6.5 GiB, which is what
    an 8 GB card leaves. A larger size is not run, because its step would take hours on a few cores. The process's peak
    is its resident memory, with TensorFlow itself. The H100's figure is **a compiler's plan, not a run**, with all
    passes compiled as one program.
    """

    def run(side: int, cap: str) -> list[Row]:
        row = _described(side, f"a CPU's run in {cap}")
        try:
            measured = measure_in_child(trace_step(_gan(side), 1), steps=1, cap=cap, cold=True)
        except MemoryError:
            return [{**row, "Peak, MiB": "out of memory"}]
        return [{**row, "Peak, MiB": mib(measured.peak_bytes), "Process, MiB": mib(measured.peak_resident_bytes)}]

    def planned(side: int) -> list[Row]:
        found = plans.of_step(export.exported(lambda: _gan(side), 1), ["H100"])
        row = {
            **_described(side, "the plan for an H100"),
            "Peak, MiB": mib(found["plans"]["H100"]["bytes"]),
        }
        return [{**row, VERSIONS: f"the GPU compiler of JAX {found['jax']}"}]

    yield "2048", functools.partial(run, 2048, "6.5GiB")
    yield "plan", functools.partial(planned, 3072)
