"""Logits for the user's classes, at the end of a model that was made for others."""

from typing import Any

import keras
from keras import layers

_OUTPUT_ACTIVATIONS = ("linear", "softmax", "log_softmax", "sigmoid")
_CONVOLUTIONS = (layers.Conv2D, layers.Conv3D, layers.Conv2DTranspose, layers.Conv3DTranspose)


def with_new_top(model: keras.Model, classes: int, for_pixels: bool = False) -> keras.Model | None:
    """`model` with logits in place of its class scores; None if it ends in features instead."""
    replacements: dict[str, Any] = {}
    tops = (layers.Dense, *_CONVOLUTIONS) if for_pixels else (layers.Dense,)
    for layer in reversed(model.layers if for_pixels or len(model.outputs[0].shape) == 2 else []):
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        if isinstance(layer, layers.Softmax) or (
            type(layer) is layers.Activation and activation in _OUTPUT_ACTIVATIONS
        ):
            replacements[layer.name] = layers.Identity(name=layer.name, dtype="float32")
            continue
        if isinstance(layer, tops) and activation in _OUTPUT_ACTIVATIONS:
            replacements[layer.name] = _new_top(layer, classes)
        elif isinstance(layer, keras.Model) and hasattr(layer, "outputs"):
            replacements |= {layer.name: inner} if (inner := with_new_top(layer, classes, for_pixels)) else {}
        break
    if not replacements:
        return None
    plain = keras.Model(model.inputs[0], model.outputs[0], name=model.name)  # without the tiles of an earlier run
    result = keras.models.clone_model(plain, clone_function=lambda layer: replacements.get(layer.name, layer))
    return result if result.outputs[0].shape[-1] == classes else with_head(result, classes, for_pixels)


def with_head(body: keras.Model, classes: int, for_pixels: bool = False, dropout: float | None = None) -> keras.Model:
    x = body.outputs[0]
    if len(x.shape) == 4 and not for_pixels:
        x = layers.GlobalAveragePooling2D("channels_last", name="new_head_pool")(x)
    if dropout:
        x = layers.Dropout(dropout, name="new_head_dropout")(x)
    return keras.Model(body.inputs[0], layers.Dense(classes, dtype="float32", name="new_head")(x), name=body.name)


def _new_top(layer: Any, classes: int) -> keras.Layer:
    """It keeps the weights if the number of classes stays."""
    config, width = layer.get_config(), "units" if isinstance(layer, layers.Dense) else "filters"
    top = type(layer).from_config(config | {width: classes, "activation": None, "dtype": "float32"})
    top.build(layer.get_build_config()["input_shape"])
    if config[width] == classes:
        top.set_weights(layer.get_weights())
    return top
