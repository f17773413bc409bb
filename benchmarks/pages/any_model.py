"""`zoo.checkpoint` and `zoo.verify` on models that were not written for them."""

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import layers

import zoo
from benchmarks import stock
from benchmarks.page import Part, Row, mib, page
from zoo.recompute.step_spec import samples

APPLICATIONS = ("ResNet50", "DenseNet121", "EfficientNetB0", "MobileNetV2", "ConvNeXtTiny", "InceptionV3", "VGG16")


def stock_model(name: str, side: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    if name in APPLICATIONS:
        return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
    return stock.unet() if name == "U-Net" else stock.transformer()


@page("stock-models")
def stock_models() -> Iterator[Part]:
    """`zoo.checkpoint(model)` on stock Keras models.

    Untrained models on 128×128 images or 128 tokens, in float32 and graph mode; the last two are in
    `benchmarks/stock.py`. Memory is the peak of a forward and backward pass at batch 32, less the weights. It still
    holds the weights' gradients and kernels' scratch space, so the activations alone fall further. `zoo.verify` is at
    batch 2 in eager mode, and its figure is the relative error of all weight gradients.

    InceptionV3 is also shown at its own size. At 128×128 its unpadded convolutions leave the later blocks almost no
    positions, and what remains is mostly its stem and 91 MiB of gradients.
    """

    def measure(name: str, side: int = 128, batch_size: int = 32) -> list[Row]:
        plain = stock_model(name, side)
        model = zoo.checkpoint(plain)
        report = zoo.verify(model, samples.inputs_for(plain, 2), reference=plain, mode="eager")
        before, after = (
            each.peak_bytes - each.held_bytes for each in (zoo.profile(m, batch_size, steps=1) for m in (plain, model))
        )
        return [
            {
                "Model": name if side == 128 else f"{name} at {side}×{side}, batch {batch_size}",
                "Plain, MiB": mib(before),
                "True, MiB": mib(after),
                "Ratio": f"{after / before:.2f}",
                "verify": "passes" if report.ok else "FAILS",
                "Gradient error": f"{report.weight_gradients.error:.0e}",
            }
        ]

    for name in (*APPLICATIONS, "U-Net", "Transformer"):
        yield name, functools.partial(measure, name)
        if name == "InceptionV3":
            yield f"{name}-299", functools.partial(measure, name, 299, 16)


@page("subclassed")
def subclassed() -> Iterator[Part]:
    """A subclassed model against the same layers as a graph.

    Sixteen units of convolution, batch norm and ReLU, with 32 channels on 32×32 images at batch 32. The subclassed
    model's `call` loops over a flat list of them. The figures are peaks of a forward and backward pass in float32.
    """

    def measure(xla: bool) -> list[Row]:
        shape = (32, 32, 32)
        graph = keras.Sequential([keras.Input(shape)])
        for _ in range(16):
            for layer in (layers.Conv2D(32, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()):
                graph.add(layer)
        rows = []
        policies: list[bool | str] = [False, "speed", True, "memory"]
        for policy in policies:
            models = (zoo.checkpoint(plain, policy) for plain in (graph, stock.Flat(graph.layers)))
            peaks = [zoo.profile(model, 32, input_shape=shape, xla=xla, steps=1).peak_bytes for model in models]
            row = {"Mode": "XLA" if xla else "graph", "Policy": f"`{policy!r}`", "Graph, MiB": mib(peaks[0])}
            rows.append({**row, "Subclassed, MiB": mib(peaks[1]), "Ratio": f"{peaks[1] / peaks[0]:.2f}"})
        return rows

    return ((mode, functools.partial(measure, mode == "xla")) for mode in ("graph", "xla"))


@page("budgets")
def budgets() -> Iterator[Part]:
    """Budgets, from the least that works to the plain model's predicted peak.

    Whole training steps with Adam, in float32 and graph mode. The measured peak is that of the second step. The extra
    work is the planner's estimate, in forward passes.
    """
    models: dict[str, tuple[Callable[[], keras.Model], int]] = {
        "zoo.resnet50, 128×128": (lambda: zoo.resnet50(input_shape=(128, 128, 3)), 24),
        "zoo.densenet_cifar(40)": (lambda: zoo.densenet_cifar(40), 64),
        "stock transformer": (lambda: stock.transformer(width=64), 32),
    }

    def measure(name: str, build: Callable[[], keras.Model], batch_size: int) -> list[Row]:
        plain = build()
        plain.compile("adam", "mse")
        try:
            zoo.checkpoint(plain, zoo.Budget(1, batch_size))
        except zoo.BudgetError as refusal:
            least = refusal.smallest
        rows = []
        most = zoo.checkpoint(plain, zoo.Budget("1TiB", batch_size)).plan.peak_bytes
        for memory in np.geomspace(least, most, 5):
            model = zoo.checkpoint(plain, zoo.Budget(memory, batch_size))
            peak = zoo.profile(model, batch_size, steps=1).peak_bytes
            rows.append(
                {
                    "Model": f"{name}, batch {batch_size}",
                    "Budget, MiB": mib(memory),
                    "Predicted, MiB": mib(model.plan.peak_bytes),
                    "Measured, MiB": mib(peak),
                    "Error": f"{model.plan.peak_bytes / peak - 1:+.0%}",
                    "Inside": "yes" if peak <= memory else "NO",
                    "Extra work": f"{model.plan.extra_passes:.2f}",
                }
            )
        return rows

    return ((str(index), functools.partial(measure, name, *models[name])) for index, name in enumerate(models))
