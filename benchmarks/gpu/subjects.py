"""The networks of the GPU benchmarks, and the tools that are compared on each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

import zoo
from benchmarks import keras_peers, stock
from benchmarks.gpu.export import exported
from benchmarks.with_jax.steps import Step

STOCK, REMAT = "stock", "remat"
POLICIES: dict[str, bool | str] = {"false": False, "speed": "speed", "true": True, "memory": "memory"}


@dataclasses.dataclass(frozen=True)
class Subject:
    title: str
    batch_size: int
    shape: tuple[int, ...]  # of one example
    ours: Callable[[tuple[int, ...]], keras.Model]
    stock: Callable[[bool, tuple[int, ...]], keras.Model]  # from Keras's layers, with `keras.remat` or without

    def step(self, tool: str) -> Step:
        def build() -> keras.Model:
            if tool in POLICIES:
                return zoo.checkpoint(self.ours(self.shape), POLICIES[tool])
            return self.stock(tool == REMAT, self.shape)

        return exported(build, self.batch_size, input_shape=self.shape)


def _unet(title: str, shape: tuple[int, ...], norm: Callable[[], keras.Layer]) -> Subject:
    leaky = functools.partial(layers.LeakyReLU, 0.01)
    options: dict[str, Any] = {"widths": (32, 64, 128, 256), "classes": 3, "norm": norm, "activation": leaky}
    return Subject(
        title,
        2,
        shape,
        lambda shape: stock.unet(shape=shape, **options),
        lambda recomputes, shape: keras_peers.unet(recomputes, shape=shape, **options),
    )


SUBJECTS = {
    "densenet121": Subject(
        "DenseNet-121",
        64,
        (224, 224, 3),
        lambda shape: zoo.densenet121(input_shape=shape),
        lambda recomputes, shape: keras_peers.densenet121(recomputes, shape[0]),
    ),
    "resnet50": Subject(
        "ResNet-50",
        64,
        (224, 224, 3),
        lambda shape: zoo.resnet50(input_shape=shape),
        lambda recomputes, shape: keras_peers.resnet50(recomputes, shape[0]),
    ),
    "bert": Subject(
        "BERT",
        16,
        (512,),
        lambda _: zoo.bert(depth=4, classes=2),
        lambda recomputes, shape: keras_peers.bert(recomputes, length=shape[0]),
    ),
    "generator": Subject(
        "CycleGAN's generator",
        1,
        (1024, 1024, 3),
        lambda shape: zoo.cyclegan_generator(input_shape=shape),
        lambda recomputes, shape: keras_peers.generator(recomputes, shape[0]),
    ),
    "unet2d": _unet("2-D U-Net", (1024, 1024, 3), layers.BatchNormalization),
    "unet3d": _unet("3-D U-Net", (128, 128, 128, 1), functools.partial(layers.GroupNormalization, -1)),
}
