"""Very large images and volumes, whole and in tiles."""

import functools
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import zoo
from benchmarks.gpu import export, plans
from benchmarks.gpu.subjects import SUBJECTS
from benchmarks.page import VERSIONS, Part, Row, mib, page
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


@page("large-images", data="a folder of microscopy images")
def large_images(data: Path) -> Iterator[Part]:
    """ResNet-50 on one image of 3000×4000.

    A real Adam step from the weights `timm/resnet50.a1_in1k`, in float32, each row in a fresh process whose allocator
    has a hard cap. Times are taken for the first two rows only, and include optimising the graph. The
    process's peak is its resident memory, with TensorFlow itself and the compiler. The image is a mosaic of a slide
    from OpenSlide's test data (Carnegie Mellon University, CC0) and CellProfiler's examples (BSD-3-Clause).
    """

    def measure(frozen: bool, policy: bool | str, tile: int | None, cap: str, xla: bool) -> list[Row]:
        model = zoo.resnet50(weights="imagenet", input_shape=(HEIGHT, WIDTH, 3), classes=4)
        model = zoo.checkpoint(zoo.blocks.freeze_norms(model) if frozen else model, policy)
        model = zoo.stream(model, tile) if tile else model
        sample = zoo.preprocessing("resnet50")(mosaic(data)[None]).numpy()
        step = trace_step(model, 1, sample=sample, optimizer="adam", loss="sparse_categorical_crossentropy", xla=xla)
        row = {
            "Mode": "XLA" if xla else "graph",
            "Batch norm": "frozen" if frozen else "training",
            "Policy": f"`{policy!r}`" + (f", streamed in tiles of {tile}" if tile else ""),
            "Cap": cap,
        }
        try:
            measured = measure_in_child(step, steps=1, cap=cap, cold=True)
        except MemoryError:
            return [{**row, "Peak, MiB": "out of memory"}]
        peaks = {"Peak, MiB": mib(measured.peak_bytes), "Process, MiB": mib(measured.peak_resident_bytes)}
        return [{**row, **peaks, "Step, s": f"{measured.step_seconds:.0f}" if policy is True and not xla else ""}]

    settings: dict[str, tuple[bool, bool | str, int | None, str, bool]] = {
        "streamed": (True, True, TILE, "2.5GiB", False),
        "true": (True, True, None, "12GiB", False),
        "memory": (False, "memory", None, "6.5GiB", False),
        "live": (False, "memory", 256, "3000MiB", False),
        "streamed-xla": (True, True, TILE, "6.5GiB", True),
        "memory-xla": (False, "memory", None, "12GiB", True),
    }
    return ((name, functools.partial(measure, *setting)) for name, setting in settings.items())


# For each network: its input, its tile, and the side at which a CPU times it.
_CASES = {
    "unet3d": ((128, 128, 128, 1), 32, 64),
    "unet2d": ((1024, 1024, 3), 256, 512),
    "generator": ((2048, 2048, 3), 256, 576),
    "resnet50": ((3000, 4000, 3), 256, 1024),
}


def _model(name: str, shape: tuple[int, ...], tile: int | None) -> keras.Model:
    model = zoo.checkpoint(SUBJECTS[name].ours(shape), "memory")
    return zoo.stream(model, tile) if tile else model


def _joined(parts: list[Row]) -> list[Row]:
    rows: dict[str, Row] = {}
    for part in parts:
        rows.setdefault(part["Network"], {}).update(part)
    return list(rows.values())


@page("tiles", finish=_joined)
def tiles() -> Iterator[Part]:
    """U-Nets and CycleGAN's generator in tiles.

    The networks are those of [the GPU's plans](gpu-plans.md) under `"memory"`, whole and under `zoo.stream`, with their
    norms live. The generator has one image of 2048×2048. **The MiB are a compiler's plan for an H100, not a run.**
    "Arithmetic" and "Written" are that plan's work in tiles against its work without.

    The last column is a real step on this CPU in graph mode, in tiles against whole. It is taken at batch 1 and a
    smaller side, with the same tile, after a first step. ResNet-50's memory is in [a run of its own](large-images.md).
    """

    def planned(name: str) -> list[Row]:
        (shape, tile, _), subject = _CASES[name], SUBJECTS[name]
        builds = (functools.partial(_model, name, shape, each) for each in (None, tile))
        found = [plans.of_step(export.exported(b, subject.batch_size, input_shape=shape), ["H100"]) for b in builds]
        whole, tiled = (each["plans"]["H100"] for each in found)
        row = {"Network": subject.title, "Tile": tile, "Whole, MiB": mib(whole["bytes"])}
        row["In tiles, MiB"] = mib(tiled["bytes"])
        for column, key in (("Arithmetic", "multiplications"), ("Written", "bytes_written")):
            row[column] = f"{tiled[key] / whole[key]:.2f}×"
        return [{**row, VERSIONS: f"the GPU compiler of JAX {found[0]['jax']}"}]

    def timed(name: str) -> list[Row]:
        (full, tile, side), subject = _CASES[name], SUBJECTS[name]
        shape = (*[side] * (len(full) - 1), full[-1])
        steps = (trace_step(_model(name, shape, each), 1) for each in (None, tile))
        whole, tiled = (step.measure(steps=1).step_seconds for step in steps)
        return [{"Network": subject.title, "Time on a CPU": f"{tiled / whole:.2f}× at side {side}"}]

    yield from ((name, functools.partial(planned, name)) for name in _CASES if name != "resnet50")
    yield from ((f"{name}-time", functools.partial(timed, name)) for name in _CASES)


@page("cyclegan-3072")
def cyclegan() -> Iterator[Part]:
    """A full CycleGAN step at 3072×3072, batch 1, in tiles.

    The step of [the smaller size](cyclegan.md) with Adam, under `zoo.stream(zoo.checkpoint(gan, "memory"), tile=256)`.
    **The figure is a compiler's plan, not a run.** All passes are compiled as one program.
    """

    def planned() -> list[Row]:
        step = export.exported(
            lambda: zoo.stream(zoo.cyclegan(input_shape=(3072, 3072, 3), checkpoint="memory"), 256), 1
        )
        found = plans.of_step(step, ["H100"])
        return [
            {"H100, MiB": mib(found["plans"]["H100"]["bytes"]), VERSIONS: f"the GPU compiler of JAX {found['jax']}"}
        ]

    yield "plan", planned
