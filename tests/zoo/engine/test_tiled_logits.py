"""The projection, the loss and the metrics in tiles, against the plain model's steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops

import zoo
from benchmarks.sections.meter import fit_peak
from benchmarks.stock import language_model
from tests.tiles import LENGTH, VOCABULARY, assert_close, computed, from_same_state, logits, small_tiles, traced  # noqa: F401
from zoo.backend import allocator, bytes_of
from zoo.blocks.layers import Dense

pytestmark = pytest.mark.usefixtures("small_tiles")


class Tied(layers.Embedding):
    def call(self, x):
        if x.dtype.is_integer:
            return super().call(x)
        return 3 * ops.tanh(ops.matmul(x, ops.transpose(self.embeddings)) / 3)

    def compute_output_spec(self, x):
        return super().compute_output_spec(x) if "int" in x.dtype else keras.KerasTensor((*x.shape[:2], VOCABULARY))


HEADS = {
    "dense": lambda x, _, dtype: layers.Dense(VOCABULARY, dtype=dtype)(x),
    "tied, with a soft cap": lambda x, embedding, _: embedding(x),
    "flattening": lambda x, *_: Dense(VOCABULARY)(x),
    "softmax": lambda x, *_: layers.Softmax()(layers.EinsumDense("abc,cd->abd", (None, VOCABULARY), bias_axes="d")(x)),
}


def model_with(head="dense", length=LENGTH, dtype=None):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((length,), dtype="int32")
    embedding = Tied(VOCABULARY, 8, mask_zero=head == "dense", embeddings_initializer="normal")
    x = layers.Dense(8, "gelu", dtype=dtype)(layers.LayerNormalization()(embedding(tokens)))
    return keras.Model(tokens, HEADS[head](x, embedding, dtype))


def batch(size=4):
    random = np.random.default_rng(0)
    x = random.integers(1, VOCABULARY, (size, LENGTH), dtype="int32")
    x[1:, -4:] = 0
    return tuple(map(tf.constant, (x, np.roll(x, 1, 1) % 3, random.random(x.shape, "float32"))))


def entropy(**options):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def compare(plain, settings, data=None, step="train_step", tolerance=2e-5, **options):
    """Takes one step of each model from the same weights. Returns the checkpointed one's."""
    data, steps = data or batch(), []
    for model in (zoo.checkpoint(plain, "memory"), zoo.checkpoint(plain, False)):
        model.compile(**{"optimizer": keras.optimizers.SGD(0.5), **settings()})
        model._symbolic_build(data_batch=data)
        steps.append(traced(getattr(model, step), data, **options))
    assert logits(steps[1])
    assert_close(*from_same_state(plain, *(lambda each=each: each(data) for each in steps)), tolerance)
    return steps[0]


@pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")
@pytest.mark.parametrize(("head", "open_axes"), [("dense", 0), *((head, 2) for head in HEADS)])
def test_the_logits_never_exist(head, open_axes):
    def settings():
        loss = losses.SparseCategoricalCrossentropy(from_logits=head != "softmax")
        return {"loss": loss, "metrics": [metrics.SparseTopKCategoricalAccuracy(9)], "weighted_metrics": ["accuracy"]}

    plain = model_with(head, None if open_axes else LENGTH)
    assert not logits(compare(plain, settings, open_axes=open_axes))


def shifted(y, scores):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(y[:, 1:], "int32"), scores[:, :-1]))


def dropping(y, scores):
    return entropy()(tf.boolean_mask(y[:, 1:], y[:, 1:] > 0), tf.boolean_mask(scores[:, :-1], y[:, 1:] > 0))


def by_hand(y, scores):
    picked = ops.take_along_axis(ops.log_softmax(scores), ops.cast(y, "int32")[..., None], axis=-1)[..., 0]
    return 0.1 * ops.logsumexp(scores, axis=-1) ** 2 + ops.mean(scores[:, 1:] ** 2) - picked


