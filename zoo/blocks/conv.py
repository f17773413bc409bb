"""Convolution with batch norm before or after it. These emit flat, named layers, which the planner cuts freely."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from zoo.blocks.layers import BatchNorm, Conv


@dataclasses.dataclass(frozen=True)
class Norm:
    """The settings that all the batch norms of a network share."""

    momentum: float = 0.9
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"norm_momentum must be from 0 to 1, not {self.momentum!r}.")

    def __call__(self, name: str, **options: Any) -> BatchNorm:
        return BatchNorm(momentum=self.momentum, epsilon=self.epsilon, name=name, **options)


def conv(filters: int, size: int, name: str, stride: int = 1, **options: Any) -> Conv:
    """A convolution without bias, initialised as by He et al. (2015). It pads only at stride 1: see `conv_norm`."""
    return Conv(
        filters,
        size,
        strides=stride,
        padding="same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
        data_format="channels_last",
        name=name,
        **options,
    )


def norm_relu_conv(x: Any | Sequence[Any], filters: int, size: int, name: str, norm: Norm | None = None) -> Any:
    """The pre-activation block: batch norm, ReLU and a convolution. A list of inputs is concatenated first.

    >>> features = [keras.Input((8, 8, 4)), keras.Input((8, 8, 2))]
    >>> norm_relu_conv(features, 12, 3, "mix").shape
    (None, 8, 8, 12)
    """
    if isinstance(x, list | tuple):
        x = layers.Concatenate(name=f"{name}_concat")(x)
    x = (norm or Norm())(f"{name}_bn")(x)
    x = layers.ReLU(name=f"{name}_relu")(x)
    return conv(filters, size, f"{name}_conv")(x)


def conv_norm(
    x: Any, filters: int, size: int, name: str, norm: Norm | None = None, stride: int = 1, relu: bool = True
) -> Any:
    """A convolution and batch norm, and then a ReLU unless `relu` is false.

    >>> conv_norm(keras.Input((8, 8, 4)), 12, 3, "down", stride=2).shape
    (None, 4, 4, 12)
    """
    if stride > 1 and size > 1:  # "same" would pad an even size on one side only, unlike the published networks
        x = layers.ZeroPadding2D(size // 2, "channels_last", name=f"{name}_pad")(x)
    x = conv(filters, size, f"{name}_conv", stride)(x)
    x = (norm or Norm())(f"{name}_bn")(x)
    return layers.ReLU(name=f"{name}_relu")(x) if relu else x
