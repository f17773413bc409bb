import functools
import random

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from tests.backends import tf
from tests.networks import MODES, mlp
from zoo.backend import keras_private

X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


class Stock(keras.Layer):
    """A layer under `tf.recompute_grad` or `keras.remat`, wrapped before anyone verifies it."""

    def __init__(self, layer, wrap):
        super().__init__()
        self.layer = layer
        self.wrapped = wrap(functools.partial(layer, training=True))

    def build(self, shape):
        self.layer.build(shape)

    def compute_output_shape(self, shape):
        return self.layer.compute_output_shape(shape)

    def call(self, x):
        return self.wrapped(x)


class Apply(keras.Layer):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.fn(x)


def around(middle, wrap=lambda layer: layer):
    """The softmax is there because the gradient of its sum is zero, which would hide every fault."""
    block = keras.Sequential([layers.Dense(12, name="inner"), middle])
    return keras.Sequential([keras.Input((8,)), wrap(block), layers.Dense(4, activation="softmax")])


def with_gradient(change):
    return Apply(tf.custom_gradient(lambda x: (tf.identity(x), change)))


STOCK = [*((tf and tf.recompute_grad, mode) for mode in MODES), (keras.remat, "graph")]


@pytest.mark.tensorflow
@pytest.mark.parametrize(("wrap", "mode"), STOCK)
def test_catches_the_stock_tools_around_dropout(wrap, mode):
    report = zoo.verify(around(layers.Dropout(0.1), lambda block: Stock(block, wrap)), X, mode=mode)
    assert not report.ok
    assert report.outputs.ok
    assert report.weight_gradients.error > 0.05
    assert "inner" in report.weight_gradients.worst
    assert not report.input_gradients.ok
    assert "FAILS" in str(report)


@pytest.mark.tensorflow
@pytest.mark.parametrize(("wrap", "mode"), STOCK)
def test_catches_the_stock_tools_around_batch_norm(wrap, mode):
    report = zoo.verify(around(layers.BatchNormalization(), lambda block: Stock(block, wrap)), X, mode=mode)
    assert not report.ok
    assert report.weight_gradients.ok
    assert report.state.error == pytest.approx(0.99, abs=0.01)  # a second update, at momentum 0.99
    assert "moving_" in str(report)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_passes_recompute_around_the_same(mode):
    middle = keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.1)])
    report = zoo.verify(around(middle, zoo.Recompute), X, mode=mode)
    assert report.ok, report
    assert report.mode == mode


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_it_counts_the_replayed_segments(mode):
    blocks = [zoo.Recompute(keras.Sequential([layers.Dense(8, "tanh"), layers.Dense(8)])) for _ in range(3)]
    report = zoo.verify(keras.Sequential([keras.Input((8,)), *blocks]), X, mode=mode)
    assert report.replayed_segments == 3
    assert "3 segments" in str(report)


def test_it_says_when_there_is_no_policy_to_verify():
    model = zoo.checkpoint(mlp(4, 8))
    report = zoo.verify(keras.Model(model.inputs, model.outputs), X)
    assert report.replayed_segments == 0
    assert "no policy to verify" in str(report)


@pytest.mark.tensorflow
def test_a_model_from_a_remat_scope_is_told_the_cause():
    with keras.RematScope(mode="full"):
        plain = mlp(4, 8)
    with pytest.warns(zoo.KeptLayerWarning, match=r"built inside keras\.RematScope"):
        model = zoo.checkpoint(plain)
    assert "built inside keras.RematScope" in str(zoo.verify(model, X, mode="eager"))


@pytest.mark.tensorflow
def test_passes_the_stock_tool_where_it_is_right():
    assert zoo.verify(around(layers.ReLU(), lambda block: Stock(block, tf.recompute_grad)), X).ok


@pytest.mark.tensorflow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("stock", [False, True])
def test_half_precision_still_tells_right_from_wrong(policy, stock):
    block = keras.Sequential([layers.Dense(12, dtype=policy), layers.Dropout(0.3, dtype=policy)])
    wrapped = Stock(block, tf.recompute_grad) if stock else zoo.Recompute(block)
    report = zoo.verify(keras.Sequential([keras.Input((8,)), wrapped]), X)
    assert report.weight_gradients.ok == (not stock), report


@pytest.mark.tensorflow
def test_a_gradient_that_is_one_percent_off_fails():
    report = zoo.verify(around(with_gradient(lambda g: 1.01 * g)), X, reference=around(layers.Identity()), mode="eager")
    assert not report.ok
    assert report.input_gradients.error == pytest.approx(0.01, rel=0.01)


@pytest.mark.tensorflow
def test_a_missing_gradient_is_not_a_zero_one():
    report = zoo.verify(
        around(Apply(tf.stop_gradient)), X, reference=around(with_gradient(tf.zeros_like)), mode="eager"
    )
    assert "has none, but has one in the plain pass" in report.weight_gradients.problem


@pytest.mark.tensorflow
def test_nan_never_passes():
    report = zoo.verify(around(with_gradient(lambda g: g * np.nan)), X, mode="eager")
    assert report.outputs.ok
    assert "not finite" in report.weight_gradients.problem
    assert not report