LOSSES = {
    "ignore_class": lambda: entropy(ignore_class=1),
    "sum": lambda: entropy(reduction="sum"),
    "weighted mean": lambda: entropy(reduction="mean_with_sample_weight"),
    "one-hot": lambda: lambda y, z: losses.categorical_crossentropy(ops.one_hot(y, VOCABULARY), z, True, 0.1),
    "shifted": lambda: shifted,
    "cut to an open size": lambda: (
        lambda y, z: tf.reduce_mean(tf.slice(z, [0, 1, 0], [-1, tf.shape(z)[1] - 1, 9]) ** 2)
    ),
    "by hand": lambda: by_hand,
    "a temperature for each example": lambda: lambda y, z: entropy()(y, z / tf.cast(y[:, :1, None] + 1, z.dtype)),
    "without the ignored rows": lambda: dropping,
}


@pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss(name):
    plain, data = model_with("tied, with a soft cap"), batch()[: 2 if name in ("shifted", "cut to an open size") else 3]
    assert not logits(compare(plain, lambda: {"loss": LOSSES[name]()}, data, open_axes=1))


@pytest.mark.parametrize(("dtype", "xla"), [("float32", True), ("mixed_float16", False), ("mixed_bfloat16", True)])
def test_xla_and_mixed_precision(dtype, xla):
    def settings():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5), initial_scale=128.0)
        return {"optimizer": optimizer, "loss": entropy(ignore_class=1), "weighted_metrics": ["accuracy"]}

    tolerance = 2e-5 if dtype == "float32" else 1e-2
    assert not logits(compare(model_with(dtype=dtype), settings, xla=xla, open_axes=1, tolerance=tolerance))


def test_dropped_rows_under_xla():
    assert not logits(compare(model_with("flattening"), lambda: {"loss": dropping}, batch()[:2], xla=True))


def products(function):
    """How many products with the head's kernel a traced step holds in its loops, after TensorFlow has pruned it."""
    bodies = [y.op.get_attr("body").name for y in computed(function) if y.op.type.endswith("While")]
    graphs = (function.graph._get_function(name).cached_definition for name in set(bodies))
    return sum("MatMul" in node.op for graph in graphs for node in graph.node_def)


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_head_costs_the_products_of_the_plain_step(is_trained):
    plain = model_with()
    plain.layers[-1].trainable = is_trained
    assert products(compare(plain, lambda: {"loss": entropy(), "weighted_metrics": ["accuracy"]})) == 2 + is_trained


def test_gradients_from_outside_the_trace_of_second_order_and_of_the_logits():
    """A sample weight of zero has a gradient, for which its row is needed."""
    model, (x, y, weight) = model_with("flattening"), batch()
    kernel, weight = model.layers[-1].kernel, tf.round(weight)

    def results(apply):
        @tf.function
        def inner(weight):
            with tf.GradientTape(persistent=True) as tape:
                loss = apply(entropy(), y, scores := model(x), weight)
            return loss + tf.reduce_sum(tape.gradient(loss, kernel) ** 2), tape.gradient(loss, scores)

        with tf.GradientTape() as tape:
            tape.watch(weight)
            total, of_logits = inner(weight)
        return total, of_logits, tape.gradient(total, [weight, *model.trainable_weights])

    plain = lambda loss, *arguments: loss(*arguments)  # noqa: E731
    assert_close(*from_same_state(model, lambda: results(zoo.tiled_loss), lambda: results(plain)))


def test_evaluate_is_tiled_and_a_call_still_returns_logits():
    plain = model_with()
    assert not logits(compare(plain, lambda: {"loss": entropy(), "metrics": ["accuracy"]}, step="test_step"))
    model, x = zoo.checkpoint(plain, "memory"), batch()[0]
    [row] = (row for row in model.plan.rows if "logits in tiles" in row.action)
    assert row.plain_bytes > 2 * row.held_bytes
    np.testing.assert_allclose(model.predict_on_batch(x), plain(x), atol=1e-6)


def spread(_, scores):
    return ops.mean(ops.std(scores, axis=1), axis=-1, keepdims=True)


