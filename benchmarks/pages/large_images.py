"""ResNet-50 on one image of 3000×4000."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import zoo
from benchmarks.page import Part, Row, mib, page
from training.data.images import images
from training.data.images.contrast import Contrast
from zoo.memory.child import measure_in_child
from zoo.memory.trace import trace_step

HEIGHT, WIDTH = 3000, 4000
TILE = 768


def mosaic(folder: Path) -> np.ndarray:
    """The folder's largest images side by side at their own scale, repeated until they fill the frame."""
    parts = sorted((images.read(path, Contrast()).pixels for path in images.find([folder])), key=lambda x: -x.size)[:3]
    columns = [np.concatenate([part] * -(-HEIGHT // len(part)))[:HEIGHT] for part in parts]
    row = np.concatenate(columns, axis=1)
    return np.concatenate([row] * -(-WIDTH // row.shape[1]), axis=1)[:, :WIDTH]


@page("large-images", data="a folder of microscopy images")
def large_images(data: Path) -> Iterator[Part]:
    """ResNet-50 on one image of 3000×4000.

    A real Adam step from the weights `timm/resnet50.a1_in1k`, in float32, each row in a fresh process whose allocator
    has a hard cap. Times are taken in graph mode only, and include optimising the graph. The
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
        return [{**row, **peaks, "Step, s": f"{measured.step_seconds:.0f}" if not xla else ""}]

    settings: dict[str, tuple[bool, bool | str, int | None, str, bool]] = {
        "streamed": (True, True, TILE, "2.5GiB", False),
        "true": (True, True, None, "12GiB", False),
        "memory": (False, "memory", None, "6.5GiB", False),
        "live": (False, "memory", 256, "3000MiB", False),
        "streamed-xla": (True, True, TILE, "6.5GiB", True),
        "memory-xla": (False, "memory", None, "12GiB", True),
    }
    return ((name, functools.partial(measure, *setting)) for name, setting in settings.items())
