"""The way from a scan to the model's input, and from its logits back to the scan's own grid.

Training, `evaluate`, `predict` and `export` all take it, from config.json.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from training.data.segmentation.legend import IGNORED


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Its fields are plain data, stored under their own names in the run's `resolved`."""

    intensities: list[list[float] | None]
    """For each channel, the two ends to clip to, and the mean and the deviation. With None, each case's own count."""
    spacing: list[float]
    """That every case is brought to."""
    has_spacing: bool
    """Whether the files had one. Otherwise theirs counts as 1."""
    shapes: list[list[int]]
    """A case is padded to the first that holds it, so that the step is traced only a few times."""
    multiple: int = 1
    """Of which the sides of a larger case must be."""

    @classmethod
    def of(cls, resolved: Mapping[str, Any]) -> Self:
        return cls(**{field.name: resolved[field.name] for field in dataclasses.fields(cls)})

    @property
    def axes(self) -> int:
        return len(self.spacing)

    def own_spacing(self, spacing: Sequence[float] | None) -> Sequence[float]:
        """For a file that may have none. It is then taken to be like the training cases."""
        return (spacing or self.spacing) if self.has_spacing else [1.0] * self.axes

    def size_of(self, size: Any, spacing: Any) -> Any:
        """At the run's spacing."""
        scale = tf.cast(tf.convert_to_tensor(spacing, tf.float32), tf.float64) / self.spacing
        return tf.maximum(tf.cast(tf.round(tf.cast(size, tf.float64) * scale), tf.int32), 1)

    def shape_of(self, size: Any) -> Any:
        """With its padding."""
        candidates = tf.concat([self.shapes, [-(-size // self.multiple) * self.multiple]], axis=0)
        return tf.boolean_mask(candidates, tf.reduce_all(candidates >= size, axis=1))[0]

    def inputs(self, values: Any, spacing: Any) -> Any:
        """One scan, normalised and at the run's spacing."""
        channels = tf.unstack(tf.cast(values, tf.float32), len(self.intensities), axis=-1)
        values = tf.stack([*map(_normalised, channels, self.intensities)], axis=-1)
        return _resized(values, self.size_of(tf.shape(values)[:-1], spacing))

    def padded(self, inputs: Any) -> tuple[Any, Any]:
        """With zeros on all sides, and where the scan begins among them."""
        size = tf.shape(inputs)[:-1]
        spare = self.shape_of(size) - size
        margins = tf.pad(tf.stack([spare // 2, spare - spare // 2], axis=1), [[0, 1], [0, 0]])
        return tf.ensure_shape(tf.pad(inputs, margins), [*[None] * self.axes, len(self.intensities)]), spare // 2

    def logits(self, model: Any, values: Any, spacing: Any) -> Any:
        """For each pixel or voxel of one scan."""
        with tf.device("CPU"):  # the GPU's memory is the model's
            inputs = self.inputs(values, spacing)
            padded, start = self.padded(inputs)
        logits = tf.cast(model(padded[None], training=False)[0], tf.float32)
        with tf.device("CPU"):
            own = tf.slice(logits, tf.pad(start, [[0, 1]]), tf.concat([tf.shape(inputs)[:-1], [-1]], axis=0))
            return _resized(tf.ensure_shape(own, [*[None] * self.axes, logits.shape[-1]]), tf.shape(values)[:-1])


def nearest(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resized so that no new value appears. Each takes the label under its centre, as `_resized` has it."""
    places = [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(labels.shape, size, strict=True)]
    return labels[np.ix_(*places)]


def placed(inputs: np.ndarray, labels: np.ndarray, shape: Any, start: Any) -> tuple[np.ndarray, np.ndarray]:
    """Both padded to `shape`. The padding counts for nothing in the loss."""
    margins = [(before, side - own - before) for before, side, own in zip(start, shape, labels.shape, strict=True)]
    return np.pad(inputs, [*margins, (0, 0)]), np.pad(labels, margins, constant_values=IGNORED)


def _normalised(values: Any, fixed: list[float] | None) -> Any:
    if fixed:
        low, high, mean, deviation = fixed
        return (tf.clip_by_value(values, low, high) - mean) / deviation
    mean, variance = tf.nn.moments(tf.reshape(wide := tf.cast(values, tf.float64), [-1]), [0])
    return tf.cast(tf.math.divide_no_nan(wide - mean, tf.sqrt(variance)), tf.float32)


def _resized(values: Any, size: Any) -> Any:
    for axis in range(len(values.shape) - 1):
        values = _resized_along(values, axis, size[axis])
    return values


def _resized_along(values: Any, axis: int, length: Any) -> Any:
    """Linearly; and by averaging, where it shrinks."""
    shape = tf.shape(values)

    def resized() -> Any:
        rows = tf.reshape(values, [tf.reduce_prod(shape[:axis]), shape[axis], -1, 1])
        rows = tf.image.resize(rows, [length, tf.shape(rows)[2]], antialias=True)
        return tf.reshape(rows, tf.tensor_scatter_nd_update(shape, [[axis]], [length]))

    result = tf.cond(tf.equal(shape[axis], length), lambda: values, resized)
    return tf.ensure_shape(result, [*[None] * (len(values.shape) - 1), values.shape[-1]])