@pytest.mark.tensorflow
def test_a_gradient_that_is_only_rounding_passes():
    def normalised(x):
        return (x - tf.reduce_mean(x, 0)) * tf.math.rsqrt(tf.math.reduce_variance(x, 0) + 1e-3)

    keras_s = layers.BatchNormalization(center=False, scale=False)
    ours = layers.BatchNormalization(center=False, scale=False)
    ours.call = lambda x, **_: normalised(x)
    found = zoo.verify(around(ours), X, reference=around(keras_s), mode="eager").weight_gradients
    assert found.ok, found
    assert found.error > 0


def test_added_losses_are_compared_and_differentiated():
    penalised = functools.partial(layers.ActivityRegularization, l2=0.1)
    assert zoo.verify(around(penalised(), zoo.Recompute), X).ok
    report = zoo.verify(around(penalised()), X, reference=around(penalised(l2=0.2)), mode="eager")
    assert report.losses.error == pytest.approx(0.5)
    assert not report.weight_gradients.ok
    assert not zoo.verify(around(layers.Identity()), X, reference=around(penalised()), mode="eager").losses.ok


@pytest.mark.tensorflow
def test_unrepeatable_randomness_is_named():
    report = zoo.verify(around(Apply(lambda x: tf.nn.dropout(x, 0.5))), X, mode="eager")
    assert "tf.random" in report.weight_gradients.problem


@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_leaves_everything_as_it_was(mode):
    untracked, counter = keras.random.SeedGenerator(1), tf.Variable(0)

    def noisy(x):
        counter.assign_add(1)
        return keras.random.dropout(keras.random.dropout(x, 0.2), 0.2, seed=untracked)

    middle = [layers.BatchNormalization(), layers.Dropout(0.2), Apply(noisy), layers.ActivityRegularization(l1=1.0)]
    model = around(keras.Sequential(middle))
    model(2 * X, training=True)

    def everything():
        variables = [*model.variables, untracked.state, counter, keras_private.global_seed(), *model.losses]
        return [each.numpy().tolist() for each in variables], random.getstate()

    before = everything()
    assert zoo.verify(model, X, mode=mode).ok  # which needs both passes to start from the same seeds
    assert everything() == before


def test_a_reference_runs_on_the_models_weights_and_keeps_its_own():
    model, reference = around(layers.Dropout(0.5), zoo.Recompute), around(layers.Dropout(0.5))
    before = [variable.numpy().tolist() for variable in reference.variables]
    assert zoo.verify(model, X, reference=reference).ok
    assert [variable.numpy().tolist() for variable in reference.variables] == before
    with pytest.raises(ValueError, match="must have the variables"):
        zoo.verify(model, X, reference=around(layers.Dense(12)))


def test_nested_and_integer_inputs():
    inputs = {"ids": keras.Input((5,), dtype="int32", name="ids"), "extra": keras.Input((8,), name="extra")}
    words = layers.GlobalAveragePooling1D()(layers.Embedding(7, 8, mask_zero=True)(inputs["ids"]))
    hidden = zoo.Recompute(layers.Dense(3))(words + inputs["extra"])
    model = keras.Model(inputs, {"scores": hidden, "label": keras.ops.argmax(hidden, -1)})
    assert zoo.verify(model, {"ids": np.arange(80).reshape(16, 5) % 7, "extra": X}).ok


def test_a_misspelt_mode_is_an_error():
    with pytest.raises(ValueError, match="Unknown mode 'jit'"):
        zoo.verify(around(layers.ReLU()), X, mode="jit")


def test_a_compiled_model_is_left_unbuilt_and_unchanged():
    x = keras.Input((8,))
    hidden = around(layers.BatchNormalization(), zoo.Recompute)(x)
    model = keras.Model(x, {"a": hidden, "b": layers.Dense(1)(hidden)})
    model.compile("adam", {"a": "sparse_categorical_crossentropy", "b": "mse"})

    def everything():
        values = [each.numpy().tolist() for each in (*model.variables, *model.metrics_variables)]
        return values, dict(vars(model)), model.optimizer.built, model._compile_loss.built

    before = everything()
    assert zoo.verify(model, X).ok
    assert everything() == before


@pytest.mark.tensorflow
def test_a_dataset_gives_its_first_batch_with_its_targets():
    model = around(layers.ReLU(), zoo.Recompute)
    model.compile("sgd", lambda y, outputs: keras.ops.mean(outputs * keras.ops.reshape(y, (-1, 2, 4))[:, 0]))
    with pytest.raises(ValueError, match="Give targets="):
        zoo.verify(model, X[:3])
    assert zoo.verify(model, X, targets=X).ok
    assert zoo.verify(model, tf.data.Dataset.from_tensor_slices((X, X)).batch(3)).ok


def test_a_compute_loss_of_the_models_own_is_compared():
    class Scaled(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return self.factor * keras.ops.mean(keras.ops.square(y_pred - x))

    model, reference = (Scaled([keras.Input((8,)), layers.Dense(8)]) for _ in range(2))
    model.factor, reference.factor = 1.01, 1.0
    model.compile("sgd")
    assert zoo.verify(model, X, reference=reference).losses.error == pytest.approx(0.01, rel=0.01)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (lambda: X[:0], ValueError, "batch is empty"),
        (lambda: tf.data.Dataset.from_tensors(X).take(0), ValueError, "dataset is empty"),
        (X.tolist, TypeError, "list of numbers or texts to np.array"),
        (list, TypeError, "takes arrays or tensors"),
    ],
)
def test_what_is_no_batch_is_an_error(batch, error, message):
    with pytest.raises(error, match=message):
        zoo.verify(around(layers.ReLU()), batch())
