"""ResNet (He et al. 2016, arXiv:1512.03385) as timm and torchvision have it: "v1.5", which strides in the 3×3."""

from collections.abc import Sequence
from typing import Unpack

import keras

from zoo.blocks import classifier
from zoo.blocks.conv import Norm
from zoo.blocks.residual import bottleneck
from zoo.checkpointing import checkpoint
from zoo.models.options import ImageOptions, Options
from zoo.models.registry import register
from zoo.pretrained import timm


def _resnet(name: str, depths: Sequence[int], given: ImageOptions) -> keras.Model:
    options = Options.of(given, name=name)
    norm = Norm(options.norm_momentum)
    images = classifier.image_input(options.input_shape, 224, options.include_top, smallest=1)
    x = classifier.imagenet_stem(images, norm, "pool1_pool")  # (height / 4, width / 4, 64)
    for stage, depth in enumerate(depths):
        for block in range(depth):  # the names are those of keras.applications
            stride = 2 if stage > 0 and block == 0 else 1
            x = bottleneck(x, 64 * 2**stage, f"conv{stage + 2}_block{block + 1}", norm, stride)
    model = keras.Model(images, options.head(x, options.dropout), name=options.name)  # from (height / 32, ..., 2048)
    timm.load(model, options.weights, architecture=name)
    return checkpoint(model, options.checkpoint)


@register
def resnet50(**options: Unpack[ImageOptions]) -> keras.Model:
    """ResNet-50. `weights` is "imagenet", a Hugging Face name, a folder in timm's layout, or a weights file of ours.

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
