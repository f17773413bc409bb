"""How the stored models are built and measured. The script that wrote the files and the tests share this."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import zoo
from zoo import blocks

MODEL_FILES = Path(__file__).parent / "models"
STOPPED_RUNS = Path(__file__).parent / "stopped"
# The recipe of each stopped run, by the name of its folder.
RECIPES = {name: name for name in ("cifar10", "images", "text", "cyclegan")} | {"study": "images", "reviews": "text"}
# Keras writes options into every .keras file that its earlier versions refuse, such as an initializer's `input_axes`.
KERAS_READS_CONFIGS = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


@keras.saving.register_keras_serializable("released")
class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = [layers.Dense(32), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(8)]

    def build(self, shape):
        for layer in self.inner:
            layer.build(shape)
            shape = layer.compute_output_shape(shape)

    def call(self, x):
        y = x
        for layer in self.inner:
            y = keras.ops.tanh(layer(y))
        return x + y


@keras.saving.register_keras_serializable("released")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Block(name=f"block{index}") for index in range(4)]

    def build(self, shape):
        for block in self.blocks:
            block.build(shape)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@keras.saving.register_keras_serializable("released")
def gated(x):
    return keras.ops.tanh(x) * keras.ops.sigmoid(x)


def densenet():
    return zoo.densenet_cifar(16, 2, input_shape=(8, 8, 3), dropout=0.3, classifier_activation=None)


def resnet50():
    return zoo.resnet50(input_shape=(32, 32, 3), classes=10, classifier_activation=None)


def bert():
    return zoo.bert(depth=2, width=8, heads=2, hidden=12, vocabulary_size=20, max_length=80, classes=3, dropout=0.3)


def cyclegan():
    return zoo.cyclegan(filters=2, depth=1, dropout=0.3, lambda_cycle=7.0, lambda_identity=0.25, pool_size=3)


def residual():
    x = images = keras.Input((None, None, 3))
    x = blocks.conv_norm(x, 8, 3, "stem")
    for index in range(3):
        x = blocks.bottleneck(x, 2, f"block{index}", stride=2 if index == 1 else 1)
    return keras.Model(images, layers.Dense(4)(layers.GlobalAveragePooling2D()(x)))


def frozen_residual():
    return blocks.freeze_norms(residual())


def sequence_blocks():
    """Those that BERT has only inside other layers, where they have no config of their own."""
    dense = keras.saving.get_registered_object("zoo>Dense")
    parts = [blocks.Attention(2, dropout=0.3, causal=True), blocks.FeedForward(12), dense(3)]
    return keras.Sequential([keras.Input((None, 8)), *parts])


def recompute():
    inputs = keras.Input((8,))
    return keras.Model(inputs, zoo.Recompute(gated)(zoo.Recompute(Block())(inputs)))


def recompute_closure():
    first, second, inputs = layers.Dense(8), layers.Dense(8), keras.Input((8,))
    return keras.Model(inputs, zoo.Recompute(lambda x: second(gated(first(x))))(inputs))


def subclassed():
    model = Subclassed()
    model(np.zeros((1, 8), np.float32))
    return model


def unet():
    return zoo.unet((None, None, 2), classes=3, filters=4, depth=2, norm="group")


def volume_unet():
    return zoo.unet((None, None, None, 1), filters=2, depth=1)


def language_model():
    """Long and wide enough for its attention and its logits to run in tiles."""
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(1024, 8)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.3)(x, x, use_causal_mask=True))
    return keras.Model({"tokens": tokens}, layers.Dense(1024)(x))


def masked_bert():
    return zoo.bert(depth=1, width=8, heads=2, hidden=12, vocabulary_size=20, max_length=80, masked_lm=True)


@dataclasses.dataclass(frozen=True)
class Case:
    plain: Callable[[], keras.Model]
    inputs: Any
    """The shapes of a batch, nested as the model takes it."""
    policy: Any = False
    tiling: tuple[int, str | None] | None = None
    has_gradients: bool = True
    has_config: bool = True
    """Whether the whole model can be saved, and not only its weights."""

    def build(self):
        model = self.plain()
        if self.tiling:
            model = zoo.stream(model, *self.tiling)
        return model if self.policy is False else zoo.checkpoint(model, self.policy)


_TOKENS = dict.fromkeys(("token_ids", "segment_ids", "padding_mask"), (2, 70))  # more than one tile of rows
CASES = {
    "densenet": Case(densenet, (4, 8, 8, 3)),
    "resnet50": Case(resnet50, (2, 32, 32, 3), has_gradients=False),
    "bert": Case(bert, _TOKENS),
    "cyclegan": Case(cyclegan, [(1, 25, 26, 3)] * 2, has_gradients=False),
    "recompute": Case(recompute, (6, 8)),
    "recompute_closure": Case(recompute_closure, (6, 8), has_config=False),
    "policy_true": Case(densenet, (4, 8, 8, 3), True),
    "policy_speed": Case(sequence_blocks, (2, 70, 8), "speed"),
    "policy_memory": Case(bert, _TOKENS, "memory"),
    "policy_names": Case(residual, (4, 8, 8, 3), ("block0_out", "block1_out")),
    "policy_budget": Case(residual, (4, 8, 8, 3), zoo.Budget("115MiB", 64, input_shape=(64, 64, 3))),
    "subclassed": Case(subclassed, (6, 8), True),
    "subclassed_budget": Case(subclassed, (6, 8), zoo.Budget("150MiB", 65536, input_shape=(8,))),
    "streamed": Case(frozen_residual, (2, 21, 18, 3), True, tiling=(8, "block1_out")),
    "unet": Case(unet, (2, 13, 10, 2), True),
    "streamed_unet": Case(volume_unet, (1, 19, 10, 9, 1), tiling=(8, None)),
    "streamed_live": Case(residual, (2, 21, 18, 3), True, tiling=(8, "block0_out")),
    "language_memory": Case(language_model, {"tokens": (1, 140)}, "memory"),
    "masked_bert": Case(masked_bert, _TOKENS, "memory"),
}


def inputs_of(case, recorded):
    if isinstance(case.inputs, dict):
        return {name: keras.ops.convert_to_tensor(recorded[name]) for name in case.inputs}
    return (
        tuple(map(keras.ops.convert_to_tensor, recorded["x"]))
        if isinstance(case.inputs, list)
        else keras.ops.convert_to_tensor(recorded["x"])
    )


def outputs(model, inputs):
    return [np.asarray(output) for output in keras.tree.flatten(model(inputs, training=False))]


def scores(gan, inputs):
    return np.stack([gan.discriminator_a(inputs[0]), gan.discriminator_b(inputs[1])])


def gradients(model, inputs, traced=False):
    """Those of a training pass. Files do not hold dropout's seeds, so it sets them first."""
    import tensorflow as tf  # whose dropout masks they were recorded with

    seeds = [variable for variable in model.variables if variable.name.startswith("seed_generator")]
    for number, seed in enumerate(seeds, 1):
        seed.assign(np.array([number, 0], seed.dtype))

    def step(inputs):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(inputs, training=True)))
        return [tf.convert_to_tensor(each) for each in tape.gradient(loss, model.trainable_weights)]

    return [each.numpy() for each in (tf.function(step) if traced else step)(inputs)]
