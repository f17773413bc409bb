"""DenseNet's memory and time."""

import functools
from collections.abc import Iterator

import keras

import zoo
from benchmarks import stock
from benchmarks.page import Part, Row, mib, page
from benchmarks.race import against_stock
from zoo.memory.trace import trace_step


@page("densenet-bc100")
def bc100() -> Iterator[Part]:
    """DenseNet-BC-100 at batch 64.

    One forward and backward pass on 32×32 images in float32, against the same network from stock Keras layers. The peak
    is the allocator's, with weights and gradients. The models take turns for three rounds, or one under XLA. The peak
    is the highest of them, and the ratio their median, with its range.

    Part of the gain in time on a CPU comes from the zoo's [kernels](../docs/models.md#kernels), which every policy has.
    What recomputation itself costs is the difference from `checkpoint=False`.
    """

    def race(xla: bool) -> list[Row]:
        return against_stock(stock.densenet_cifar(), zoo.densenet_cifar(), [False, True], 64, xla)

    return ((mode, functools.partial(race, mode == "xla")) for mode in ("graph", "xla"))


@page("densenet-depth")
def depth() -> Iterator[Part]:
    """DenseNet-BC against its depth.

    `checkpoint=True` at batch 4, in graph mode. Activations are the peak less the weights and their gradients, which
    grow with the square of the depth in any DenseNet. A constant figure for each layer means linear growth.
    """

    def measure(layers: int) -> list[Row]:
        step = trace_step(zoo.densenet_cifar(layers, checkpoint=True), 4)
        peak = step.measure(steps=1).peak_bytes
        activations = peak - step.held_bytes - sum(4 * y.shape.num_elements() for y in step.function.outputs)
        return [
            {
                "Depth": layers,
                "Peak, MiB": mib(peak),
                "Activations, MiB": mib(activations),
                "For each layer, MiB": f"{activations / layers / 2**20:.2f}",
                "Tracing, s": f"{step.trace_seconds:.1f}",
                "For each layer, ms": f"{1000 * step.trace_seconds / layers:.0f}",
            }
        ]

    trace_step(zoo.densenet_cifar(10, checkpoint=True), 4)  # the first trace of a process also imports modules
    return ((str(layers), functools.partial(measure, layers)) for layers in (100, 1000))


@page("densenet121-per-image")
def per_image() -> Iterator[Part]:
    """DenseNet-121 on 32×32: memory for each added image.

    The growth of the peak of a forward and backward pass from batch 256 to batch 512, in float32 and graph mode.
    """

    def measure(name: str, model: keras.Model) -> list[Row]:
        step = trace_step(model, None)
        small, large = (step.measure(size, steps=1, timed=False).peak_bytes for size in (256, 512))
        each = f"{(large - small) / 256 / 2**20:.2f}"
        return [{"Model": name, "Peak at 256, MiB": mib(small), "At 512, MiB": mib(large), "For each image, MiB": each}]

    shape = (32, 32, 3)
    yield (
        "stock",
        lambda: measure("stock Keras", keras.applications.DenseNet121(weights=None, input_shape=shape, classes=10)),
    )
    yield "true", lambda: measure("checkpoint=True", zoo.densenet121(input_shape=shape, classes=10, checkpoint=True))
