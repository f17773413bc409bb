"""Attention that was not written for tiles, under "memory", against the plain model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import zoo
from tests.networks import outputs_and_gradients
from tests.tiles import LENGTH, assert_close, attention_matrices, from_same_state, small_tiles, traced  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_tiles")


class Written(layers.Layer):
    """Attention as a tutorial writes it. `edit` changes the scores, and `after` their softmax."""

    def __init__(self, edit=lambda scores: scores, after=lambda weights: weights):
        super().__init__()
        self.edit, self.after, self.project = edit, after, layers.Dense(12)

    def build(self, shape):
        self.project.build(shape)

    def call(self, x):
        queries, keys, values = tf.split(self.project(x), 3, axis=-1)
        weights = tf.nn.softmax(self.edit(tf.matmul(queries, keys, transpose_b=True) / 2))
        return tf.matmul(self.after(weights), values)

    def compute_output_shape(self, shape):
        return (*shape[:2], 4)


def band(scores):
    length = tf.shape(scores)[-1]
    return tf.linalg.band_part(tf.ones((length, length)), 4, 1)


def window(scores):
    return scores - 1e9 * (1 - band(scores))


def to_parents(scores):
    length = tf.shape(scores)[-1]
    return scores + 3 * tf.transpose(tf.one_hot(tf.range(length) // 2, length))


def by_distance(scores):
    positions = tf.range(tf.shape(scores)[-1])
    return scores + tf.gather(tf.linspace(0.0, -3.0, LENGTH), tf.abs(positions[:, None] - positions))


@tf.custom_gradient
def doubling_the_gradient(x):
    return tf.identity(x), lambda dy: 2 * dy


TILED = {
    "padded and causal": lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True),
    "dropout": lambda x: layers.MultiHeadAttention(2, 4, dropout=0.3)(x, x, use_causal_mask=True),
    "grouped": lambda x: layers.GroupQueryAttention(4, 4, 2, dropout=0.3)(x, x, use_causal_mask=True),
    "cross": lambda x: layers.MultiHeadAttention(2, 4)(x, ops.flip(x, 1)),
    "dot product": lambda x: layers.Attention(use_scale=True, dropout=0.2)([x, x * 2], use_causal_mask=True),
    "sliding window": lambda x: Written(window)(x),
    "the last row for all": lambda x: Written(lambda scores: scores + 3 * band(scores)[-1:])(x),
    "the first row for all": lambda x: Written(lambda scores: scores + 3 * band(scores)[:1])(x),
    "classes as rows": lambda x: Written(to_parents)(x),
    "bias by distance": lambda x: Written(by_distance)(x),
    "renormalised": lambda x: Written(after=lambda w: w**2 / tf.reduce_sum(w**2, -1, keepdims=True))(x),
}
WHOLE = {
    "rows are mixed": lambda x: Written(lambda scores: scores - tf.reduce_mean(scores, -2, keepdims=True))(x),
    "transposed": lambda x: Written(after=lambda weights: weights + tf.linalg.matrix_transpose(weights))(x),
    "unknown operation": lambda x: Written(tf.math.atan)(x),
    "a choice": lambda x: Written(after=lambda weights: weights * tf.cast(weights > 0.02, weights.dtype))(x),
    "own gradient": lambda x: Written(after=doubling_the_gradient)(x),
}


def model_with(attend, length=LENGTH):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True, embeddings_initializer="normal")(tokens)
    return keras.Model(tokens, layers.Dense(3)(attend(layers.LayerNormalization()(x))))


def tokens(batch=3):
    values = np.random.default_rng(0).integers(1, 9, (batch, LENGTH), dtype="int32")
    values[1:, -5:] = 0
    return tf.constant(values)


def step_of(model):
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = ops.sum(ops.sin(ops.cast(y, "float32")))
        return y, tape.gradient(loss, model.trainable_weights)

    return step


def compare(plain, model=None, step_of=step_of, tolerance=2e-5, **options):
    """Returns the checkpointed model's step."""
    x = tokens()
    own, reference = (traced(step_of(m), x, **options) for m in (model or zoo.checkpoint(plain, "memory"), plain))
    assert attention_matrices(reference)
    assert_close(*from_same_state(plain, lambda: own(x), lambda: reference(x)), tolerance)
    return own


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    ("name", "open_axes"), [("dropout", 0), ("padded and causal", 0), *((name, 2) for name in TILED)]
)
def test_the_matrix_never_exists(name, open_axes):
    plain = model_with(TILED[name], None if open_axes else LENGTH)
    model = zoo.checkpoint(plain, "memory")
    assert "attention in tiles" in str(model.plan)
    assert not attention_matrices(compare(plain, model, open_axes=open_axes))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*finds nothing in")
@pytest.mark.parametrize("name", WHOLE)
def test_what_cannot_be_tiled_is_whole_and_the_plan_says_so(name):
    plain = model_with(WHOLE[name])
    model = zoo.checkpoint(plain, "memory")
    assert "attention whole" in str(model.plan) and "in tiles" not in str(model.plan)
    assert attention_matrices(compare(plain, model))


