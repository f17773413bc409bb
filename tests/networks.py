"""Small networks of stock Keras layers, and the comparisons that many tests make."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import zoo
from zoo.backend import keras_private, replay_count, state
from zoo.engine import dry_run, replay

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


def assert_same(model, x, mode="graph", reference=None, training=True, recomputes=True):
    """A pass of `model` replays or tiles something, and has the values of the plain pass, or of `reference`'s.

    Now and then rounding tips a ReLU, which moves gradients by far more than the last digit. Then they must still be
    near, and `zoo.verify` must show in float64 that it was only rounding.
    """
    plain, x = model if reference is None else reference, keras.tree.map_structure(tf.convert_to_tensor, x)
    for each in (model, plain):
        if not each.built:
            keras_private.symbolic_result(each, (x,), {})
    for own, other in zip(_variables(model), _variables(plain), strict=True):
        other.assign(own)
    with replay_count.counting() as replayed:
        actual = _training_pass(model, x, mode, training)
    with replay.disabled() if reference is None else contextlib.nullcontext():
        expected = _training_pass(plain, x, mode, training)
    assert bool(replayed) == recomputes, f"{len(replayed)} segments were replayed or tiled"

    is_half = any(layer.compute_dtype.endswith("16") for layer in keras_private.sublayers(model))
    tight, near = (2e-3, 0.1) if is_half else (1e-4, 0.02)
    errors = {kind: _errors(actual[kind], expected[kind]) for kind in expected}
    assert all(overall <= near for overall, _ in errors.values()), errors
    if any(worst > tight for _, worst in errors.values()):
        report = zoo.verify(model, x, reference=reference, mode=mode, training=training)
        assert report.ok, report


def _variables(model):
    """In an order that wrapping a layer does not change."""
    weights = set(map(id, model.weights))
    return sorted(model.variables, key=lambda variable: (not variable.trainable, id(variable) not in weights))


def _training_pass(model, x, mode, training):
    """Its results by kind. The variables are put back."""

    def floats(nest):
        return [each for each in tf.nest.flatten(nest, expand_composites=True) if each.dtype.is_floating]

    def compute(x):
        with tf.GradientTape() as tape:
            tape.watch(floats(x))
            y, losses = model(x, training=training), model.losses
            loss = sum(_projection(each) for each in floats([y, losses]))
        of_inputs, of_weights = tape.gradient(loss, [floats(x), [weight.value for weight in model.trainable_weights]])
        return {"outputs": y, "losses": losses, "input gradients": of_inputs, "weight gradients": of_weights}

    variables = [*_variables(model), keras_private.global_seed()]
    before = [variable.numpy() for variable in variables]
    with state.Snapshot(variable.value for variable in variables) as snapshot, snapshot.adding_all_used():
        with dry_run.python_undone([model]):
            results = in_mode(compute, mode)(x)
        results["changes"] = [variable.numpy() - old for variable, old in zip(variables, before, strict=True)]
    return results


def _projection(y):
    """A fixed one, of about unit length."""
    size = tf.size(y)
    direction = tf.sin(tf.cast(tf.range(1, size + 1) % 97, tf.float32)) * tf.math.rsqrt(tf.cast(size, tf.float32))
    return tf.reduce_sum(tf.cast(tf.reshape(y, [-1]), tf.float32) * direction)


def _errors(actual, expected):
    """The relative error of all float tensors together, and of the worst one. All else must be equal."""
    distances, norms = [], []
    for own, plain in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert (own is None) == (plain is None)
        if plain is None:
            continue
        own, plain = tf.convert_to_tensor(own), tf.convert_to_tensor(plain)
        assert (own.shape, own.dtype) == (plain.shape, plain.dtype)
        if plain.dtype.is_floating:
            own, plain = np.asarray(own, "float64"), np.asarray(plain, "float64")
            assert np.isfinite(own).all() and np.isfinite(plain).all()
            distances.append(np.linalg.norm(own - plain))
            norms.append(np.linalg.norm(plain))
        else:
            np.testing.assert_array_equal(own, plain)
    if not any(distances):
        return 0.0, 0.0
    total = np.linalg.norm(norms)
    # The gradient of a bias before a norm is nothing but rounding, so no tensor is held to its own size alone.
    return np.linalg.norm(distances) / total, np.max(distances / np.maximum(norms, 0.01 * total))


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
