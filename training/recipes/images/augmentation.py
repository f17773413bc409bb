"""`--augment`: Keras's preprocessing layers, seeded anew for each image so that a resumed run sees the same changes."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from training.flags import Flip

SHIFT = 1 / 8  # of a side, by which a crop may move each way
BRIGHTNESS, CONTRAST, SATURATION, HUE = 0.1, 0.2, 0.1, 0.05

_FLIP_MODES = {"none": [], "horizontal": ["horizontal"], "both": ["horizontal", "vertical"]}  # one layer has one coin


class Augmentation:
    """It keeps an image's shape and scale. Hue and saturation are left alone unless the channels are RGB."""

    def __init__(self, kinds: Sequence[str], flip: Flip, is_rgb: bool) -> None:
        self._kinds, self._flip, self._is_rgb = kinds, flip, is_rgb
        self._for_shape = functools.cache(self._traced)
        self._lock = threading.Lock()  # the layers' seeds are variables

    def __call__(self, image: np.ndarray, entropy: list[int]) -> np.ndarray:
        if not self._kinds:
            return image
        with self._lock, tf.device("CPU"):  # the GPU's memory is the step's
            function, count = self._for_shape(image.shape)
            random = np.random.default_rng(entropy)
            return function(image, random.integers(2**30, size=(count, 2)), random.integers(4, size=1)).numpy()

    def _traced(self, shape: tuple[int, ...]) -> tuple[Callable[..., Any], int]:
        """The function for images of this shape, and the number of seeds that it takes."""
        flip = [layers.RandomFlip(mode) for mode in _FLIP_MODES[self._flip] if "flip" in self._kinds]
        angles = [(quarters / 4, quarters / 4) for quarters in (1, 2, 3) if "turn" in self._kinds]
        turns = [layers.RandomRotation(angle, "reflect", "nearest") for angle in angles]
        rest = [layers.RandomCrop(*shape[:2])] if "crop" in self._kinds else []
        if "colour" in self._kinds:
            rest += [layers.RandomBrightness(BRIGHTNESS), layers.RandomContrast(CONTRAST)]
            if self._is_rgb:
                rest += [layers.RandomSaturation((0.5 - SATURATION, 0.5 + SATURATION)), layers.RandomHue(HUE)]
        states = [state for layer in (*flip, *rest) for state in layer.variables]
        margins = [[0, 0], *([round(side * SHIFT) * ("crop" in self._kinds)] * 2 for side in shape[:2]), [0, 0]]

        def augmented(image: Any, seeds: Any, turn: Any) -> Any:
            for at, state in enumerate(states):
                state.assign(tf.cast(seeds[at], state.dtype))
            x = tf.cast(image[None], tf.float32)
            for layer in flip:
                x = layer(x, training=True)
            if turns:
                ways = [functools.partial(each, x, training=True) for each in turns]
                x = tf.switch_case(tf.cast(turn[0], tf.int32), [functools.partial(tf.identity, x), *ways])
            x = tf.pad(tf.ensure_shape(x, [1, *shape]), margins, "SYMMETRIC")
            for layer in rest:
                x = layer(x, training=True)
            x = tf.clip_by_value(x[0], 0, 255)
            return x if image.dtype.is_floating else tf.cast(tf.round(x), tf.uint8)

        return tf.function(augmented, autograph=False), len(states)
