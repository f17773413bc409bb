"""The meter against `fit` itself, on models of unlike kinds."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import zoo
from benchmarks import stock
from benchmarks.pages import Row
from benchmarks.section import Part, mib, section
from zoo.backend import allocator, bytes_of
from zoo.memory import inputs_for, machine

SPARSE = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)
STEPS = 10


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable[[], keras.Model]
    batch_size: int
    shape: tuple[int, ...] | None = None
    loss: Callable[[], Any] = keras.losses.MeanSquaredError
    metrics: tuple[str, ...] = ()
    weighted: bool = False  # with sample weights

    def compiled(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        model = self.build()
        model.compile("adam", self.loss(), metrics=list(self.metrics) or None, jit_compile=False)
        return model

    def batch(self, model: keras.Model) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Inputs, targets and sample weights."""
        x = inputs_for(model, self.batch_size, self.shape)
        shape = (self.batch_size, *model(keras.tree.map_structure(lambda rows: rows[:1], x)).shape[1:])
        y = np.zeros(shape[:-1], "int32") if self.loss is SPARSE else np.zeros(shape, "float32")
        return x, y, np.ones(shape[:-1], "float32") if self.weighted else None


class Distilling(keras.Sequential):
    """Its own step also runs the model on a noisy batch, outside the tape, and pulls the outputs towards that."""

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y = data
        teacher = self(x + tf.random.normal(tf.shape(x), stddev=0.1))
        with tf.GradientTape() as tape:
            outputs = self(x, training=True)
            loss = self.compute_loss(x, y, outputs) + tf.reduce_mean(tf.square(outputs - teacher))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def _stack(shape: tuple[int, ...], depth: int, unit: Callable[[], list], *head: keras.Layer) -> list[keras.Layer]:
    return [keras.Input(shape), *(layer for _ in range(depth) for layer in unit()), *head]