@pytest.mark.parametrize(("policy", "xla"), [("float32", True), ("mixed_bfloat16", True), ("mixed_float16", False)])
def test_dropout_keeps_the_plain_masks_under_xla_and_in_half_precision(policy, xla):
    plain = model_with(lambda x: layers.MultiHeadAttention(2, 4, dropout=0.5, dtype=policy)(x, x))
    own = compare(plain, xla=xla, open_axes=1, tolerance=2e-5 if policy == "float32" else 3e-2)
    assert not attention_matrices(own)


def test_what_gets_no_gradient_in_the_plain_model_gets_none_in_tiles():
    """With zeros in their place, an optimizer would decay the weights."""

    class Frozen(layers.Layer):
        def build(self, shape):
            self.keys, self.values = layers.Dense(8, name="keys"), layers.Dense(8)

        def call(self, x):
            scores = tf.matmul(x, self.keys(x), transpose_b=True)
            return tf.matmul(tf.nn.softmax(tf.stop_gradient(scores)), self.values(x))

    plain = model_with(Frozen())
    own = compare(plain)
    assert not attention_matrices(own)
    without = [
        w.path.split("/")[-2] for w, g in zip(plain.trainable_weights, own(tokens())[1], strict=True) if g is None
    ]
    assert without == ["keys", "keys"]


def test_a_subclassed_model_is_tiled_with_and_without_a_gradient():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.attend = layers.Embedding(9, 8), layers.MultiHeadAttention(2, 4, dropout=0.2)

        def call(self, x):
            x = ops.tanh(20 * self.embed(x))
            return x + self.attend(x, x, use_causal_mask=True)

    plain = Model()
    plain(tokens())
    model = zoo.checkpoint(plain, "memory")
    assert not attention_matrices(compare(plain, model))
    assert "attention in tiles" in str(model.plan)
    assert not attention_matrices(traced(model, tokens()))


def test_gradients_from_outside_the_trace_and_of_second_order():
    plain = model_with(TILED["padded and causal"])

    def from_outside(model):
        forward = tf.function(lambda x: model(x, training=True))
        with tf.GradientTape() as tape:
            loss = ops.sum(ops.sin(forward(tokens())))
        return tape.gradient(loss, model.trainable_weights)

    def penalty_of(model):
        def step(x):
            with tf.GradientTape() as tape:
                penalty = 1e-3 * sum(ops.sum(tf.square(g)) for g in step_of(model)(x)[1][1:])
            return tape.gradient(penalty, model.trainable_weights)

        return step

    model = zoo.checkpoint(plain, "memory")
    assert_close(*from_same_state(plain, lambda: from_outside(model), lambda: from_outside(plain)))
    compare(plain, model, penalty_of)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gradient_with_respect_to_the_weights_of_attention_is_not_lost():
    seen = []
    plain = model_with(lambda x: Written(after=lambda weights: seen.append(weights) or weights)(x))

    def saliency_of(model):
        def step(x):
            with tf.GradientTape() as tape:
                loss = ops.sum(ops.sin(model(x, training=True)))
            return seen[-1] * tape.gradient(loss, seen[-1])

        return step

    compare(plain, step_of=saliency_of)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*finds nothing in")
def test_an_open_size_is_not_followed_through_a_whole_unrolled_loop():
    class Unrolled(layers.Layer):
        def call(self, x):
            for _ in range(400):
                x = -x
            return tf.reshape(x, (tf.shape(x)[0], 2, 1))

    model, x = keras.Sequential([keras.Input((2,)), Unrolled()]), tf.ones((3, 2))
    np.testing.assert_array_equal(traced(zoo.checkpoint(model, "memory"), x, open_axes=1)(x), model(x))


def test_no_backward_loop_starts_before_its_gradient():
    """A causal mask needs no input, so each loop would otherwise make its first tile's at once, and hold it."""
    x = keras.Input((LENGTH, 8))
    model = zoo.checkpoint(keras.Model(x, layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)), "memory")
    graph = traced(lambda x: outputs_and_gradients(model, x), tf.zeros((2, LENGTH, 8))).graph
    loops = [op for op in graph.get_operations() if "While" in op.type and "gradient_tape" in op.name]
    assert loops and all(op.inputs[0].op.control_inputs for op in loops)  # which is its counter


def test_a_learnt_table_of_biases_keeps_its_sparse_gradient_which_adam_treats_otherwise():
    class Relative(Written):
        def __init__(self):
            super().__init__(self.biased)
            self.table = self.add_weight((LENGTH,), "normal")

        def biased(self, scores):
            positions = tf.range(tf.shape(scores)[-1])
            return scores + ops.take(self.table, tf.abs(positions[:, None] - positions), axis=0)

    plain = model_with(lambda x: Relative()(x))
    for model in (plain, zoo.checkpoint(plain, "memory")):
        gradients = traced(step_of(model), tokens())(tokens())[1]
        assert sum(isinstance(each, tf.IndexedSlices) for each in gradients) == 2  # with the embedding's
    assert "attention in tiles" in str(model.plan)
