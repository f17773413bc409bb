"""The model to segment with: the zoo's U-Net, or a .keras file. Each gives logits for every pixel or voxel."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training import models
from training.errors import UserError
from training.flags import flag
from training.recipes.common import heads
from training.settings import Segmentation
from zoo.blocks import sublayers

FILTERS, MAX_DEPTH = 32, 4

_SMALLEST_SIDE = 4  # to which the U-Net halves a typical case


def depth_for(sizes: np.ndarray) -> int:
    sides = np.median(sizes, axis=0)
    side = np.exp(np.log(sides[sides > 1]).mean()) if sides.max() > 1 else 1
    return int(np.clip(math.log2(side / _SMALLEST_SIDE), 1, MAX_DEPTH))


def create(settings: Segmentation, axes: int, channels: int, shares: Sequence[float], depth: int) -> keras.Model:
    """The plain model. `shares` are those of the classes among the training pixels."""
    if settings.model.endswith(".keras"):
        return _from_file(settings, axes, channels, len(shares))
    if settings.model != "unet":
        raise UserError(f"--model must be unet or a .keras file here, not {settings.model!r}.")
    if unknown := settings.model_options().keys() - {"depth"}:
        raise UserError(f"{flag(min(unknown))} does not apply to unet.")
    options: dict[str, Any] = {"depth": depth, "filters": settings.filters or FILTERS}
    # Group norm's learnt scales help to keep an absent class out. A volume needs instance norm's leaner kernel more.
    options["norm"] = "group" if axes == 2 else "instance"
    shape = (*[None] * axes, channels)
    model = models.create_model("unet", settings.precision, input_shape=shape, classes=len(shares), **options)
    # Otherwise the first epochs would go into learning that most of a scan is background.
    model.get_layer("logits").bias.assign(np.log(np.maximum(shares, 1e-4)))
    return model


def fit_for_a_cpu(model: keras.Model) -> keras.Model:
    """TensorFlow cannot pool a volume in float16 there, so those layers compute in float32."""
    for layer in sublayers(model):
        if (
            isinstance(layer, keras.layers.MaxPooling3D | keras.layers.AveragePooling3D)
            and layer.compute_dtype == "float16"
        ):
            layer.dtype_policy = "float32"
    return model


def multiple_of(model: keras.Model, name: str) -> int:
    """What its open sides must be a multiple of, for its output to have their length."""
    *sides, channels = model.input_shape[1:]
    traced = tf.function(lambda images: model(images), autograph=False)
    for multiple in (2**power for power in range(8)):
        shape = [side or 129 * multiple for side in sides]
        try:
            outputs = traced.get_concrete_function(tf.TensorSpec((1, *shape, channels))).structured_outputs
        except ValueError:  # such as a skip connection of another size
            continue
        if all(found in (None, side) for found, side in zip(outputs.shape[1:-1], shape, strict=True)):
            return multiple
    raise UserError(f"The output of {name} must have the size of its input. Give its convolutions padding='same'.")


def _from_file(settings: Segmentation, axes: int, channels: int, classes: int) -> keras.Model:
    if settings.filters:
        raise UserError(f"--filters does not apply to {settings.model}.")
    model = models.create_model(settings.model, settings.precision, checkpoint=False, **settings.model_options())
    inputs, outputs = getattr(model, "inputs", []), getattr(model, "outputs", [])
    if [len(each.shape) for each in (*inputs, *outputs)] != [axes + 2] * 2 or not inputs:
        raise UserError(
            f"{settings.model} must be a Functional or Sequential model from one batch of "
            f"{'volumes' if axes == 3 else 'images'} (channels last) to class scores of the same size."
        )
    if (taken := inputs[0].shape[-1]) != channels:
        raise UserError(f"{settings.model} takes {taken} channels, and these cases have {channels}. See --channels.")
    if not model.trainable_weights:
        raise UserError(f"Every layer of {settings.model} is frozen. Save it again with some of them trainable.")
    return heads.with_new_top(model, classes, for_pixels=True) or heads.with_head(model, classes, for_pixels=True)
