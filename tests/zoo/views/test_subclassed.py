"""`zoo.checkpoint` on subclassed models."""

import statistics

import keras
import pytest
from keras import layers

import zoo
from benchmarks.stock import Flat
from tests.backends import tf
from tests.networks import POLICIES, activation_peak, assert_close, assert_same, mlp, normal, peak_for_a_budget
from tests.zoo.views.test_saving import contents
from zoo.memory import trace_step
from zoo.views.model import with_policy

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
            y = keras.ops.tanh(layer(y))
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
    ("policy", "mode"), [*zip(POLICIES, ("xla", "graph", "eager"), strict=True), (["block1", "mlp"], "eager")], ids=str
)
def test_it_equals_the_plain_model(policy, mode):
    plain = agent()
    assert_same(zoo.checkpoint(plain, policy), X, mode, plain)


def test_blocks_deep_inside_save_memory_and_the_original_is_left_alone():
    plain = agent(5)
    before, parts = activation_peak(plain, 2048, input_shape=(32,)), plain._flatten_layers()
    model = zoo.checkpoint(plain)
    assert sum("block" in row.layers and row.action.startswith("recompute") for row in model.plan.rows) >= 3
    assert activation_peak(model, 2048, input_shape=(32,)) < 0.5 * before
    assert plain._flatten_layers() == parts
    assert zoo.checkpoint(model, False)._flatten_layers()[1:] == parts[1:]


@pytest.mark.parametrize(("policy", "xla"), [("speed", False), (True, True), ("memory", False)])
def test_a_flat_list_of_layers_saves_as_much_as_their_graph(policy, xla):
    def median_peak(model):
        """The order in which a graph runs moves so small a peak by a fifth from step to step."""
        step = trace_step(model, 2048, input_shape=(64,), xla=xla)
        return statistics.median(step.measure(steps=1).peak_bytes for _ in range(7)) - step.held_bytes

    graph = mlp(12, 64)
    flat = Flat(graph.layers)
    plain, *peaks = map(median_peak, (flat, zoo.checkpoint(flat, policy), zoo.checkpoint(graph, policy)))
    assert peaks[0] < min(1.25 * peaks[1], 0.8 * plain)


@pytest.mark.tensorflow
def test_it_keeps_its_class_attributes_and_train_step():
    models = zoo.checkpoint(agent()), agent()
    assert isinstance(models[0], Agent)
    assert isinstance(models[0].policy, keras.Sequential)
    for model in models:
        model.compile("sgd", "mse", run_eagerly=model is models[1])
        assert model.fit(X, X, epochs=3, shuffle=False, verbose=0).history["own_step"] == [1, 1, 1]
    assert_close(models[0].get_weights(), models[1].get_weights())


@pytest.mark.tensorflow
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


def test_budgets():
    plain = agent(5)
    options = {"input_shape": (32,), "optimizer": "adam"}
    with pytest.raises(zoo.BudgetError) as refusal:
        with_policy(plain, zoo.Budget("1MiB", 2048, **options))
    extra = []
    for memory in (refusal.value.smallest, 2 * refusal.value.smallest):
        model = zoo.checkpoint(plain, zoo.Budget(memory, 2048, **options))
        assert peak_for_a_budget(model, 2048, **options) <= memory
        extra.append(model.plan.extra_passes)
    assert extra[0] > extra[1] > 0


def test_what_cannot_be_done_is_said():
    class Single(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    single = Single()
    with pytest.raises(ValueError, match="not built"):
        zoo.checkpoint(single)
    single(X)
    with pytest.warns(zoo.KeptLayerWarning, match="finds nothing in"):
        zoo.checkpoint(single)
    with pytest.raises(ValueError, match=r"no layer named 'blok1'.*'block1'"):
        zoo.checkpoint(agent(), ["blok1"])
