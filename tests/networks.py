"""Small networks of stock Keras layers, and the comparisons that many tests make."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import zoo

MODES = ["eager", "graph", "xla"]
POLICIES = [True, "speed", "memory"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@contextlib.contextmanager
def precision(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def residual(blocks=3, width=8, size=8, dropout=0.2):
    images = keras.Input((size, size, 3))
    x = layers.Conv2D(width, 3, padding="same", name="stem")(images)
    for block in range(blocks):
        y = x
        for _ in range(2):
            y = layers.Conv2D(width, 1)(layers.ReLU()(layers.BatchNormalization(momentum=0.8)(y)))
        x = layers.Add(name=f"block{block}_out")([x, layers.Dropout(dropout)(y)])
    return keras.Model(images, layers.Dense(4, name="head")(layers.GlobalAveragePooling2D()(x)), name="residual")


def mlp(blocks=8, width=256):
    parts = [keras.Input((width,))]
    for _ in range(blocks):
        parts += [layers.Dense(width), layers.LayerNormalization(), layers.Activation("tanh")]
    return keras.Sequential(parts, name="mlp")


def chain(blocks=16, width=64):
    """Many activations from few operations, which are quick to trace."""
    parts = [keras.Input((width,))]
    for _ in range(blocks):
        parts += [layers.Dense(width, use_bias=False), layers.Activation("tanh"), layers.Activation("sigmoid")]
    return keras.Sequential(parts)


def assert_same(model, x, mode="eager", reference=None, **options):
    report = zoo.verify(model, x, reference=reference, mode=mode, **options)
    assert report.ok, report


def assert_close(actual, expected, tolerance=1e-5):
    """Two nests of tensors agree, relative to the size of the whole."""
    actual, expected = (
        [np.asarray(tf.convert_to_tensor(x), "float64") for x in keras.tree.flatten(nest)]
        for nest in (actual, expected)
    )
    assert [x.shape for x in actual] == [x.shape for x in expected]
    size = np.sqrt(sum(np.sum(x**2) for x in expected))
    assert size > 0
    error = np.sqrt(sum(np.sum((a - b) ** 2) for a, b in zip(actual, expected, strict=True))) / size
    assert error <= tolerance, f"a relative error of {error:.1e}"


def in_mode(fn, mode):
    return fn if mode == "eager" else tf.function(fn, jit_compile=mode == "xla", autograph=False)


def outputs_and_gradients(model, x, mode="eager", training=True):
    """The outputs, and the gradients of a fixed projection of them for the input and the weights."""

    def compute(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=training)
            direction = tf.reshape(tf.sin(tf.range(tf.size(y), dtype=tf.float32) % 97), tf.shape(y))
            loss = tf.reduce_sum(tf.cast(y, tf.float32) * direction)
        return y, tape.gradient(loss, [x, *model.trainable_weights])

    return in_mode(compute, mode)(tf.convert_to_tensor(x))


def activation_peak(model, batch_size, **options):
    """The allocator's peak without what stays between steps."""
    report = zoo.profile(model, batch_size, steps=1, **options)
    return report.peak_bytes - report.held_bytes
