"""`zoo.Recompute` changes nothing about a call but its memory."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import zoo
from tests.networks import MODES, activation_peak, assert_close, assert_same, in_mode, normal, precision


def pair(inner, *inputs, call=lambda layer, *x: layer(*x)):
    """A model around `Recompute(inner)`, and one around `inner` itself."""
    structure = inputs[0] if len(inputs) == 1 else list(inputs)
    return [keras.Model(structure, call(layer, *inputs)) for layer in (zoo.Recompute(inner), inner)]


def stateful_block():
    noise = [layers.Dropout(0.4), layers.GaussianNoise(0.1), layers.GaussianDropout(0.2)]
    return keras.Sequential([layers.Dense(8), layers.BatchNormalization(), layers.ReLU(), *noise, layers.Dense(3)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_batch_norm_and_random_layers(mode, policy):
    with precision(policy):
        model, plain = pair(stateful_block(), keras.Input((5,)))
    assert_same(model, normal(16, 5), mode, plain)


@pytest.mark.parametrize(("frozen", "training"), [(True, True), (False, False)])
def test_frozen_and_inference_batch_norm(frozen, training):
    block = stateful_block()
    model, plain = pair(block, keras.Input((5,)))
    block.layers[1].trainable = not frozen
    block.layers[1].moving_mean.assign(normal(8))
    assert_same(model, normal(16, 5), reference=plain, training=training)


def test_random_image_layers():
    augment = [layers.RandomFlip(), layers.RandomContrast(0.5), layers.SpatialDropout2D(0.3)]
    model, plain = pair(keras.Sequential([layers.Conv2D(3, 3), *augment, layers.Conv2D(2, 3)]), keras.Input((8, 8, 3)))
    assert_same(model, normal(4, 8, 8, 3), reference=plain)


@pytest.mark.parametrize("mode", MODES)
def test_each_step_draws_a_new_mask_and_replays_it(mode):
    layer, x = zoo.Recompute(layers.Dropout(0.5)), tf.ones((4, 64))

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, x)

    step = in_mode(step, mode)
    (first, gradient), (second, _) = step(), step()
    np.testing.assert_array_equal(first, gradient)
    assert not np.array_equal(first, second)


def test_a_float32_layer_inside_mixed_precision_is_not_rounded():
    with precision("mixed_float16"):
        model, plain = pair(layers.Dense(3, dtype="float32"), keras.Input((5,)), call=lambda f, x: f(x))
    report = zoo.verify(model, normal(4, 5), reference=plain)
    assert report.outputs.error == report.weight_gradients.error == 0


@pytest.mark.parametrize("mode", MODES)
def test_masks_go_in_and_come_out(mode):
    embed, pool = layers.Embedding(9, 4, mask_zero=True), layers.GlobalAveragePooling1D()
    inner = layers.GRU(4, return_sequences=True, dropout=0.3)
    model, plain = pair(inner, keras.Input((5,), dtype="int32"), call=lambda f, ids: pool(f(embed(ids))))
    assert_same(model, np.array([[1, 2, 0, 0, 0], [3, 4, 5, 6, 0]], "int32"), mode, plain)


class ManyArguments(keras.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4)

    def call(self, pair, index, *, scale, flag, missing=1, name=None):
        assert flag is True
        assert missing is None
        assert name == "text"
        y = self.dense(pair[0] * pair[1]["inner"]) * scale
        return {"y": [y, ops.take(y, index, axis=0)], "best": ops.argmax(y, axis=1), "unused": y * y, "none": None}


@pytest.mark.parametrize("mode", MODES)
def test_every_kind_of_argument_arrives_and_tensors_get_gradients(mode):
    inner = ManyArguments()
    tensors = [tf.constant(normal(3, 4, seed=seed)) for seed in range(2)] + [tf.constant(0.7)]

    def run(layer):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            first, second, scale = tensors
            result = layer(
                [first, {"inner": second}], tf.constant([2, 0]), scale=scale, flag=True, missing=None, name="text"
            )
            loss = tf.reduce_sum(result["y"][0] ** 2) + tf.reduce_sum(result["y"][1])
        assert result["none"] is None
        return result["y"], result["best"], tape.gradient(loss, [*tensors, *inner.weights])

    expected, wrapped = run(inner), zoo.Recompute(inner)
    assert_close(in_mode(lambda: run(wrapped), mode)(), expected)


class Penalised(keras.Layer):
    def build(self, _):
        self.dense = layers.Dense(3, activity_regularizer="l2", kernel_regularizer="l1")

    def call(self, x):
        self.add_loss(ops.mean(x**4))
        return self.dense(x)


@pytest.mark.parametrize("mode", MODES)
def test_added_losses_of_a_layer_called_twice(mode):
    model, plain = pair(Penalised(), keras.Input((3,)), call=lambda f, x: f(ops.tanh(f(x))))
    assert_same(model, normal(4, 3), mode, plain)
    model(normal(4, 3))
    assert len(model.losses) == 5


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_nesting_and_weights_shared_with_the_outside(mode):
    shared, block, x = layers.Dense(5), stateful_block(), keras.Input((5,))
    nested = zoo.Recompute(keras.Sequential([zoo.Recompute(shared), zoo.Recompute(block)]))
    model, plain = keras.Model(x, nested(shared(x))), keras.Model(x, block(shared(shared(x))))
    assert_same(model, normal(8, 5), mode, plain)


def test_a_block_fed_token_ids_trains_and_frozen_weights_stay():
    block = keras.Sequential(
        [layers.Embedding(7, 4), layers.Dense(4, trainable=False), layers.Flatten(), layers.Dense(1)]
    )
    model, plain = pair(block, keras.Input((3,), dtype="int32"))
    ids = np.arange(12).reshape(4, 3) % 7
    assert_same(model, ids, reference=plain)
    before = model.get_weights()
    model.compile("adam", "mse")
    model.fit(ids, normal(4, 1), verbose=0)
    moved = [not np.array_equal(old, new) for old, new in zip(before, model.get_weights(), strict=True)]
    assert moved == [True, False, False, True, True]


def test_a_function_with_the_layers_and_tensors_that_it_closes_over():
    dense, x, outside = layers.Dense(3), tf.constant(normal(4, 3)), tf.constant(normal(4, 3, seed=1))

    def run(wrap):
        with tf.GradientTape() as tape:
            tape.watch([x, outside])
            doubled = 2 * outside
            y = wrap(lambda x: ops.tanh(dense(x) * doubled))(x)
        return tape.gradient(y, [x, outside, *dense.weights])

    expected = run(lambda fn: fn)
    assert_close(run(zoo.Recompute), expected)
    assert_close(tf.function(lambda: run(zoo.Recompute))(), expected)
    inputs = keras.Input((3,))
    assert keras.Model(inputs, zoo.Recompute(lambda x: dense(x))(inputs)).weights == dense.weights


class UntrackedState(keras.Layer):
    """Keras's global seed, a generator that no layer tracks, and an assignment to a trainable weight."""

    generator = keras.random.SeedGenerator(1)

    def build(self, _):
        self.scale = self.add_weight((3,), initializer="ones")

    def call(self, x):
        self.scale.assign(self.scale * 0.5)
        return keras.random.dropout(x * self.scale, 0.5, seed=self.generator) * x


