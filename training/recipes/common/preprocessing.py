"""The way from an image to a model's input. Training, `predict` and `export` all take it, from config.json."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import tensorflow as tf

from training import flags
from training.data.images import images
from training.data.images.contrast import Contrast
from training.data.images.shapes import padded
from training.errors import UserError

Channels = Literal["rgb", "bgr", "gray"]

_LUMA = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Its fields are plain data, stored under their own names in the run's `resolved`."""

    mean: list[float]
    std: list[float]
    """Of 0-255 pixels, in the order of `channels`."""
    shapes: list[list[int]] = dataclasses.field(default_factory=lambda: [[32, 32]])
    """The (height, width) that the model was trained on, smallest first."""
    channels: Channels = "rgb"
    resize: bool = True
    """Whether images are resized to the one shape, or padded to the first that holds them."""
    contrast: Contrast = dataclasses.field(default_factory=Contrast)
    read_channels: flags.Channels = None
    """For `images.read`."""
    channel_count: int = 3
    """Of what that gives."""

    @classmethod
    def of(cls, resolved: Mapping[str, Any]) -> Self:
        """A CIFAR run stores only some of the fields."""
        stored = {field.name: resolved[field.name] for field in dataclasses.fields(cls) if field.name in resolved}
        stored["contrast"] = Contrast(**resolved.get("contrast", {}))
        return cls(**stored)

    @property
    def dtype(self) -> str:
        return "uint8" if self.contrast.rounded else "float32"

    def read(self, path: Path) -> images.Decoded:
        decoded = images.read(path, self.contrast, self.read_channels)
        if (count := decoded.pixels.shape[-1]) != self.channel_count:
            raise UserError(f"{path} has {count} channels, and the run's images have {self.channel_count}.")
        return decoded

    def load(self, path: Path) -> np.ndarray:
        return self.sized(self.read(path).pixels)

    def sized(self, pixels: np.ndarray) -> np.ndarray:
        """One image at its final size."""
        if list(pixels.shape[:2]) in self.shapes:
            return pixels
        with tf.device("CPU"):  # the GPU's memory is the step's
            return self.fit(tf.constant(pixels[None]))[0].numpy()

    def shapes_of(self, sizes: np.ndarray) -> np.ndarray:
        """The (height, width) that `fit` gives to images of each of these sizes."""
        if self.resize:
            return np.broadcast_to(self.shapes[0], sizes.shape)
        return padded(sizes, self.shapes)

    def fit(self, pixels: Any) -> Any:
        """A batch of images at its final size."""
        if self.resize:
            return _clipped(tf.image.resize(pixels, self.shapes[0], antialias=True), self.contrast)
        size = tf.shape(pixels)[1:3]
        candidates = tf.concat([self.shapes, [size]], axis=0)
        spare = tf.boolean_mask(candidates, tf.reduce_all(candidates >= size, axis=1))[0] - size
        margins = tf.pad(tf.stack([spare // 2, spare - spare // 2], axis=1), [[1, 1], [0, 0]])
        fill = np.broadcast_to(np.clip(np.rint(self.mean), 0, 255), self.channel_count)
        fill = tf.constant(fill[:: -1 if self.channels == "bgr" else 1].astype(self.dtype))  # bytes wrap and unwrap
        return tf.ensure_shape(tf.pad(pixels - fill, margins) + fill, [None, None, None, self.channel_count])

    def standardize(self, pixels: Any) -> Any:
        """The model's input, from a batch of images as they are read."""
        values = tf.cast(pixels, tf.float32)
        if self.channels == "bgr":
            values = tf.reverse(values, [-1])
        elif self.channels == "gray":
            values = tf.reduce_sum(values * _LUMA, axis=-1, keepdims=True)
        return (values - self.mean) / self.std


def stretch(values: Any, contrast: Contrast, count: int) -> Any:
    """`Contrast.scaled` for a batch of finite float32 tensors, which are gray or have `count` channels."""
    if isinstance(levels := contrast.levels, list):
        black, white = tf.constant(levels[::2], tf.float32), tf.constant(levels[1::2], tf.float32)
    else:
        ranges = tf.shape(values)[-1] if levels == "each" else 1
        ordered = tf.sort(tf.reshape(values, [tf.shape(values)[0], 1, 1, -1, ranges]), axis=3)
        beyond = tf.cast(tf.cast(tf.shape(ordered)[3], tf.float64) * contrast.clipped, tf.int32)
        black, white = ordered[..., beyond, :], ordered[..., -1 - beyond, :]
        even = tf.equal(black, white)
        black, white = tf.where(even, ordered[..., 0, :], black), tf.where(even, ordered[..., -1, :], white)
    scaled = tf.math.divide_no_nan(values - black, white - black) * 255 + tf.zeros([count])
    return tf.ensure_shape(_clipped(scaled, contrast), [None, None, None, count])


def _clipped(values: Any, contrast: Contrast) -> Any:
    values = tf.clip_by_value(values, 0, 255)
    return tf.cast(tf.round(values), tf.uint8) if contrast.rounded else values
