"""What pretrained image models expect of their input."""

import dataclasses
import math
from typing import Any

import numpy as np
from keras import ops
from PIL import Image

from zoo.pretrained import keras_files, timm


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Call it on RGB pixels from 0 to 255, of any size. The defaults are ImageNet's."""

    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    size: int = 224
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"

    def __call__(self, pixels: Any) -> Any:
        """Standardise each channel. Extra channels reuse the statistics in order, and fewer use their average."""
        count = ops.shape(pixels)[-1]
        mean, std = (
            np.resize(values if count >= len(values) else np.mean(values), count).astype(np.float32)
            for values in (self.mean, self.std)
        )
        return (ops.cast(pixels, "float32") - mean) / std

    def crop(self, image: Image.Image) -> np.ndarray:
        """The middle of a photo, scaled as it was for the model's published accuracy."""
        shorter = math.floor(self.size / self.crop_fraction)
        sides = [int(side * shorter / min(image.size)) for side in image.size]
        image = image.convert("RGB").resize((sides[0], sides[1]), Image.Resampling[self.interpolation.upper()])
        left, top = (round((side - self.size) / 2) for side in sides)
        return np.asarray(image.crop((left, top, left + self.size, top + self.size)))


def preprocessing(model: str, weights: timm.Weights | None = "imagenet") -> Preprocessing:
    """The preprocessing for the zoo's model of this name with these weights.

    >>> prepare = preprocessing("densenet121", "imagenet")
    >>> prepare(np.full((1, 2, 2, 3), 255, np.uint8)).numpy()[0, 0, 0].round(2)
    array([2.25, 2.43, 2.64], dtype=float32)
    """
    if not model.startswith(("densenet", "resnet")):
        raise ValueError(f"{model!r} is not one of the zoo's image classifiers.")
    if model.startswith("densenet") or weights is None or keras_files.is_one(weights):
        return Preprocessing()
    config, default = timm.config(weights, model), Preprocessing()
    found = config.get("pretrained_cfg", config)  # before version 0.9, timm wrote these settings at the top level
    return Preprocessing(
        mean=tuple(255 * value for value in found.get("mean", ())) or default.mean,
        std=tuple(255 * value for value in found.get("std", ())) or default.std,
        size=found.get("input_size", [default.size])[-1],
        crop_fraction=found.get("crop_pct", default.crop_fraction),
        interpolation=found.get("interpolation", default.interpolation),
    )