@pytest.mark.parametrize("mode", MODES)
def test_state_that_the_layers_variables_miss(mode):
    model, plain = pair(UntrackedState(), keras.Input((3,)))
    assert_same(model, normal(8, 3), mode, plain)


def test_a_stateful_recurrent_layer_and_unseeded_keras_random():
    inner = keras.Sequential(
        [layers.Lambda(lambda x: keras.random.dropout(x, 0.3), (4, 3)), layers.LSTM(3, stateful=True)]
    )
    model, plain = pair(inner, keras.Input(batch_shape=(2, 4, 3)))
    plain(normal(2, 4, 3))
    assert_same(model, normal(2, 4, 3), "eager", plain)


@pytest.mark.parametrize("mode", MODES)
def test_gradient_penalty(mode):
    critic = keras.Sequential([layers.Dense(8, "tanh"), layers.LayerNormalization(), layers.Dense(1, "tanh")])
    x = tf.constant(normal(4, 5))

    def penalty(layer):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x, training=True)
            loss = tf.reduce_sum((tf.norm(inner.gradient(y, x), axis=1) - 1) ** 2)
        return outer.gradient(loss, critic.weights)

    expected, wrapped = penalty(critic), zoo.Recompute(critic)
    assert_close(in_mode(lambda: penalty(wrapped), mode)(), expected)


@pytest.mark.parametrize("xla", [False, True])
def test_it_saves_memory(xla):
    blocks = [keras.Sequential([layers.Dense(64, "tanh", use_bias=False) for _ in range(5)]) for _ in range(5)]
    plain = keras.Sequential([keras.Input((64,)), *blocks])
    model = keras.Sequential([keras.Input((64,)), *map(zoo.Recompute, blocks)])
    assert activation_peak(model, 4096, xla=xla) < 0.65 * activation_peak(plain, 4096, xla=xla)


def test_a_nested_replay_waits_for_the_weight_gradients_of_the_layers_after_it():
    """Otherwise a busy machine puts them off and the peak rises, which only some runs would show."""
    first, last = layers.Dense(3, use_bias=False), layers.Dense(7, use_bias=False)
    model = zoo.Recompute(keras.Sequential([keras.Input((5,)), zoo.Recompute(first), layers.ReLU(), last]))

    @tf.function(autograph=False)
    def gradient(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, [first.kernel, last.kernel])

    needed, front = set(), [gradient.get_concrete_function(normal(2, 5)).outputs[0].op]
    while front:
        if (op := front.pop()) not in needed:
            needed.add(op)
            front += [*(x.op for x in op.inputs), *op.control_inputs]
    assert last.kernel.shape in [op.outputs[0].shape for op in needed if op.type == "MatMul"]


def test_nested_replays_in_a_loop_and_beside_sparse_gradients():
    class Looped(keras.Layer):
        def __init__(self, wrap):
            super().__init__()
            self.inner, self.table, self.head = wrap(inner), table, head

        def call(self, x):
            body = lambda turn, x: (turn + 1, self.inner(x))  # noqa: E731
            _, x = tf.while_loop(lambda turn, _: turn < 2, body, (0, self.inner(x)), maximum_iterations=2)
            return self.head(x) + self.table(ops.argmax(x, axis=-1))

    inner, table, head, x = layers.Dense(5, "tanh"), layers.Embedding(5, 3), layers.Dense(3), keras.Input((5,))
    inner.build(x.shape)
    plain = keras.Model(x, Looped(lambda layer: layer)(x))
    assert_same(keras.Model(x, zoo.Recompute(Looped(zoo.Recompute))(x)), normal(4, 5), "graph", plain)


def test_it_is_saved_and_loaded(tmp_path):
    model, _ = pair(stateful_block(), keras.Input((5,)))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.layers[1], zoo.Recompute)
    assert_close(loaded(normal(2, 5)), model(normal(2, 5)))


def test_misuse_names_the_way_out():
    with pytest.raises(TypeError, match=r"zoo\.checkpoint"):
        zoo.Recompute(stateful_block()).fit(normal(2, 5))
    with pytest.raises(TypeError, match="a Keras layer or a function"):
        zoo.Recompute(layers.Dense)
