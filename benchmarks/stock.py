"""The same networks from stock Keras layers alone: the baseline for time and memory, and the reference for values."""

from typing import Any

import keras
from keras import layers


def densenet_cifar(depth: int = 100, growth_rate: int = 12, bottleneck: bool = True) -> keras.Model:
    """Its weights are in the order of `zoo.densenet_cifar`'s."""

    def unit(x: Any, filters: int, size: int) -> Any:
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))
        return layers.Conv2D(filters, size, padding="same", use_bias=False)(x)

    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(2 * growth_rate if bottleneck else 16, 3, padding="same", use_bias=False)(images)
    for block in range(3):
        for _ in range((depth - 4) // (6 if bottleneck else 3)):
            x = layers.Concatenate()([x, unit(unit(x, 4 * growth_rate, 1) if bottleneck else x, growth_rate, 3)])
        if block < 2:
            x = layers.AveragePooling2D(2)(unit(x, x.shape[-1] // 2 if bottleneck else x.shape[-1], 1))
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))
    return keras.Model(images, layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x)))
