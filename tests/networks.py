"""Small networks of stock Keras layers, and the comparisons that many tests make."""

import contextlib

import keras
import numpy as np
from keras import layers, ops

import zoo
from tests.backends import ON_JAX, tf
from zoo.backend import autodiff, keras_private, programs, replay_count, state, structure, tensors
from zoo.engine import dry_run, replay

MODES = ["xla"] if ON_JAX else ["eager", "graph", "xla"]  # JAX has no graphs, and eagerly it compiles each operation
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
    plain, x = model if reference is None else reference, keras.tree.map_structure(tensors.dense, x)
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
        return list(filter(autodiff.is_differentiable, structure.split(nest)[1]))

    skeleton, given = structure.split(x)

    def compute(*given):
        def forward(*varied):
            remaining = iter(varied)
            own = [next(remaining) if autodiff.is_differentiable(each) else each for each in given]
            y, losses = model(structure.join(skeleton, own), training=training), model.losses
            return sum(_projection(each) for each in floats([y, losses])), {"outputs": y, "losses": losses}

        count = len(model.trainable_weights)
        gradients, results = autodiff.gradients_of(forward, model.trainable_weights, floats(given))
        return {**results, "input gradients": gradients[count:], "weight gradients": gradients[:count]}

    variables = [*_variables(model), keras_private.global_seed()]
    before = [variable.numpy() for variable in variables]
    with state.Snapshot(map(state.variable_of, variables)) as snapshot, snapshot.adding_all_used():
        with dry_run.python_undone([model]):
            results = run_in_mode(compute, given, mode, variables)
        results["changes"] = [variable.numpy() - old for variable, old in zip(variables, before, strict=True)]
    return results


def run_in_mode(fn, inputs, mode, variables):
    """On JAX every mode is XLA's, as in `MODES`."""
    return (fn if mode == "eager" and not ON_JAX else programs.trace(fn, inputs, mode == "xla", variables))(*inputs)


def _direction(y, first=0):
    return ops.reshape(ops.sin(ops.cast(ops.mod(ops.arange(ops.size(y)) + first, 97), "float32")), ops.shape(y))


def _projection(y):
    """A fixed one, of about unit length."""
    return ops.sum(ops.cast(y, "float32") * _direction(y, 1)) * ops.rsqrt(ops.cast(ops.size(y), "float32"))


def _errors(actual, expected):
    """The relative error of all float tensors together, and of the worst one. All else must be equal."""
    distances, norms = [], []
    for own, plain in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert (own is None) == (plain is None)
        if plain is None:
            continue
        own, plain = tensors.dense(own), tensors.dense(plain)
        assert (own.shape, own.dtype) == (plain.shape, plain.dtype)
        if autodiff.is_differentiable(plain):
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
        [np.asarray(tensors.dense(x), "float64") for x in keras.tree.flatten(nest)] for nest in (actual, expected)
    )
    assert [x.shape for x in actual] == [x.shape for x in expected]
    size = np.sqrt(sum(np.sum(x**2) for x in expected))
    assert size > 0
    error = np.sqrt(sum(np.sum((a - b) ** 2) for a, b in zip(actual, expected, strict=True))) / size
    assert error <= tolerance, f"a relative error of {error:.1e}"


def in_mode(fn, mode):
    return fn if mode == "eager" else tf.function(fn, jit_compile=mode == "xla", autograph=False)


def outputs_and_gradients(model, x, mode=MODES[0], training=True):
    """The outputs, and the gradients of a fixed projection of them for the input and the weights."""

    def forward(x):
        y = model(x, training=training)
        return ops.sum(ops.cast(y, "float32") * _direction(y)), y

    def compute(x):
        gradients, y = autodiff.gradients_of(forward, model.trainable_weights, [x])
        return y, [gradients[-1], *gradients[:-1]]

    return run_in_mode(compute, [tensors.dense(x)], mode, model.variables)


def activation_peak(model, batch_size, **options):
    """The allocator's peak without what stays between steps."""
    report = zoo.profile(model, batch_size, steps=1, **options)
    return report.peak_bytes - report.held_bytes


def peak_for_a_budget(model, batch_size, steps=1, **options):
    """On JAX a budget is estimated for a GPU. It leaves out CUDA's own memory, such as cuBLAS's 4 MiB on a T4."""
    card, of_cuda = ("T4", 4 * 2**20) if ON_JAX else (None, 0)
    return zoo.profile(model, batch_size, steps=steps, card=card, **options).peak_bytes - of_cuda
