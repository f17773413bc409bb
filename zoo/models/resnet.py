"""ResNet (He et al. 2016, arXiv:1512.03385) as timm and torchvision have it: "v1.5", which strides in the 3×3."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import keras

from zoo.blocks import classifier
from zoo.blocks.conv import Norm
from zoo.blocks.residual import basic, bottleneck
from zoo.checkpointing import checkpoint
from zoo.models.options import ImageOptions, Options
from zoo.models.registry import register
from zoo.pretrained import timm


def _resnet(
    name: str, depths: Sequence[int], given: ImageOptions, block_of: Callable[..., Any] = bottleneck
) -> keras.Model:
    options = Options.of(given, name=name)
    norm = Norm(options.norm_momentum)
    images = classifier.image_input(options.input_shape, 224, options.include_top, smallest=1)
    x = classifier.imagenet_stem(images, norm, "pool1_pool")  # (height / 4, width / 4, 64)
    stages = []
    for stage, depth in enumerate(depths):
        for block in range(depth):  # the names are those of keras.applications
            stride = 2 if stage > 0 and block == 0 else 1
            x = block_of(x, 64 * 2**stage, f"conv{stage + 2}_block{block + 1}", norm, stride)
        stages.append(x)  # each has half the side of the one before
    model = keras.Model(images, options.head(stages, options.dropout), name=options.name)
    timm.load(model, options.weights, architecture=name)
    return checkpoint(model, options.checkpoint)


@register
def resnet18(**options: Unpack[ImageOptions]) -> keras.Model:
    """ResNet-18, with the options of `resnet50`.

    >>> resnet18(include_top=False, pyramid=True, input_shape=(64, 64, 3)).output["P3"].shape
    (None, 8, 8, 128)
    """
    return _resnet("resnet18", (2, 2, 2, 2), options, basic)


@register
def resnet34(**options: Unpack[ImageOptions]) -> keras.Model:
    """ResNet-34, with the options of `resnet50`."""
    return _resnet("resnet34", (3, 4, 6, 3), options, basic)


@register
def resnet50(**options: Unpack[ImageOptions]) -> keras.Model:
    """ResNet-50, with the options of `densenet121`. Its `dropout` comes before the last layer.

    >>> sum(weight.numpy().size for weight in resnet50().trainable_weights)
    25557032
    """
    return _resnet("resnet50", (3, 4, 6, 3), options)


@register
def resnet101(**options: Unpack[ImageOptions]) -> keras.Model:
    """ResNet-101, with the options of `resnet50`."""
    return _resnet("resnet101", (3, 4, 23, 3), options)


@register
def resnet152(**options: Unpack[ImageOptions]) -> keras.Model:
    """ResNet-152, with the options of `resnet50`."""
    return _resnet("resnet152", (3, 8, 36, 3), options)
