"""Convolution with instance norm (Ulyanov et al. 2016, arXiv:1607.08022), as image-to-image networks use it."""

from typing import Any

import keras
from keras import layers, ops

from zoo.backend import kernels, windows
from zoo.blocks.layers import Conv, UpConv


@keras.saving.register_keras_serializable("zoo")
class InstanceNorm(keras.Layer):
    """Brings each channel of each image or volume to mean 0 and variance 1. It has no weights.

    >>> InstanceNorm()(ops.ones((2, 5, 5, 3))).shape
    TensorShape([2, 5, 5, 3])
    """

    streams_as = "instance norm"

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon, self.input_spec = epsilon, keras.InputSpec(min_ndim=4, max_ndim=5)

    def call(self, x: Any) -> Any:
        return kernels.normalise(x, tuple(range(1, len(x.shape) - 1)), self.epsilon)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon}


@keras.saving.register_keras_serializable("zoo")
class ReflectionPadding(keras.Layer):
    """Mirrors `size` pixels at each edge of an image, without repeating the edge itself.

    >>> ReflectionPadding(2)(ops.ones((1, 5, 4, 3))).shape
    TensorShape([1, 9, 8, 3])
    """

    streams_as = "reflection"

    def __init__(self, size: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.input_spec = size, keras.InputSpec(ndim=4)

    def call(self, x: Any) -> Any:
        self.compute_output_shape(x.shape)
        return ops.pad(x, [(0, 0), (self.size, self.size), (self.size, self.size), (0, 0)], "reflect")

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        batch, *sides, depth = input_shape
        if any(side is not None and side <= self.size for side in sides):
            raise ValueError(f"The image is too small: {self.name!r} needs more than {self.size} pixels a side.")
        return batch, *(side and side + 2 * self.size for side in sides), depth

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size}


@keras.saving.register_keras_serializable("zoo")
class CropLike(keras.Layer):
    """Takes an image and another that is no larger, and cuts the first one's far ends to that size."""

    streams_as = "crop"

    def call(self, x: Any, like: Any) -> Any:
        return windows.take(x, [0] * (len(x.shape) - 2), windows.sizes(like)[1:-1])

    def compute_output_shape(self, x_shape: tuple[int, ...], like_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*like_shape[:-1], x_shape[-1])


def padded_conv(x: Any, filters: int, size: int, name: str, stride: int = 1, reflect: bool = False) -> Any:
    """A convolution with a bias, behind `(size - 1) // 2` pixels of zeros or of the image's reflection."""
    margin = (size - 1) // 2
    if reflect:
        x = ReflectionPadding(margin, name=f"{name}_pad")(x)
    else:
        x = layers.ZeroPadding2D(margin, "channels_last", name=f"{name}_pad")(x)
    return Conv(filters, size, strides=stride, name=f"{name}_conv", **_options())(x)


def up_conv(x: Any, filters: int, name: str) -> Any:
    """Twice the height and width, by a transposed 3×3 convolution."""
    return UpConv(filters, name=f"{name}_conv", **_options())(x)


def instance_relu(x: Any, name: str, slope: float = 0.0) -> Any:
    """Instance norm and ReLU, which is leaky if it has a `slope`.

    >>> instance_relu(padded_conv(keras.Input((8, 8, 3)), 4, 3, "down", stride=2), "down").shape
    (None, 4, 4, 4)
    """
    return layers.ReLU(negative_slope=slope, name=f"{name}_relu")(InstanceNorm(name=f"{name}_norm")(x))


def _options() -> dict[str, Any]:
    """Each layer gets an initializer of its own: one that is shared gives equal kernels to layers of one shape."""
    return {"kernel_initializer": keras.initializers.RandomNormal(stddev=0.02), "data_format": "channels_last"}
