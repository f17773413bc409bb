"""Slices of the batch under a budget: the plain model's update, by value and through `fit`, in the memory asked for."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from tests.backends import ON_JAX
from tests.networks import normal, peak_for_a_budget
from zoo.training_step import inferred

BATCH = 401  # a prime, so that no slices divide it
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def convolutions(*more):
    stem = [layers.Conv2D(16, 3, padding="same", activation="relu"), *more, layers.Conv2D(16, 3, 2, "same")]
    return keras.Sequential([keras.Input((12, 12, 2)), *stem, layers.GlobalAveragePooling2D(), layers.Dense(4)])


def images():
    return normal(BATCH, 12, 12, 2), np.arange(BATCH) % 4


def trained(model, *batch, batch_size=BATCH, **options):
    """The logs, and the change of each variable, seeds included. The variables are then put back."""
    before = [variable.numpy() for variable in model.variables]
    logs = model.fit(*batch[:2], batch_size, shuffle=False, verbose=0, **options).history
    changes = [variable.numpy().astype(float) - old for variable, old in zip(model.variables, before, strict=True)]
    for variable, old in zip(model.variables, before, strict=True):
        variable.assign(old)
    return logs, changes


def assert_trains_alike(plain, memory, *batch, loops, **options):
    model = zoo.checkpoint(plain, zoo.Budget(memory, BATCH, sample=batch[0][:1], targets=batch[1][:1]))
    (logs, changes), (expected_logs, expected) = (trained(each, *batch, **options) for each in (model, plain))
    assert "in slices of" in str(model.plan) and (loops is None or f"in {loops} loop" in str(model.plan))
    assert logs.keys() == expected_logs.keys()
    np.testing.assert_allclose(np.ravel([*logs.values()]), np.ravel([*expected_logs.values()]), rtol=1e-4)
    for change, other in zip(changes, expected, strict=True):
        np.testing.assert_allclose(change, other, atol=2e-4 * np.abs(other).max() + 1e-6)
    return model


@pytest.mark.parametrize("xla", [False, True])
def test_independent_examples_repeat_nothing_with_dropout_weights_metrics_and_added_losses(xla):
    inner = [layers.Dense(16, "gelu"), layers.Dropout(0.3), layers.ActivityRegularization(l2=1e-3)]
    plain = keras.Sequential([keras.Input((12, 12, 2)), *inner, layers.GlobalMaxPooling2D(), layers.Dense(4)])
    plain.compile("sgd", SPARSE, weighted_metrics=["accuracy"], jit_compile=xla)
    weights = np.abs(normal(BATCH))
    model = assert_trains_alike(plain, "3MiB", *images(), loops=1, sample_weight=weights)
    assert model.plan.extra_passes == 0
    assert (xla and not ON_JAX) or peak_for_a_budget(model, BATCH) <= model.policy.memory


def test_live_batch_norm_has_the_moments_of_the_whole_batch():
    plain = convolutions(
        layers.MaxPooling2D(4), layers.BatchNormalization(), zoo.blocks.DenseBlock(1, 4, bottleneck=False)
    )
    plain.compile("sgd", SPARSE)
    model = assert_trains_alike(plain, "3MiB", *images(), loops=None)
    assert model.plan.extra_passes > 1


@pytest.mark.tensorflow
def test_the_zoos_own_strided_kernels_run_in_slices():
    plain = convolutions(zoo.blocks.layers.Conv(32, 1), zoo.blocks.layers.Conv(8, 3, strides=2))
    plain.compile("sgd", SPARSE)
    assert_trains_alike(plain, "4MiB", *images(), loops=1)


def in_batch_negatives(_, embeddings):
    queries, documents = ops.split(ops.normalize(embeddings), 2, axis=1)
    return ops.sparse_categorical_crossentropy(ops.arange(BATCH), queries @ ops.transpose(documents), from_logits=True)


def batch_dice(_, outputs):
    return 1 - ops.sum(ops.sigmoid(outputs[:, 0] * outputs[:, 1])) / ops.sum(ops.square(outputs) + 1)


@pytest.mark.parametrize("loss", [in_batch_negatives, batch_dice])
def test_a_loss_that_compares_examples_sees_them_all(loss):
    plain = convolutions()
    plain.compile(keras.optimizers.SGD(1.0), loss)
    assert 0.5 < assert_trains_alike(plain, "3MiB", *images(), loops=None).plan.extra_passes < 2


def test_texts_of_any_length_and_a_short_last_batch():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(50, 16, mask_zero=True)(tokens)
    plain = keras.Model(tokens, layers.Dense(50)(x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x)))
    plain.compile("sgd", SPARSE)
    words = np.random.default_rng(0).integers(50, size=(BATCH + 7, 13), dtype="int32")
    assert_trains_alike(plain, "2MiB", words[:, :-1], words[:, 1:], loops=1, validation_data=(words[:9], words[:9]))


def test_a_size_that_stops_growing_with_the_batch_is_right_for_a_short_one():
    def hardest(_, outputs):
        scores = ops.tanh(outputs @ ops.transpose(outputs[:16]))
        return ops.sum(scores, axis=1) / ops.cast(ops.shape(scores)[1], "float32")

    plain = keras.Sequential([keras.Input((8,)), layers.Dense(2048, "tanh"), layers.Dense(4)])
    plain.compile("sgd", hardest)
    assert_trains_alike(plain, "3MiB", normal(BATCH + 5, 8), np.zeros(BATCH + 5), loops=None)


class Rolled(keras.Layer):
    def call(self, x):
        return x + ops.cumsum(x, axis=0) / BATCH


def test_what_mixes_examples_stays_whole_and_the_refusal_says_so():
    plain = convolutions(Rolled(), layers.Conv2D(64, 1, activation="tanh"))
    plain.compile("sgd", SPARSE)
    with pytest.raises(zoo.BudgetError, match=r"the weights.*the batch itself.*for all examples at once") as refusal:
        zoo.checkpoint(plain, zoo.Budget("3MiB", BATCH))
    assert refusal.value.smallest > 2 * BATCH * 12 * 12 * 16 * 4
    assert_trains_alike(plain, 1.2 * refusal.value.smallest, *images(), loops=None)


def test_the_smallest_budget_is_little_more_than_the_batch_and_it_is_saved(tmp_path):
    plain, (x, y) = convolutions(), images()
    plain.compile("sgd", SPARSE)
    with pytest.raises(zoo.BudgetError, match="and one example") as refusal:
        zoo.checkpoint(plain, zoo.Budget(1, BATCH))
    assert refusal.value.smallest <= 1.5 * x.nbytes + 2**20
    zoo.checkpoint(plain, zoo.Budget(refusal.value.smallest, BATCH)).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert "planned at the first step" in str(loaded.plan)
    np.testing.assert_allclose(loaded.train_on_batch(x, y), plain.train_on_batch(x, y), rtol=1e-5)
    assert "in slices of" in str(loaded.plan)
    np.testing.assert_allclose(*(each.predict(x, BATCH, verbose=0) for each in (loaded, plain)), atol=1e-5)


def test_verify_takes_slices_of_a_batch_that_would_fit_whole():
    model = zoo.checkpoint(convolutions(layers.Dropout(0.3)), zoo.Budget("3MiB", BATCH))
    found = zoo.verify(model, normal(5, 12, 12, 2))
    assert found.ok and found.replayed_segments
    np.testing.assert_allclose(inferred(model, normal(2, 12, 12, 2)), model(normal(2, 12, 12, 2)), rtol=1e-6)


@pytest.mark.tensorflow
def test_an_eager_step_warns_that_it_cannot_keep_the_budget():
    model = zoo.checkpoint(convolutions(), zoo.Budget("3MiB", BATCH))
    model.compile("sgd", SPARSE, run_eagerly=True)
    with pytest.warns(zoo.KeptLayerWarning, match="runs it whole"):
        model.train_on_batch(normal(2, 12, 12, 2), np.arange(2))


@pytest.mark.skipif(not ON_JAX, reason="On TensorFlow, a step that holds a loop takes no slices.")
@pytest.mark.parametrize("mixes", [False, True])
def test_a_loop_runs_on_slices_unless_its_steps_mix_the_examples(mixes):
    class Cell(layers.SimpleRNNCell):
        def call(self, x, states, training=False):
            return super().call(x - ops.mean(states[0][:, :1], axis=0) if mixes else x, states, training)

    wide = [layers.Dense(256, "tanh"), layers.Dense(4)]
    plain = keras.Sequential([keras.Input((12, 2)), *wide, layers.RNN(Cell(32, dropout=0.2)), layers.Dense(4)])
    plain.compile("sgd", SPARSE)
    model = assert_trains_alike(plain, "5MiB" if mixes else "1MiB", normal(BATCH, 12, 2), images()[1], loops=None)
    assert (model.plan.extra_passes > 0) == mixes


@pytest.mark.tensorflow
def test_a_deep_network_keeps_to_its_budget_although_a_graph_runs_whatever_is_ready():
    plain = keras.Sequential([keras.Input((128, 128, 16)), *(layers.Conv2D(16, 3, 1, "same") for _ in range(16))])
    plain.compile("sgd", "mse")
    model = zoo.checkpoint(plain, zoo.Budget("42MiB", 3))
    assert "slices of 1 " in str(model.plan) and not model.plan.extra_passes
    assert peak_for_a_budget(model, 3) <= model.policy.memory