@pytest.mark.parametrize("kind", ["loss", "metric"])
def test_what_mixes_rows_gets_the_whole_logits_and_is_named(kind):
    settings = {"loss": spread} if kind == "loss" else {"loss": entropy(), "metrics": [spread]}
    with pytest.warns(zoo.KeptLayerWarning, match=f"The {kind} 'spread' is not a sum over rows"):
        assert logits(compare(model_with("flattening"), lambda: settings, batch()[:2]))


def test_a_custom_loop_on_a_plain_model():
    model, data = model_with(), batch()

    def step_with(apply):
        def step(x, y, weight):
            with tf.GradientTape(persistent=True) as tape:
                scores = model(x, training=True)
                loss = apply(entropy(), y, scores, weight)
            return loss, tape.gradient(loss, model.trainable_weights)

        return traced(step, *data)

    own, plain = step_with(zoo.tiled_loss), step_with(lambda loss, *arguments: loss(*arguments))
    assert not logits(own)
    assert_close(*from_same_state(model, lambda: own(*data), lambda: plain(*data)))
    with pytest.warns(zoo.KeptLayerWarning, match="saves nothing in eager mode"):
        assert np.isclose(zoo.tiled_loss(entropy(), data[1], model(data[0]), data[2]), plain(*data)[0])


def test_a_budget_takes_tiles_when_it_must_and_keeps_them_in_its_file(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setattr("zoo.backend.row_sizes.LOGITS_IN_TILE", 2**20)
    plain, tokens = language_model(512, 8000, depth=1, width=32, heads=4), np.ones((2, 512), "int32")
    plain.compile("sgd", entropy(), metrics=["accuracy"])
    assert "in tiles" not in str(zoo.checkpoint(plain, zoo.Budget("1GiB", 2)).plan)
    model = zoo.checkpoint(plain, zoo.Budget("50MiB", 2))
    assert "slices" not in str(model.plan)
    assert fit_peak(model, tokens, tokens, None) < 50 * 2**20 < zoo.profile(plain, 2, steps=1).peak_bytes
    model.save(tmp_path / "model.keras")
    assert "logits in tiles" in str(keras.models.load_model(tmp_path / "model.keras").plan)


@pytest.mark.filterwarnings("ignore::zoo.KeptLayerWarning")
def test_one_row_that_is_broadcast_over_an_open_length():
    settings = {"loss": lambda _, scores: ops.sum(ops.square(scores - scores[:, :1]), -1)}
    compare(model_with("flattening", None), lambda: settings, open_axes=2)


def test_a_half_precision_gradient_is_summed_over_tiles_in_float32(monkeypatch):
    monkeypatch.setattr("zoo.backend.row_sizes.LOGITS_IN_TILE", VOCABULARY)
    hidden, kernel = tf.ones((1, 600, 2), "bfloat16"), tf.ones((2, VOCABULARY), "bfloat16")

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            loss = zoo.tiled_loss(lambda _, scores: tf.reduce_sum(scores, -1), None, hidden @ kernel)
        return tape.gradient(loss, kernel)

    assert float(gradient()[0, 0]) == 600  # a sum of ones in bfloat16 stops at 256


def test_a_frozen_projection_gets_no_gradient_and_a_traced_loop_can_be_compiled_later(monkeypatch):
    monkeypatch.setattr("zoo.backend.row_sizes.LOGITS_IN_TILE", 2**18)
    hidden, kernel, targets = tf.ones((1, 64, 128)), tf.Variable(tf.ones((128, 2**15))), tf.zeros((1, 64))

    def gradient(hidden):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(hidden)
            loss = zoo.tiled_loss(entropy(), targets, hidden @ kernel)
        return loss, tape.gradient(loss, hidden)

    step = traced(gradient, hidden)
    assert_close(tf.function(lambda x: step(x), jit_compile=True)(hidden), step(hidden), 1e-4)
    allocator.reset_peak()
    before = allocator.in_use()
    step(hidden)
    assert allocator.peak() - before < bytes_of(kernel)
