"""The two ends that image classifiers share, with the arguments of `keras.applications`."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from zoo.blocks.conv import Norm, conv_norm
from zoo.blocks.layers import MaxPooling2D
from zoo.units import check_count

STEM, HEAD = "conv1_conv", "predictions"  # the layers that depend on the channels and on the classes


def image_input(shape: Sequence[int | None] | None, size: int, include_top: bool, smallest: int) -> Any:
    """By default, RGB images: of side `size` for a classifier, and of any size for a feature extractor."""
    side = size if include_top else None
    shape = (side, side, 3) if shape is None else tuple(shape)
    if len(shape) != 3 or not shape[2]:
        raise ValueError(f"input_shape must be (height, width, channels) with known channels, not {shape}.")
    if any(side is not None and side < smallest for side in shape[:2]):
        raise ValueError(f"This network needs images of at least {smallest}×{smallest}, but input_shape is {shape}.")
    return keras.Input(shape, name="images")


def imagenet_stem(x: Any, norm: Norm, pool_name: str) -> Any:
    """A 7×7 convolution and max pooling, which quarter each side."""
    x = conv_norm(x, 64, 7, "conv1", norm, stride=2)
    x = layers.ZeroPadding2D(1, "channels_last", name="pool1_pad")(x)  # after a ReLU, zeros never win the maximum
    return MaxPooling2D(3, 2, data_format="channels_last", name=pool_name)(x)


def head(x: Any, include_top: bool, pooling: str | None, classes: int, activation: Any, rate: float = 0) -> Any:
    """Class scores after dropout at this rate, or pooled or spatial features. Always at least float32."""
    if pooling not in (None, "avg", "max"):
        raise ValueError(f'pooling must be None, "avg" or "max", not {pooling!r}.')
    classes = check_count("classes", classes) if include_top else classes
    if include_top or pooling == "avg":
        x = layers.GlobalAveragePooling2D("channels_last", name="avg_pool")(x)
    elif pooling == "max":
        x = layers.GlobalMaxPooling2D("channels_last", name="max_pool")(x)
    wide = "float64" if x.dtype == "float64" else "float32"
    if include_top:
        return layers.Dense(classes, activation=activation, dtype=wide, name=HEAD)(dropout(x, rate, "top_dropout"))
    return widened(x, "features")


def widened(x: Any, name: str) -> Any:
    """An output in at least float32."""
    return x if x.dtype in ("float32", "float64") else layers.Identity(dtype="float32", name=name)(x)


def dropout(x: Any, rate: float, name: str) -> Any:
    """At rate 0, this adds no layer to the model."""
    return layers.Dropout(rate, name=name)(x) if rate else x
