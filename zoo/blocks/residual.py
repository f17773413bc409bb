"""Residual blocks (He et al. 2016, arXiv:1512.03385)."""

from typing import Any

from keras import layers

from zoo.blocks.conv import Norm, conv_norm
from zoo.blocks.instance import InstanceNorm, instance_relu, padded_conv


def basic(x: Any, width: int, name: str, norm: Norm | None = None, stride: int = 1) -> Any:
    """Two 3×3 convolutions beside a shortcut, to `width` channels. The first one has the stride.

    >>> import keras
    >>> basic(keras.Input((8, 8, 16)), 32, "block", stride=2).shape
    (None, 4, 4, 32)
    """
    shortcut = x
    if stride > 1 or x.shape[-1] != width:
        shortcut = conv_norm(x, width, 1, f"{name}_0", norm, stride, relu=False)
    x = conv_norm(x, width, 3, f"{name}_1", norm, stride)
    x = conv_norm(x, width, 3, f"{name}_2", norm, relu=False)
    x = layers.Add(name=f"{name}_add")([shortcut, x])
    return layers.ReLU(name=f"{name}_out")(x)


def bottleneck(x: Any, width: int, name: str, norm: Norm | None = None, stride: int = 1) -> Any:
    """1×1, 3×3 and 1×1 convolutions beside a shortcut, to `4 * width` channels. The 3×3 one has the stride.

    >>> import keras
    >>> bottleneck(keras.Input((8, 8, 16)), 8, "block", stride=2).shape
    (None, 4, 4, 32)
    """
    shortcut = x
    if stride > 1 or x.shape[-1] != 4 * width:
        shortcut = conv_norm(x, 4 * width, 1, f"{name}_0", norm, stride, relu=False)
    x = conv_norm(x, width, 1, f"{name}_1", norm)
    x = conv_norm(x, width, 3, f"{name}_2", norm, stride)
    x = conv_norm(x, 4 * width, 1, f"{name}_3", norm, relu=False)
    x = layers.Add(name=f"{name}_add")([shortcut, x])
    return layers.ReLU(name=f"{name}_out")(x)


def reflected(x: Any, name: str, dropout: float = 0.0) -> Any:
    """Two 3×3 convolutions with reflection padding and instance norm, beside a shortcut (Johnson et al. 2016).

    >>> import keras
    >>> reflected(keras.Input((8, 8, 16)), "block").shape
    (None, 8, 8, 16)
    """
    y = instance_relu(padded_conv(x, x.shape[-1], 3, f"{name}_1", reflect=True), f"{name}_1")
    if dropout:
        y = layers.Dropout(dropout, name=f"{name}_dropout")(y)
    y = InstanceNorm(name=f"{name}_2_norm")(padded_conv(y, x.shape[-1], 3, f"{name}_2", reflect=True))
    return layers.Add(name=f"{name}_out")([x, y])
