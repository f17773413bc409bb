"""The JAX backend against the plain model, by value. `make test-jax` runs these without TensorFlow."""

import sys

import jax
import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from zoo.backend import replay_count


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("float32")


def assert_trains_alike(plain, model, x, y, tolerance=1e-4):
    """One step of `fit` gives the same loss, and changes the weights, the statistics and the seeds alike."""
    start, found = [np.array(variable) for variable in plain.variables], []
    for each in (plain, model):
        for variable, value in zip(plain.variables[: len(start)], start, strict=True):
            variable.assign(value)
        each.compile(keras.optimizers.SGD(0.1), "mse")
        with replay_count.counting() as replayed:
            loss = each.fit(x, y, batch_size=len(y), shuffle=False, verbose=0).history["loss"]
        assert bool(replayed) == (each is model)
        changes = [np.array(new, "float64") - old for new, old in zip(plain.variables, start, strict=False)]
        found.append((loss, changes))
    np.testing.assert_allclose(found[1][0], found[0][0], tolerance)
    for is_trained in (True, False):
        chosen = [at for at, variable in enumerate(plain.variables[: len(start)]) if variable.trainable == is_trained]
        expected, actual = (np.concatenate([[0], *(own[at].ravel() for at in chosen)]) for _, own in found)
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def saved_bytes(model, x):
    """What the forward pass keeps for the backward pass."""

    def forward(weights):
        return model.stateless_call(weights, [v.value for v in model.non_trainable_variables], x, training=True)[0]

    weights = [weight.value for weight in model.trainable_variables]
    kept = jax.tree.leaves(jax.eval_shape(lambda weights: jax.vjp(forward, weights)[1], weights))
    return sum(each.size * each.dtype.itemsize for each in kept if each.ndim > 1 and each.shape[0] == len(x))


def network(depth=3):
    def unit():
        convolution = layers.Conv2D(4, 3, padding="same", activity_regularizer="l2")
        return convolution, layers.BatchNormalization(), layers.Activation("tanh"), layers.Dropout(0.1)

    parts = [layer for _ in range(depth) for layer in unit()]
    return keras.Sequential([keras.Input((8, 8, 3)), *parts, layers.GlobalAveragePooling2D(), layers.Dense(2)])


def test_tensorflow_is_not_imported():
    assert keras.backend.backend() == "jax"
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("policy", [True, "speed", "memory"])
def test_norms_dropout_and_added_losses(policy):
    plain, x = network(), normal(5, 8, 8, 3)
    model = zoo.checkpoint(plain, policy)
    assert saved_bytes(model, x) < 0.5 * saved_bytes(plain, x)
    assert_trains_alike(plain, model, x, normal(5, 2))


def test_resnet50():
    plain = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), include_top=False, pooling="avg")
    model, x = zoo.checkpoint(plain), normal(5, 64, 64, 3)
    assert saved_bytes(model, x) < 0.2 * saved_bytes(plain, x)
    assert_trains_alike(plain, model, x, normal(5, 2048), 1e-3)


