"""U-Net (Ronneberger et al. 2015, arXiv:1505.04597) for images and volumes, with nnU-Net's padding, norm and slope."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from zoo import checkpointing
from zoo.blocks.instance import CropLike, InstanceNorm
from zoo.blocks.layers import BatchNorm, Conv
from zoo.models.registry import register
from zoo.step.policy import Policy, check_policy
from zoo.units import check_count

NORMS = ("instance", "batch", "group")


@register
def unet(
    input_shape: Sequence[int | None] = (None, None, 3),
    classes: int = 2,
    filters: int = 32,
    depth: int = 4,
    norm: str = "instance",
    checkpoint: Policy = False,
    name: str = "unet",
) -> keras.Model:
    """Logits for each pixel or voxel. The sides may have any length.

    Args:
        input_shape: Two sides and the channels, or three sides and the channels.
        filters: Of the first stage. Each of the `depth` stages below it has twice as many, on half the side.
        norm: "instance", "batch", or "group" for groups of channels, eight of them if the filters allow.

    >>> unet((None, None, None, 1), classes=3, filters=2, depth=2)(keras.ops.ones((1, 9, 6, 7, 1))).shape
    TensorShape([1, 9, 6, 7, 3])
    """
    check_policy(checkpoint)
    classes, filters, depth = map(check_count, ("classes", "filters", "depth"), (classes, filters, depth))
    if len(input_shape) not in (3, 4) or not input_shape[-1]:
        raise ValueError(f"input_shape must be two or three sides and then known channels, not {tuple(input_shape)}.")
    if norm not in NORMS:
        raise ValueError(f"norm must be one of {', '.join(NORMS)}, not {norm!r}.")
    axes, last = len(input_shape) - 1, {"data_format": "channels_last"}
    conv, up = (Conv, layers.Conv2DTranspose) if axes == 2 else (layers.Conv3D, layers.Conv3DTranspose)
    pool = layers.MaxPooling2D if axes == 2 else layers.MaxPooling3D

    def stage(x: Any, width: int, name: str) -> Any:
        for part in (f"{name}_1", f"{name}_2"):
            options = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal", **last}
            x = _norm(norm, width, f"{part}_norm")(conv(width, 3, name=f"{part}_conv", **options)(x))
            x = layers.LeakyReLU(0.01, name=f"{part}_relu")(x)
        return x

    x = images = keras.Input(tuple(input_shape), name="images")
    skips = []
    for level in range(depth):
        skips.append(stage(x, filters * 2**level, f"down{level + 1}"))
        x = pool(2, padding="same", name=f"down{level + 1}_pool", **last)(skips[-1])  # an odd side is rounded up
    x = stage(x, filters * 2**depth, "bottom")
    for level in reversed(range(depth)):
        own, width = f"up{level + 1}", filters * 2**level
        x = CropLike(name=f"{own}_crop")(up(width, 2, 2, name=f"{own}_transpose", **last)(x), skips[level])
        x = stage(layers.Concatenate(name=f"{own}_concat")([x, skips[level]]), width, own)
    logits = conv(classes, 1, dtype=keras.config.dtype_policy().variable_dtype, name="logits", **last)(x)
    return checkpointing.checkpoint(keras.Model(images, logits, name=name), checkpoint)


def _norm(kind: str, width: int, name: str) -> keras.Layer:
    if kind == "group":
        return layers.GroupNormalization(math.gcd(width, 8), epsilon=1e-5, name=name)
    return InstanceNorm(name=name) if kind == "instance" else BatchNorm(momentum=0.9, epsilon=1e-5, name=name)
