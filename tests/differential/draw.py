"""The random choices of one case, and the few that come first because all others depend on them."""

import random

import keras
import numpy as np

MECHANISMS = {"True": 3, "speed": 2, "memory": 6, "names": 2, "budget": 2, "Recompute": 2, "stream": 2, "until": 3}
PRECISIONS = {"float64": 11, "float32": 4, "mixed_bfloat16": 4, "mixed_float16": 1}
VOCABULARY = 23


class Draw:
    """Choices come from Python's generator, whose sequence is the same in every version, and values from NumPy's."""

    def __init__(self, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.mechanism, self.is_small, self.precision = (
            self.weighted(MECHANISMS),
            self.chance(1 / 6),
            self.weighted(PRECISIONS),
        )
        self.has_loop = seed % 2**32 % 10 == 3  # one that is long enough to be replayed through time
        if self.has_loop:
            self.mechanism, self.is_small = self.pick("True", "memory", "budget"), self.chance(0.5)
        if seed % 16 == 12 and self.mechanism not in ("stream", "until"):
            self.mechanism = "slices"
        self.xla = self.is_small or keras.backend.backend() == "jax"  # on TensorFlow, compiling takes most of the time
        has_float64 = (
            hasattr(keras.config, "set_x64_mode") or keras.backend.result_type("float64", "float64") == "float64"
        )
        if self.precision == "float64" and not has_float64:
            self.precision = "float32"  # older versions of Keras compute most operations in 32 bits
        self.floatx = "float64" if self.precision == "float64" else "float32"
        self.is_streamed = self.mechanism in ("stream", "until")
        # Of an activation: vectors have 2 axes, sequences 3, images 4 and volumes 5.
        ranks = {3: 12, 2: 1, 4: 1} if self.mechanism == "memory" else {2: 3, 3: 8, 4: 6, 5: 1}
        self.rank = 3 if self.has_loop else self.weighted({4: 9, 5: 1} if self.is_streamed else ranks)
        self.width, self.batch, self.is_open = self.pick(4, 6, 8), self.pick(2, 3), self.chance(0.25)
        low, high = {
            2: (0, 0),
            3: (9, 31 if self.has_loop else 15),
            4: (18, 29) if self.is_streamed else (8, 13),
            5: (8, 12),
        }[self.rank]
        self.is_even = self.chance(0.4)  # whether every side still is, so that halving it can be undone
        self.sides = [self.random.randint(low, high) for _ in range(self.rank - 2)]
        self.sides = [side + side % 2 * self.is_even for side in self.sides]
        self.batch *= 8 if self.rank == 2 else 1
        self.shortest = min(self.sides, default=0)  # a lower bound on the sides after the blocks drawn so far
        self.is_padded = self.rank == 3 and self.chance(0.5)  # and so carries a mask
        self.norms = []  # drawn so far, to be used again

    def pick(self, *options):
        return self.random.choice(options)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def some(self, options, least, most):
        return self.random.sample(list(options), self.random.randint(least, min(most, len(options))))

    def chance(self, probability):
        return self.random.random() < probability

    def normal(self, *shape):
        return self.values.normal(size=shape).astype(self.floatx)
