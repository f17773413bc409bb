"""The ends of a model, each with a loss, metrics and targets that suit it."""

import dataclasses
import random
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, losses, ops

from tests.differential import images
from tests.differential.backend import backend
from tests.differential.draw import VOCABULARY
from tests.differential.parts import SAME, Part, chain, layer, op


@dataclasses.dataclass(frozen=True)
class Head:
    part: Part
    loss: tuple[str, object]  # with its description
    metrics: list[str]
    targets: Callable  # from the shape of the output
    gain: float = 1  # on the last kernel. A large one makes the model confident, and mostly wrong
    quantised: str | None = None  # to this type, once it has its weights


def _picked(y, logits):
    return ops.take_along_axis(logits, ops.cast(y, "int32")[..., None], -1)[..., 0]


def _one_hot(y, logits):
    return ops.one_hot(ops.cast(y, "int32"), logits.shape[-1], dtype=logits.dtype)


def _entropy(y, logits):
    return losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


_OF_LOGITS = {
    "cross-entropy": lambda: losses.SparseCategoricalCrossentropy(from_logits=True),
    "summed cross-entropy": lambda: losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum"),
    "cross-entropy that ignores 0": lambda: losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
    "logsumexp less the label's": lambda: lambda y, z: ops.logsumexp(z, -1) - _picked(y, z),
    "one_hot times log_softmax": lambda: lambda y, z: -ops.sum(_one_hot(y, z) * ops.log_softmax(z), -1),
    "with a z-loss": lambda: lambda y, z: _entropy(y, z) + 0.01 * ops.square(ops.logsumexp(z, -1)),
    "margin to the best": lambda: lambda y, z: ops.max(z + 1 - _one_hot(y, z), -1) - _picked(y, z),
    "smoothed": lambda: lambda y, z: losses.categorical_crossentropy(_one_hot(y, z), z, True, 0.1),
    "focal": lambda: lambda y, z: _entropy(y, z) * ops.stop_gradient(1 - ops.max(ops.softmax(z), -1)),
    "shifted": lambda: lambda y, z: ops.pad(_entropy(y[:, 1:], z[:, :-1]), ((0, 0), (1, 0))),
}


def _of_next_rows(y, logits):
    """The last row is taken twice."""
    length = ops.shape(logits)[-2]
    return _entropy(y, ops.take(logits, ops.minimum(ops.arange(length) + 1, length - 1), axis=-2))


def _of_some_rows(y, logits):
    """As the backend's users drop them, before the loss."""
    labels, rows = backend.rows_where(y > 7, y, logits)
    return ops.sum(_entropy(labels, rows)) / 16


# A loop cannot know the gradient of the first beforehand, and the others have rows that count for nothing.
_OF_TUNING = {
    "a preference": lambda y, z: (own := _entropy(y, z)) * ops.sigmoid(ops.mean(own, -1, keepdims=True) - 3),
    "a masked logarithm": lambda y, z: ops.where(y > 7, ops.log(_entropy(y, z) + 0.1), 0),
    "a masked ratio": lambda y, z: ops.cast(y > 7, z.dtype) * (ops.max(ops.softmax(z), -1) ** -0.5),
    "of gathered rows": _of_next_rows,
    "of the rows that are left": _of_some_rows,
}


def _tuned(d, plain):
    """As in fine-tuning. It has a generator of its own, so that it does not change the rest of a seed's model."""
    own, [projection] = random.Random(repr(d.random.getstate())), plain.part.layers
    name, projection.trainable = own.choice([*_OF_TUNING, *[None] * 5]), own.random() < 0.6
    quantised = own.choice(["int8", "int4", None]) if d.precision == "float32" else None
    return dataclasses.replace(plain, loss=(name, _OF_TUNING[name]) if name else plain.loss, quantised=quantised)


def _pooling(d):
    if d.rank == 2:
        return SAME
    if d.rank == 3 and d.chance(0.2):
        return op("the first position", lambda x: x[:, 0])
    return layer(images.sized(d, d.pick("GlobalAveragePooling{}", "GlobalMaxPooling{}")))


def _projection(d, count, name):
    if name is None or d.chance(0.6):
        return layer(layers.Dense, count, name)
    last = (layers.Softmax,) if name == "softmax" and not d.is_padded and d.chance(0.5) else (layers.Activation, name)
    return chain(layer(layers.Dense, count), layer(*last, dtype=d.pick(d.floatx, d.precision)))


def head(d):
    is_dense = d.rank > 2 and d.chance(0.65)  # with an output for each position
    pool, gain = SAME if is_dense else _pooling(d), d.pick(1, 30)

    def labels(shape):
        return d.values.integers(0, shape[-1], shape[:-1]).astype("int32")

    def vocabulary():
        name = d.pick(*list(_OF_LOGITS)[: None if is_dense and d.rank == 3 else -1])
        top_k = ["sparse_top_k_categorical_accuracy"] * (d.precision == "float32")  # its kernel has no other type
        metrics = d.some(["sparse_categorical_accuracy", *top_k], 0, 1)
        plain = Head(chain(pool, _projection(d, VOCABULARY, None)), (name, _OF_LOGITS[name]()), metrics, labels)
        return _tuned(d, plain) if is_dense and d.rank == 3 else plain

    def softmax():
        part, name = chain(pool, _projection(d, d.pick(3, VOCABULARY), "softmax")), "categorical_crossentropy"
        if d.chance(0.5):
            return Head(part, (f"sparse_{name}",) * 2, d.some([f"sparse_{name}", "accuracy"], 0, 1), labels, gain)
        return Head(part, (name, name), [], lambda shape: np.eye(shape[-1], dtype=d.floatx)[labels(shape)], gain)

    def sigmoid():
        name = d.pick("binary_crossentropy", "binary_crossentropy", "binary_focal_crossentropy")
        part, metrics = chain(pool, _projection(d, d.pick(1, 2), "sigmoid")), d.some(["binary_accuracy", "mae"], 0, 1)
        return Head(part, (name, name), metrics, lambda shape: (d.normal(*shape) > 0).astype(d.floatx), gain)

    def regression():
        name, part = d.pick("mse", "huber", "log_cosh"), chain(pool, _projection(d, d.pick(2, VOCABULARY), None))
        return Head(part, (name, keras.losses.get(name)), d.some(["mae"], 0, 1), lambda shape: d.normal(*shape))

    return d.weighted({vocabulary: 6 if d.rank < 4 else 1, softmax: 2, sigmoid: 2, regression: 2})()
