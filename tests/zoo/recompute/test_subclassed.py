"""`zoo.checkpoint` on subclassed models."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import zoo
from tests.networks import MODES, POLICIES, activation_peak, assert_close, assert_same, chain, mlp, normal
from tests.zoo.recompute.test_saving import contents

X = normal(8, 32)


@keras.saving.register_keras_serializable("tests")
class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = [layers.Dense(128), layers.BatchNormalization(), layers.Dropout(0.1), layers.Dense(32)]

    def build(self, shape):
        for layer in self.inner:
            layer.build(shape)
            shape = layer.compute_output_shape(shape)

    def call(self, x):
        y = x
        for layer in self.inner:
            y = tf.tanh(layer(y))
        return x + y


@keras.saving.register_keras_serializable("tests")
class Stack(keras.Layer):
    def __init__(self, depth, **kwargs):
        super().__init__(**kwargs)
        self.blocks = {f"block{index}": Block(name=f"block{index}") for index in range(depth)}

    def build(self, shape):
        for block in self.blocks.values():
            block.build(shape)

    def call(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


@keras.saving.register_keras_serializable("tests")
class Agent(keras.Model):
    def __init__(self, depth=2, **kwargs):
        super().__init__(**kwargs)
        self.stack, self.policy = Stack(depth), mlp(2, 32)

    def build(self, shape):
        self.stack.build(shape)

    def call(self, x):
        return self.policy(self.stack(x))

    def train_step(self, data):
        return {**super().train_step(data), "own_step": 1.0}


def agent(depth=2):
    keras.utils.set_random_seed(0)
    model = Agent(depth)
    model(X)
    return model


@pytest.mark.parametrize(
    ("policy", "mode"), [*zip(POLICIES, MODES[::-1], strict=True), (["block1", "mlp"], "eager")], ids=str
)
def test_it_equals_the_plain_model(policy, mode):
    plain = agent()
    assert_same(zoo.checkpoint(plain, policy), X, mode, plain)


def test_blocks_deep_inside_save_memory_and_the_original_is_left_alone():
    plain = agent(5)
    before, parts = activation_peak(plain, 2048, input_shape=(32,)), plain._flatten_layers()
    model = zoo.checkpoint(plain)
    assert [row.layers for row in model.plan.rows if "block" in row.layers] == [f"block{i}" for i in range(5)]
    assert activation_peak(model, 2048, input_shape=(32,)) < 0.5 * before
    assert plain._flatten_layers() == parts
    assert zoo.checkpoint(model, False)._flatten_layers()[1:] == parts[1:]


def test_it_keeps_its_class_attributes_and_train_step():
    models = zoo.checkpoint(agent()), agent()
    assert isinstance(models[0], Agent)
    assert isinstance(models[0].policy, keras.Sequential)
    for model in models:
        model.compile("sgd", "mse", run_eagerly=model is models[1])
        assert model.fit(X, X, epochs=3, shuffle=False, verbose=0).history["own_step"] == [1, 1, 1]
    assert_close(models[0].get_weights(), models[1].get_weights())


def test_files(tmp_path):
    plain = agent()
    model = zoo.checkpoint(plain)
    plain.save_weights(tmp_path / "plain.weights.h5")
    model.save_weights(tmp_path / "policy.weights.h5")
    assert contents(tmp_path / "policy.weights.h5") == contents(tmp_path / "plain.weights.h5")
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert len(loaded.plan.rows) == len(model.plan.rows)
    assert_close(loaded(X), plain(X))
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close(exported.serve(X), plain(X))


def test_freezing_through_either_model():
    plain = agent()
    plain.stack.trainable = False
    model = zoo.checkpoint(plain)
    plain.stack.trainable = True
    model.stack.blocks["block0"].trainable = False
    assert not plain.stack.blocks["block0"].trainable
    assert list(map(id, model.trainable_weights)) == list(map(id, plain.trainable_weights))


def test_a_model_that_only_has_a_train_step():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = chain(8, 32), chain(8, 32)

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.decoder(self.encoder(x, training=True), training=True) - x) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"error": loss}

    plain = Pair()
    plain.compile("sgd")
    peaks = [activation_peak(model, 4096, input_shape=(32,)) for model in (zoo.checkpoint(plain), plain)]
    assert peaks[0] < 0.6 * peaks[1]


def test_budgets():
    plain = agent(5)
    options = {"input_shape": (32,), "optimizer": "adam"}
    with pytest.raises(zoo.BudgetError) as refusal:
        zoo.checkpoint(plain, zoo.Budget("1MiB", 2048, **options))
    extra = []
    for memory in (refusal.value.smallest, 2 * refusal.value.smallest):
        model = zoo.checkpoint(plain, zoo.Budget(memory, 2048, **options))
        assert zoo.profile(model, 2048, steps=1, **options).peak_bytes <= memory
        extra.append(model.plan.extra_passes)
    assert extra[0] > extra[1] > 0


def test_what_cannot_be_done_is_said():
    class Flat(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    flat = Flat()
    with pytest.raises(ValueError, match="not built"):
        zoo.checkpoint(flat)
    flat(X)
    with pytest.warns(zoo.KeptLayerWarning, match="Group its layers into blocks"):
        zoo.checkpoint(flat)
    with pytest.raises(ValueError, match=r"no layer named 'blok1'.*'block1'"):
        zoo.checkpoint(agent(), ["blok1"])
