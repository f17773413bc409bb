"""A small network with everything that makes tiles hard: live norms, a decoder and a skip connection."""

from collections.abc import Callable

import keras
from keras import layers

import zoo

NORMS: dict[str, Callable[[], keras.Layer]] = {
    "batch": lambda: layers.BatchNormalization(momentum=0.5, gamma_initializer="normal", beta_initializer="normal"),
    "group": lambda: layers.GroupNormalization(2, gamma_initializer="normal", beta_initializer="normal"),
    "instance": zoo.blocks.InstanceNorm,
}


def stage(norm: Callable[[], keras.Layer], axes: int) -> keras.Model:
    """Down and up again beside a skip connection, with two norms in a row and one in parallel."""
    conv, up = getattr(layers, f"Conv{axes}D"), getattr(layers, f"Conv{axes}DTranspose")
    images = keras.Input((*[None] * axes, 2))
    skip = keras.ops.tanh(norm()(conv(4, 3, padding="same")(images)))
    x = keras.ops.tanh(norm()(up(4, 3, 2, "same")(getattr(layers, f"AveragePooling{axes}D")(2, padding="same")(skip))))
    x = layers.Concatenate()([zoo.blocks.instance.CropLike()(x, skip), skip, norm()(images)])
    return keras.Model(images, layers.Dense(2, name="last")(x))
