"""Each family from stock Keras layers, cut into the blocks on which an expert would put `keras.remat`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from benchmarks import stock

Tool = Callable[[Callable[..., Any]], Callable[..., Any]] | None


class Remat(keras.Layer):
    """A block under a tool such as `keras.remat`, which on TensorFlow is `tf.recompute_grad`, or under none."""

    def __init__(self, block: keras.Model, tool: Tool = keras.remat) -> None:
        super().__init__()
        self.block, self.tool = block, tool

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        block = self.block

        def run(*flat: Any) -> Any:
            return block(keras.tree.pack_sequence_as(inputs, flat), training=training)

        if self.tool is None or keras.backend.backend() != "jax":
            return (self.tool(run) if self.tool else run)(*keras.tree.flatten(inputs))
        # JAX refuses a function that changes the moving statistics or the seeds.
        values = ([each.value for each in own] for own in (block.trainable_variables, block.non_trainable_variables))
        y, state = self.tool(functools.partial(block.stateless_call, training=training))(*values, inputs)
        for variable, value in zip(block.non_trainable_variables, state, strict=True):
            variable.assign(value)
        return y

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return keras.KerasTensor(self.block.output_shape)


def _block(tool: Tool, fn: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    own = [keras.Input(x.shape[1:], dtype=x.dtype) for x in inputs]
    return Remat(keras.Model(own, fn(*own, **options)), tool)(list(inputs))


def _conv(x: Any, filters: int, size: int, stride: int = 1) -> Any:
    return layers.Conv2D(filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)


def _norm(x: Any, relu: bool = True) -> Any:
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
    return layers.ReLU()(x) if relu else x


def _stem(x: Any) -> Any:
    return layers.MaxPooling2D(3, 2, "same")(_norm(_conv(x, 64, 7, 2)))


def _classifier(images: Any, x: Any) -> keras.Model:
    return keras.Model(images, layers.Dense(1000, "softmax")(layers.GlobalAveragePooling2D()(x)))


def densenet121(tool: Tool, side: int = 224) -> keras.Model:
    """As in Pleiss et al. (2017), the concatenation is recomputed with the norm and the convolution that follow it."""

    def mix(*features: Any, filters: int) -> Any:
        return _conv(_norm(layers.Concatenate()(features) if features[1:] else features[0]), filters, 1)

    block, images = functools.partial(_block, tool), keras.Input((side, side, 3))
    features = [block(_stem, images)]
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            width = sum(x.shape[-1] for x in features)
            features = [layers.AveragePooling2D(2)(block(mix, *features, filters=width // 2))]
        for _ in range(depth):
            features.append(block(lambda *xs: _conv(_norm(mix(*xs, filters=128)), 32, 3), *features))
    return _classifier(images, _norm(layers.Concatenate()(features)))


def resnet50(tool: Tool, side: int = 224) -> keras.Model:
    """With the stride on the 3×3 convolution, as the zoo and timm have it."""

    def bottleneck(x: Any, width: int, stride: int) -> Any:
        shortcut = x if x.shape[-1] == 4 * width else _norm(_conv(x, 4 * width, 1, stride), relu=False)
        y = _norm(_conv(_norm(_conv(x, width, 1)), width, 3, stride))
        return layers.ReLU()(shortcut + _norm(_conv(y, 4 * width, 1), relu=False))

    block, images = functools.partial(_block, tool), keras.Input((side, side, 3))
    x = block(_stem, images)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            x = block(bottleneck, x, width=64 * 2**stage, stride=2 if stage and not index else 1)
    return _classifier(images, x)


def bert(tool: Tool, **options: Any) -> keras.Model:
    return stock.bert(place=functools.partial(_block, tool), **{"depth": 4, **options})


def unet(tool: Tool, **options: Any) -> keras.Model:
    return stock.unet(place=functools.partial(_block, tool), **options)


def generator(tool: Tool, side: int = 256) -> keras.Model:
    """CycleGAN's."""

    def conv(x: Any, filters: int, size: int) -> Any:
        margin = (size // 2, size // 2)
        return layers.Conv2D(filters, size)(keras.ops.pad(x, [(0, 0), margin, margin, (0, 0)], "reflect"))

    def norm(x: Any, relu: bool = True) -> Any:
        x = layers.GroupNormalization(-1, epsilon=1e-5, center=False, scale=False)(x)
        return layers.ReLU()(x) if relu else x

    def resized(x: Any, kind: type[keras.Layer], filters: int) -> Any:
        return norm(kind(filters, 3, 2, "same")(x))

    block, images = functools.partial(_block, tool), keras.Input((side, side, 3))
    x = block(lambda x: norm(conv(x, 64, 7)), images)
    for filters in (128, 256):
        x = block(resized, x, kind=layers.Conv2D, filters=filters)
    for _ in range(9):
        x = block(lambda x: x + norm(conv(norm(conv(x, 256, 3)), 256, 3), relu=False), x)
    for filters in (128, 64):
        x = block(resized, x, kind=layers.Conv2DTranspose, filters=filters)
    return keras.Model(images, block(lambda x: keras.ops.tanh(conv(x, 3, 7)), x))