def _conv_unit() -> list[keras.Layer]:
    return [layers.Conv2D(32, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]


def _language_model() -> keras.Model:
    x = tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(8000, 64)(x)
    for _ in range(3):
        x = x + layers.MultiHeadAttention(2, 32)(x, x, use_causal_mask=True)
        x = x + layers.Dense(64)(layers.Dense(256, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(8000)(x))


def _mixer() -> keras.Model:
    images = keras.Input((64, 64, 3))
    x = layers.Reshape((256, 64))(layers.Conv2D(64, 4, 4)(images))
    for _ in range(5):
        across = layers.Dense(256)(layers.Dense(128, "gelu")(layers.Permute((2, 1))(layers.LayerNormalization()(x))))
        x = x + layers.Permute((2, 1))(across)
        x = x + layers.Dense(64)(layers.Dense(128, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def _wavenet() -> keras.Model:
    sound = keras.Input((4096, 1))
    x = layers.Conv1D(32, 1)(sound)
    for level in range(6):
        conv = functools.partial(layers.Conv1D, 32, 2, padding="causal", dilation_rate=2**level)
        x = x + layers.Conv1D(32, 1)(conv(activation="tanh")(x) * conv(activation="sigmoid")(x))
    return keras.Model(sound, layers.Conv1D(1, 1)(x))


def _inverted_residuals() -> keras.Model:
    images = keras.Input((48, 48, 3))
    x = layers.Conv2D(16, 3, padding="same")(images)
    for _ in range(5):
        y = layers.Activation("swish")(layers.BatchNormalization()(layers.Conv2D(64, 1)(x)))
        y = layers.Activation("swish")(layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(y)))
        x = x + layers.Conv2D(16, 1)(y * layers.Dense(64, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y)))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def _autoencoder() -> keras.Model:
    down = [
        layer
        for n in (32, 64, 64)
        for layer in (layers.Conv2D(n, 3, 2, "same"), layers.GroupNormalization(8), layers.ELU())
    ]
    up = [
        layer
        for n in (64, 32, 16)
        for layer in (layers.UpSampling2D(), layers.Conv2D(n, 3, padding="same"), layers.ELU())
    ]
    return keras.Sequential([keras.Input((64, 64, 3)), *down, *up, layers.Conv2D(3, 1)])


def _flat() -> keras.Model:
    return stock.Flat(keras.Sequential(_stack((32, 32, 32), 8, _conv_unit)).layers)


def _mlp(kind: type[keras.Sequential]) -> keras.Model:
    return kind(_stack((128,), 12, lambda: [layers.Dense(128), layers.LayerNormalization(), layers.Activation("gelu")]))


def _recurrent() -> keras.Model:
    return keras.Sequential(_stack((64, 64), 3, lambda: [layers.GRU(64, return_sequences=True)], layers.Dense(1)))


_ACCURACY: dict[str, Any] = {"loss": SPARSE, "metrics": ("accuracy",)}
_LOGITS: dict[str, Any] = {"classes": 10, "classifier_activation": None}
CALIBRATION = {
    "DenseNet-BC-22": Case(lambda: zoo.densenet_cifar(22, **_LOGITS), 48, **_ACCURACY),
    "BERT, two blocks": Case(lambda: zoo.bert_tiny(classes=2), 16, (256,), **_ACCURACY),
    "Language model": Case(_language_model, 16, weighted=True, **_ACCURACY),
    "2-D U-Net": Case(lambda: stock.unet((16, 32, 64), (128, 128, 3)), 8, metrics=("mae",)),
    "3-D U-Net": Case(lambda: stock.unet((8, 16), (32, 32, 32, 1), norm=lambda: layers.GroupNormalization(-1)), 4),
    "Subclassed convolutions": Case(_flat, 48, (32, 32, 32)),
    "MLP with its own step": Case(lambda: _mlp(Distilling), 8192),
    "GRU": Case(_recurrent, 256, weighted=True),
}
HELD_OUT = {
    "MLP-Mixer": Case(_mixer, 48, **_ACCURACY),
    "WaveNet": Case(_wavenet, 12, metrics=("mae",)),
    "Inverted residuals": Case(_inverted_residuals, 16, weighted=True, **_ACCURACY),
    "Autoencoder": Case(_autoencoder, 48),
}


def fit_peak(model: keras.Model, x: Any, y: Any, weights: Any, steps: int = STEPS) -> int:
    """The allocator's peak over some steps of `fit`, after a first one, with the model's variables and one batch."""
    batch = keras.tree.map_structure(tf.constant, (x, y) if weights is None else (x, y, weights))
    data = tf.data.Dataset.from_tensors(batch).repeat()
    model.fit(data, steps_per_epoch=1, verbose=0, shuffle=False)
    gc.collect()
    with allocator.one_free_block(machine.free_host_memory() // 2):
        allocator.reset_peak()
        before = allocator.in_use()
        model.fit(data, steps_per_epoch=steps, verbose=0, shuffle=False)
        held = [*model.variables, *model.optimizer.variables, *keras.tree.flatten(batch)]
        return allocator.peak() - before + sum(map(bytes_of, held))


def measure(name: str, case: Case) -> list[Row]:
    plain, size = case.compiled(), case.batch_size
    x, y, weights = case.batch(plain)
    step = {"sample": x, "targets": y, "sample_weight": weights}

    policies: list[bool | str] = [False, "speed", True, "memory"]
    peaks = {policy: fit_peak(zoo.checkpoint(plain, policy), x, y, weights) for policy in policies}
    said = zoo.profile(zoo.checkpoint(plain), size, steps=STEPS, **step).peak_bytes
    return [
        {
            "Model": name,
            "Held out": "yes" if name in HELD_OUT else "",
            **{f"`{policy!r}`": mib(peak) for policy, peak in peaks.items()},
            "`profile`": f"{mib(said)} ({said / peaks[True] - 1:+.0%})",
        }
    ]


@section("fit")
def against_fit() -> Iterator[Part]:
    """`zoo.profile` against `fit`.

    The four columns of policies are the peak of `model.fit` in MiB, with Adam, in float32 and graph mode. It is the
    allocator's over ten steps after a first one, with the variables and one batch. The order of a graph's operations
    varies, so single steps of one model can differ by a fifth. The models are in `benchmarks/sections/meter.py`. Eight
    have compiled metrics or sample weights, and one has its own `train_step`. The estimates were never adjusted to
    those that are marked as held out.

    `profile` is of the model under `True`, also over ten steps, with its distance from `fit`.
    """
    cases = (CALIBRATION | HELD_OUT).items()
    return ((str(index), functools.partial(measure, *case)) for index, case in enumerate(cases))
