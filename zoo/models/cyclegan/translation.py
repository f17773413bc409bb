"""`zoo.translate`: a generator on one image of any size, in little device memory.

Translating tiles one by one gives seams and shifts of colour, because instance norm takes its moments over all that it
sees. So the image goes through one norm at a time: a pass over strips of rows takes that norm's moments for the whole
image, and later strips use them. Tensors of low resolution wait in host memory. The large ones near either end are
cheap to compute, and are computed again whenever their rows are needed.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from zoo.blocks.instance import CropLike, InstanceNorm, ReflectionPadding
from zoo.blocks.layers import UpConv
from zoo.engine.graph import Node, graph_of
from zoo.models.cyclegan.networks import SMALLEST_IMAGE

STRIP_PIXELS = 2**19
_POINTWISE = (layers.ReLU, layers.Activation, layers.Add, layers.Dropout)


def translate(generator: keras.Model, image: Any, strip_pixels: int = STRIP_PIXELS) -> np.ndarray:
    """What a `cyclegan_generator` makes of a whole image, (height, width, channels) in [-1, 1].

    The device sees about `strip_pixels` of it at a time. The result does not depend on that, beyond rounding.

    >>> from zoo import cyclegan_generator
    >>> translate(cyclegan_generator(filters=4, depth=1), np.zeros((3, 50, 3))).shape
    (3, 50, 3)
    """
    image = np.asarray(image)
    if image.ndim != 3 or image.dtype.kind != "f" or not image.size:
        raise ValueError(f"Expected one image as floats from -1 to 1, not {image.dtype} of shape {image.shape}.")
    height, width, _ = image.shape
    margins = [(0, max(SMALLEST_IMAGE - side, 0)) for side in (height, width)]
    whole = np.pad(image.astype("float32", copy=False), [*margins, (0, 0)], "edge")[None]
    if height * width <= strip_pixels and generator.input_shape[1:3] == (None, None):
        return ops.convert_to_numpy(generator(whole, training=False))[0, :height, :width]

    graph, strips = graph_of(generator), -(-height * width // strip_pixels)
    tensors = {graph.inputs[0]: _Rows(whole.shape, lambda start, stop: whole[:, start:stop], strips)}
    for index, node in enumerate(graph.nodes):
        inputs = [tensors[tensor] for tensor in node.inputs]
        if isinstance(node.operation, InstanceNorm) and inputs[0].shape[1] < whole.shape[1] / 2:
            inputs = [inputs[0].stored()]
        result = _applied(node, inputs)
        tensors[node.outputs[0]] = result.stored() if isinstance(node.operation, layers.Add) else result
        tensors = {tensor: rows for tensor, rows in tensors.items() if graph.last_use.get(tensor, -1) > index}
    return tensors[graph.outputs[0]].collected()[0, :height, :width]


def host_bytes(generator: keras.Model, pixels: int) -> int:
    """About the most that `translate` holds for an image: a residual block's tensors, the input and the output."""
    return pixels * 4 * (4 * generator.get_layer("block1_out").output.shape[-1] // 16 + 9)


class _Rows:
    """A tensor of (1, height, width, channels), of which `get(start, stop)` gives some rows."""

    def __init__(self, shape: tuple[int, ...], get: Callable[[int, int], Any], strips: int) -> None:
        self.shape, self.get, self.strips = shape, get, strips

    def in_strips(self) -> Iterator[tuple[int, Any]]:
        step = -(-self.shape[1] // self.strips)
        return ((start, self.get(start, min(start + step, self.shape[1]))) for start in range(0, self.shape[1], step))

    def collected(self) -> np.ndarray:
        array = np.empty(self.shape, "float32")
        for start, strip in self.in_strips():
            array[:, start : start + strip.shape[1]] = ops.cast(strip, "float32")
        return array

    def stored(self) -> "_Rows":
        array = self.collected()
        return _Rows(self.shape, lambda start, stop: array[:, start:stop], self.strips)


def _applied(node: Node, inputs: list[_Rows]) -> _Rows:
    layer, x = node.operation, inputs[0]
    _, height, _, _ = x.shape

    def padded(start: int, stop: int, margin: int) -> Any:
        # The layer pads the window on all sides. Rows of that padding are taken only at the image's own edges.
        first = min(max(start - margin, 0), max(height - margin - 1, 0))
        end = min(max(stop - margin, first + margin + 1), height)
        return layer(x.get(first, end))[:, start - first : stop - first]

    def convolved(start: int, stop: int) -> Any:
        return layer(x.get(start * layer.strides[0], (stop - 1) * layer.strides[0] + layer.kernel_size[0]))

    def enlarged(start: int, stop: int) -> Any:
        first = start // 2
        return layer(x.get(first, min(stop // 2 + 1, height)))[:, start - 2 * first : stop - 2 * first]

    def pointwise(start: int, stop: int) -> Any:
        strips = [ops.convert_to_tensor(each.get(start, stop)) for each in inputs]
        return layer(strips if len(strips) > 1 else strips[0])

    if isinstance(layer, CropLike):
        shape = layer.compute_output_shape(x.shape, inputs[1].shape)
        return _Rows(shape, lambda start, stop: x.get(start, stop)[:, :, : shape[2]], x.strips)
    if isinstance(layer, InstanceNorm):
        return _Rows(x.shape, _normalised(x, layer.epsilon), x.strips)
    if isinstance(layer, _POINTWISE):
        return _Rows(x.shape, pointwise, x.strips)
    shape = tuple(layer.compute_output_shape(x.shape))
    if isinstance(layer, ReflectionPadding | layers.ZeroPadding2D):
        return _Rows(shape, lambda start, stop: padded(start, stop, (shape[1] - height) // 2), x.strips)
    if isinstance(layer, UpConv):
        return _Rows(shape, enlarged, x.strips)
    if isinstance(layer, layers.Conv2D) and (layer.padding, layer.dilation_rate) == ("valid", (1, 1)):
        return _Rows(shape, convolved, x.strips)
    raise ValueError(f"translate takes a cyclegan_generator, and cannot run the layer {node.name!r} in strips.")


def _normalised(x: _Rows, epsilon: float) -> Callable[[int, int], Any]:
    counts, moments = [], []
    for _, strip in x.in_strips():
        counts.append(strip.shape[1])
        wide = ops.cast(strip, "float32")
        mean = ops.mean(wide, (0, 1, 2))
        moments.append([mean, ops.mean(ops.square(wide - mean), (0, 1, 2))])
    means, variances = np.asarray(moments, "float64").swapaxes(0, 1)
    mean = np.average(means, 0, counts)
    scale = (np.average(variances + (means - mean) ** 2, 0, counts) + epsilon) ** -0.5
    return lambda start, stop: (ops.cast(x.get(start, stop), "float32") - mean.astype("f")) * scale.astype("f")
