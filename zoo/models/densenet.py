"""DenseNet (Huang et al. 2017, arXiv:1608.06993), for ImageNet and for CIFAR."""

from collections.abc import Sequence
from typing import Any, Unpack

import keras
from keras import layers

from zoo.blocks import classifier
from zoo.blocks.conv import Norm, conv, norm_relu_conv
from zoo.blocks.dense import DenseBlock
from zoo.checkpointing import checkpoint
from zoo.models.options import ImageOptions, Options
from zoo.models.registry import register
from zoo.pretrained import keras_files
from zoo.units import check_count


def _body(x: Any, depths: Sequence[int], growth_rate: int, bottleneck: bool, dropout: float, norm: Norm) -> list[Any]:
    """Dense blocks, with a transition between each two. It returns their outputs, the last one normalised.

    The names are those of `keras.applications`.
    """
    stages = []
    for stage, depth in enumerate(depths, 2):
        name = f"conv{stage}_block{depth}_concat"
        x = DenseBlock(depth, growth_rate, bottleneck, dropout, norm, prefix=f"conv{stage}", name=name)(x)
        if stage <= len(depths):
            stages.append(x)
            filters = x.shape[-1] // 2 if bottleneck else x.shape[-1]  # DenseNet-BC also compresses
            x = norm_relu_conv(x, filters, 1, f"pool{stage}", norm)
            x = classifier.dropout(x, dropout, f"pool{stage}_dropout")
            x = layers.AveragePooling2D(2, data_format="channels_last", name=f"pool{stage}_pool")(x)
    return [*stages, layers.ReLU(name="relu")(norm("bn")(x))]


def _imagenet(name: str, depths: Sequence[int], given: ImageOptions) -> keras.Model:
    options = Options.of(given, name=name, norm_momentum=0.99)
    norm = Norm(options.norm_momentum, epsilon=1.001e-5)  # Keras's values
    images = classifier.image_input(options.input_shape, 224, options.include_top, smallest=29)
    x = classifier.imagenet_stem(images, norm, "pool1")  # (height / 4, width / 4, 64)
    stages = _body(x, depths, 32, True, options.dropout, norm)  # down to (height / 32, width / 32, channels)
    model = keras.Model(images, options.head(stages), name=options.name)
    keras_files.load(model, options.weights, application=name.replace("densenet", "DenseNet"))
    return checkpoint(model, options.checkpoint)


@register
def densenet121(**options: Unpack[ImageOptions]) -> keras.Model:
    """DenseNet-121. It takes `checkpoint`, and `weights`, `input_shape`, `include_top`, `pooling`, `classes` and
    `classifier_activation` as `keras.applications` does.

    It also takes `dropout`, and the `norm_momentum` of its batch norms. With `include_top=False` and `pyramid=True`, it
    returns each stage's features in a dict, from "P2" at a quarter of the image's side to "P5".

    >>> densenet121(checkpoint=True).count_params()
    8062504
    """
    return _imagenet("densenet121", (6, 12, 24, 16), options)


@register
def densenet169(**options: Unpack[ImageOptions]) -> keras.Model:
    """DenseNet-169, with the options of `densenet121`."""
    return _imagenet("densenet169", (6, 12, 32, 32), options)


@register
def densenet201(**options: Unpack[ImageOptions]) -> keras.Model:
    """DenseNet-201, with the options of `densenet121`."""
    return _imagenet("densenet201", (6, 12, 48, 32), options)


@register
def densenet264(**options: Unpack[ImageOptions]) -> keras.Model:
    """DenseNet-264, with the options of `densenet121`. Keras has no ImageNet weights for it."""
    return _imagenet("densenet264", (6, 12, 64, 48), options)


@register
def densenet_cifar(
    depth: int = 100, growth_rate: int = 12, bottleneck: bool = True, **given: Unpack[ImageOptions]
) -> keras.Model:
    """The paper's network for 32×32 images and, by default, 10 classes. With `bottleneck` it is DenseNet-BC.

    It has the options of `densenet121` too. Its pyramid goes from "P0" to "P2".

    >>> model = densenet_cifar(depth=40, bottleneck=False)
    >>> sum(weight.numpy().size for weight in model.trainable_weights)
    1019722
    """
    per_layer = 6 if bottleneck else 3  # what one more layer in each block adds to the depth
    if not isinstance(depth, int) or depth <= 4 or (depth - 4) % per_layer:
        raise ValueError(f"depth must be {per_layer}n + 4, such as 40 or 100, not {depth!r}.")
    growth_rate = check_count("growth_rate", growth_rate)
    options = Options.of(given, name="densenet_cifar", classes=10)
    images = classifier.image_input(options.input_shape, 32, options.include_top, smallest=4)
    x = conv(2 * growth_rate if bottleneck else 16, 3, classifier.STEM)(images)
    depths = [(depth - 4) // per_layer] * 3  # on 32×32, 16×16 and 8×8
    stages = _body(x, depths, growth_rate, bottleneck, options.dropout, Norm(options.norm_momentum))
    model = keras.Model(images, options.head(stages, first=0), name=options.name)
    keras_files.load(model, options.weights)
    return checkpoint(model, options.checkpoint)
