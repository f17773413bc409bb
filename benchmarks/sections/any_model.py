"""`zoo.checkpoint` on models that were not written for it."""

import functools
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

import zoo
from benchmarks import backbones, stock
from benchmarks.pages import Row
from benchmarks.section import VERSIONS, Part, mib, section
from zoo.backend import tensors
from zoo.memory import trace_step
from zoo.step import samples

APPLICATIONS = (
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2", "InceptionV3"),
    *("MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50", "ResNet50V2", "VGG16", "Xception"),
)
EXACT = 1e-4  # the relative error of the gradients up to which they count as the plain ones


class Saving(NamedTuple):
    """Of `True` against the plain model. The peaks are in bytes, and have the weights in them."""

    plain: int
    checkpointed: int
    weights: int
    gradient_error: float


def saving(plain: keras.Model, sample: Any, batch_size: int) -> Saving:
    peaks, gradients = [], []
    for model in (plain, zoo.checkpoint(plain)):
        step = trace_step(model, batch_size, sample=sample, update=False)
        peaks.append(step.measure(steps=1, cold=True).peak_bytes)  # the first step also makes the graph's constants
        with step.preserved():
            found = [np.ravel(tensors.dense(each)) for each in step.run(step.batch()) if each is not None]
        gradients.append(np.concatenate(found))
        del found
    error = np.linalg.norm(gradients[1] - gradients[0]) / np.linalg.norm(gradients[0])
    return Saving(peaks[0], peaks[1], step.held_bytes, float(error))


def _application(name: str) -> tuple[keras.Model, Any]:
    model = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(128, 128, 3))
    return model, 255 * np.random.default_rng(0).random((4, 128, 128, 3))


def _units(is_subclassed: bool) -> tuple[keras.Model, Any]:
    model = keras.Sequential([keras.Input((32, 32, 32))])
    for _ in range(16):
        for layer in (layers.Conv2D(32, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()):
            model.add(layer)
    return stock.Flat(model.layers) if is_subclassed else model, np.random.default_rng(0).random((4, 32, 32, 32))


def _rows(name: str, build: Callable[[], tuple[keras.Model, Any]]) -> list[Row]:
    keras.utils.set_random_seed(0)
    plain, sample = build()
    found = saving(plain, sample, backbones.BATCH_SIZE)
    before, after = found.plain - found.weights, found.checkpointed - found.weights
    row = {"Model": name, "Plain, MiB": mib(before), "`True`, MiB": mib(after), "Left": f"{after / before:.0%}"}
    row |= {"Exact": "yes", "Error": f"{found.gradient_error:.0e}"}
    if found.gradient_error >= EXACT:
        report = zoo.verify(zoo.checkpoint(plain), samples.as_arrays(sample, "sample"))
        row["Exact"], wide = "yes" if report.ok else "NO", report.weight_gradients.float64_error
        row["Error"] += "" if wide is None else f", and {wide:.0e} in float64"
    return [row]


def backbone_rows(name: str) -> list[Row]:
    [row] = _rows(name, functools.partial(backbones.backbone, name))
    return [{**row, VERSIONS: f"KerasHub {version('keras-hub')}"}]


@section("any-model")
def any_model() -> Iterator[Part]:
    """On TensorFlow: `zoo.checkpoint(model)` on published models.

    Each figure is the peak of the first forward and backward pass, at batch 16 in float32 and graph mode, less the
    weights. It still holds the weights' gradients and kernels' scratch space, so the activations alone fall further.
    The weights are random. "Exact" says that all their gradients, as one vector, differ from the plain model's by less
    than 1e-4. Rounding can take them further apart, and then it is the verdict of `zoo.verify`, which repeats both
    passes in float64.

    There is one model for each family of `keras.applications`, without its classifier and on 128×128 images. KerasHub's
    backbones are twelve thin blocks deep, as `benchmarks/backbones.py` says, and need the extra `hub`. The last two
    rows are the same sixteen units of convolution, batch norm and ReLU, as a graph and in a subclassed model.
    """

    parts = {name: functools.partial(_rows, name, functools.partial(_application, name)) for name in APPLICATIONS}
    parts |= {name: functools.partial(backbone_rows, name) for name in backbones.BACKBONES}
    for name in ("Sequential", "Subclassed"):
        parts[name] = functools.partial(_rows, name, functools.partial(_units, name == "Subclassed"))
    return iter(parts.items())
