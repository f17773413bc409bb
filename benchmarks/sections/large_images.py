"""Very large images and volumes, whole and in tiles."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import zoo
from benchmarks.gpu import export, large_inputs, plans
from benchmarks.gpu.large_inputs import CASES
from benchmarks.gpu.subjects import SUBJECTS
from benchmarks.pages import Row
from benchmarks.section import VERSIONS, Part, mib, section
from training.data.images import finding, images
from training.data.images.contrast import Contrast
from zoo.memory.child import measure_in_child
from zoo.memory.trace import trace_step

HEIGHT, WIDTH = 3000, 4000
TILE = 768


def mosaic(folder: Path) -> np.ndarray:
    """The folder's largest images side by side at their own scale, repeated until they fill the frame."""
    parts = sorted(
        (images.read(path, Contrast(), "rgb").pixels for path in finding.find([folder])), key=lambda x: -x.size
    )[:3]
    columns = [np.concatenate([part] * -(-HEIGHT // len(part)))[:HEIGHT] for part in parts]
    row = np.concatenate(columns, axis=1)
    return np.concatenate([row] * -(-WIDTH // row.shape[1]), axis=1)[:, :WIDTH]


@section("large-images", data="a folder of microscopy images")
def large_images(data: Path) -> Iterator[Part]:
    """ResNet-50 on one image of 3000×4000.

    **These figures are a CPU's run.** Each row is one Adam step from the weights `timm/resnet50.a1_in1k`, in float32
    and graph mode, in a fresh process whose allocator has a hard cap. The process's peak is its resident memory, with
    TensorFlow itself. The image is a mosaic of a slide from OpenSlide's test data (Carnegie Mellon University, CC0) and
    CellProfiler's examples (BSD-3-Clause).

    A step can fail under a cap that is above its peak. The second stage's output and its gradient each need 732 MiB in
    one piece, and where the free memory lies depends on the order of the graph's operations, which varies. So the
    tightest cap is tried three times.
    """

    def measure(frozen: bool, policy: bool | str, tile: int | None, cap: str) -> list[Row]:
        model = zoo.resnet50(weights="imagenet", input_shape=(HEIGHT, WIDTH, 3), classes=4)
        model = zoo.checkpoint(zoo.blocks.freeze_norms(model) if frozen else model, policy)
        model = zoo.stream(model, tile) if tile else model
        sample = zoo.preprocessing("resnet50")(mosaic(data)[None]).numpy()
        step = trace_step(model, 1, sample=sample, optimizer="adam", loss="sparse_categorical_crossentropy")
        row = {
            "Batch norm": "frozen" if frozen else "live",
            "Policy": f"`{policy!r}`" + (f", streamed in tiles of {tile}" if tile else ""),
            "Cap": cap,
        }
        try:
            measured = measure_in_child(step, steps=1, cap=cap, cold=True)
        except MemoryError:
            return [{**row, "Peak, MiB": "out of memory"}]
        return [{**row, "Peak, MiB": mib(measured.peak_bytes), "Process, MiB": mib(measured.peak_resident_bytes)}]

    settings: dict[str, tuple[bool, bool | str, int | None, str]] = {
        "true": (True, True, None, "12GiB"),
        "streamed": (True, True, TILE, "2.5GiB"),
        "memory": (False, "memory", None, "6.5GiB"),
        "live-roomy": (False, "memory", 256, "3.5GiB"),
        **dict.fromkeys(("live", "live-2", "live-3"), (False, "memory", 256, "3000MiB")),
    }
    return ((name, functools.partial(measure, *setting)) for name, setting in settings.items())


def _joined(parts: list[Row]) -> list[Row]:
    rows: dict[str, Row] = {}
    for part in parts:
        rows.setdefault(part["Network"], {}).update(part)
    return list(rows.values())


@section("tiles", finish=_joined)
def tiles() -> Iterator[Part]:
    """On TensorFlow: U-Nets and CycleGAN's generator in tiles.

    The networks are those of [the H100's plans](peers.md) under `"memory"`, whole and under `zoo.stream`, with their
    norms live. The generator has one image of 2048×2048. **The MiB are a compiler's plan for an H100, not a run.**
    "Arithmetic" and "Written" are that plan's work in tiles against its work without.

    The last column is a real step on this CPU in graph mode, in tiles against whole. It is taken at batch 1 and a
    smaller side, with the same tile, after a first step.
    """

    def planned(name: str) -> list[Row]:
        batch_size, shape, tile, _ = CASES[name]
        builds = (functools.partial(large_inputs.model, name, shape, each) for each in (None, tile))
        found = [plans.of_step(export.exported(b, batch_size, input_shape=shape)) for b in builds]
        row = large_inputs.compared(name, *(each["plans"]["H100"] for each in found))
        return [{**row, VERSIONS: f"the GPU compiler of JAX {found[0]['jax']}"}]

    def timed(name: str) -> list[Row]:
        (_, full, tile, side), subject = CASES[name], SUBJECTS[name]
        shape = (*[side] * (len(full) - 1), full[-1])
        steps = (trace_step(large_inputs.model(name, shape, each), 1) for each in (None, tile))
        whole, tiled = (step.measure(steps=1).step_seconds for step in steps)
        assert whole and tiled
        return [{"Network": subject.title, "Time on a CPU": f"{tiled / whole:.2f}× at side {side}"}]

    yield from ((name, functools.partial(planned, name)) for name in CASES if name != "resnet50")
    yield from ((f"{name}-time", functools.partial(timed, name)) for name in CASES)