def test_the_python_runs_once_and_may_hand_tensors_out():
    class Leaky(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts, self.calls = [layers.Dense(16, "tanh") for _ in range(8)], np.zeros(1)
            self.embed = layers.Embedding(4, 16, mask_zero=True)

        def call(self, x):
            x = self.embed(x)
            for index, part in enumerate(self.parts):
                x = part(x)
                if index == 2:
                    self.middle = x
            self.calls += 1
            return x

        def compute_loss(self, x, y, y_pred, *args, **kwargs):
            loss = super().compute_loss(x, y, y_pred, *args, **kwargs) + ops.mean(self.middle**2)
            del self.middle
            return loss

    plain, x = Leaky(), np.array([[1, 2, 0], [3, 0, 0]])
    plain(x)
    model = zoo.checkpoint(plain)
    assert_trains_alike(plain, model, x, normal(2, 3, 16))
    before = model.calls.item()
    saved_bytes(model, x)
    assert model.calls.item() == before + 1


def test_a_choice_and_a_callback_are_not_repeated():
    class Routed(keras.Layer):
        def call(self, x):
            jax.debug.callback(lambda: None)
            return ops.sin(ops.top_k(ops.tanh(x), 4)[0]) * ops.round(x[:, :4])

        def compute_output_shape(self, shape):
            return shape[0], 4

    parts = [layer for _ in range(6) for layer in (layers.Dense(16), layers.Activation("tanh"), Routed())]
    plain, x = keras.Sequential([keras.Input((4,)), *parts]), normal(5, 4)

    def counts(model):
        loss = lambda weights: model.stateless_call(weights, [], x)[0].sum()  # noqa: E731
        text = jax.jit(jax.grad(loss)).lower([w.value for w in model.trainable_variables]).as_text()
        return [text.count(name) for name in ("stablehlo.tanh", "chlo.top_k", "python_cpu_callback")]

    ours, theirs = counts(zoo.checkpoint(plain)), counts(plain)
    assert ours[0] > theirs[0]
    assert ours[1:] == theirs[1:] == [6, 6]


@pytest.mark.parametrize("policy", [True, "speed"])
def test_a_dense_block_keeps_only_its_output(policy):
    plain, x = keras.Sequential([keras.Input((4, 4, 3)), zoo.blocks.DenseBlock(3, 2, dropout=0.1)]), normal(5, 4, 4, 3)
    model = zoo.checkpoint(plain, policy)
    channels = 9 if policy is True else 9 + 3 + 3 * 8  # with the input and each layer's first product
    assert saved_bytes(model, x) == 5 * 4 * 4 * channels * 4
    assert_trains_alike(plain, model, x, normal(5, 4, 4, 9))


def test_attention_in_tiles():
    plain = keras.Sequential([keras.Input((150, 8)), zoo.blocks.TransformerBlock(2, 16, dropout=0.1, causal=True)])
    assert_trains_alike(plain, zoo.checkpoint(plain, "memory"), normal(2, 150, 8), normal(2, 150, 8))


def test_tiles_through_live_norms():
    parts = [zoo.blocks.Conv(4, 3, padding="same"), layers.BatchNormalization(), zoo.blocks.UpConv(2, name="up")]
    plain = keras.Sequential([keras.Input((20, 20, 3)), *parts])
    assert_trains_alike(plain, zoo.stream(plain, 16, "up"), normal(2, 20, 20, 3), normal(2, 40, 40, 2))


def test_a_budget_is_met_or_refused():
    plain = network()
    with pytest.raises(zoo.BudgetError) as refusal:
        zoo.checkpoint(plain, zoo.Budget(1, 4096))
    model = zoo.checkpoint(plain, zoo.Budget(refusal.value.smallest, 4096))
    assert_trains_alike(plain, model, normal(5, 8, 8, 3), normal(5, 2))


def test_recompute_and_a_saved_policy(tmp_path):
    inner, x = network(), normal(5, 8, 8, 3)
    wrapped = keras.Sequential([keras.Input((8, 8, 3)), zoo.Recompute(inner)])
    assert saved_bytes(wrapped, x) == x.nbytes
    zoo.checkpoint(inner, "speed").save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras").policy == "speed"


@pytest.mark.parametrize(
    "use",
    [
        lambda: zoo.profile(network(1)),
        lambda: zoo.max_batch_size(network(1), "1GiB"),
        lambda: zoo.verify(network(1), normal(2, 8, 8, 3)),
        lambda: zoo.tiled_loss("mse", normal(2, 2), normal(2, 2)),
        lambda: zoo.cyclegan(filters=2, depth=1).compile(),
        zoo.distribute.init,
    ],
)
def test_what_needs_tensorflow_says_so(use):
    with pytest.raises(NotImplementedError, match="needs Keras's TensorFlow backend"):
        use()
