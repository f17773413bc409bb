"""Loops are costed by their steps, and replayed through time."""

import warnings
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from tests.backends import ON_JAX, tf
from tests.networks import activation_peak, assert_same, normal
from zoo.backend import autodiff, replay_count
from zoo.views.forecast import Forecast

STEPS, WIDTH = 23, 4  # no stretch divides a prime number
TRACED = ["xla"] if ON_JAX else ["graph", "xla"]


class Looping(keras.Layer):
    """`run(step, x)`, where `step` moves a state by a small network."""

    def __init__(self, run, *more, **kwargs):
        super().__init__(**kwargs)
        self.run, self.calls = run, []
        self.field = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(64, "tanh"), *more, layers.Dense(WIDTH)])

    def call(self, x, training=None):
        def step(state):
            self.calls.append(None)
            return state + 0.1 * self.field(state, training=training)

        return self.run(step, x)

    def compute_output_shape(self, shape):
        return shape[0], WIDTH


def model_of(*middle, steps=STEPS):
    return keras.Sequential([keras.Input((steps, WIDTH)), layers.Dense(WIDTH), *middle])


def through_time(plain, policy=True, count=1):
    with warnings.catch_warnings(action="error", category=zoo.KeptLayerWarning):
        model = zoo.checkpoint(plain, policy)
    assert str(model.plan).count("through time") == count, model.plan
    return model


def assert_same_through_time(plain, x, mode="graph", count=1):
    with mock.patch.object(replay_count, "Loop", wraps=replay_count.Loop) as counted:
        assert_same(through_time(plain, count=count), x, mode, plain)
    assert counted.call_count >= count


def scanned(step, x):
    _, states = ops.scan(lambda state, row: (step(state + row),) * 2, x[:, 0], ops.swapaxes(x, 0, 1), reverse=True)
    return ops.mean(states, 0)


@pytest.mark.parametrize("mode", TRACED)
def test_masks_dropout_and_states_are_the_plain_models(mode):
    tokens, state = keras.Input((STEPS,), dtype="int32"), keras.Input((8,))
    lstm = layers.LSTM(8, dropout=0.2, recurrent_dropout=0.2, return_sequences=True, return_state=True)
    x, *states = lstm(layers.Embedding(5, WIDTH, mask_zero=True)(tokens), initial_state=[state, 2 * state])
    plain = keras.Model([tokens, state], [layers.GRU(8, go_backwards=True)(x), *states])
    given = [np.arange(3 * STEPS, dtype="int32").reshape(3, -1) % 5, normal(3, 8)]
    assert_same_through_time(plain, given, mode, count=2)


LOOPS = {
    "ConvLSTM": lambda: [layers.Reshape((STEPS, WIDTH, 1)), layers.ConvLSTM1D(2, 3, padding="same")],
    "GRU": lambda: [layers.GRU(8)],  # which on JAX projects all steps first
    "scan": lambda: [Looping(scanned)],
    "fori_loop": lambda: [Looping(lambda step, x: ops.fori_loop(0, 36, lambda _, y: step(y), x[:, 0]))],
}


@pytest.mark.parametrize("kind", LOOPS)
def test_other_loops(kind):
    plain = model_of(*LOOPS[kind]())
    assert_same_through_time(plain, normal(3, STEPS, WIDTH))


def test_the_python_of_a_body_runs_as_often_as_without_a_policy():
    counts = []
    for view in (lambda plain: plain, through_time):
        model = view(model_of(loop := LOOPS["fori_loop"]()[0]))
        model.compile("sgd", "mse")
        loop.calls.clear()
        model.train_on_batch(normal(3, STEPS, WIDTH), normal(3, WIDTH))
        counts.append(len(loop.calls))
    assert counts[0] == counts[1] > 0


def test_a_long_sequence_takes_a_fraction_of_the_memory_as_predicted():
    plain = keras.Sequential([keras.Input((400, 2)), layers.LSTM(32)])
    report = zoo.profile(plain, 32, steps=1)
    assert report.breakdown.activations > 0.7 * report.peak_bytes
    assert Forecast(plain, False).peak(32) == pytest.approx(report.peak_bytes, rel=0.35)
    assert activation_peak(through_time(plain), 32) < 0.12 * report.peak_bytes


def test_a_budget_goes_through_time_only_if_it_must_and_holds():
    plain = model_of(Looping(lambda step, x: ops.fori_loop(0, 200, lambda _, y: step(y), x[:, 0])), steps=1)
    plain.compile("sgd", "mse")
    assert through_time(plain, zoo.Budget("1GiB", 256), count=0).plan.peak_bytes > 200 * 256 * 64 * 4
    model = through_time(plain, zoo.Budget("4MiB", 256))
    assert zoo.profile(model, 256, steps=1).peak_bytes < 4 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize(("xla", "most_sequences"), [(False, 10), (True, 20)])
def test_a_stack_of_recurrent_layers_keeps_to_the_least_budget(xla, most_sequences):
    stack = [layers.GRU(64, return_sequences=True) for _ in range(6)]
    plain = keras.Sequential([keras.Input((64, 64)), *stack, layers.Dense(1)])
    plain.compile("sgd", "mse", jit_compile=xla)
    with pytest.raises(zoo.BudgetError) as refusal:
        zoo.checkpoint(plain, zoo.Budget(1, 256))
    peak = zoo.profile(zoo.checkpoint(plain, zoo.Budget(refusal.value.smallest, 256)), 256).peak_bytes
    assert peak <= refusal.value.smallest
    assert peak < most_sequences * 256 * 64 * 64 * 4


@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", TRACED)
def test_a_loop_that_stops_by_itself_and_changes_variables(mode):
    def run(step, x):
        def body(time, y):
            return time + 0.01 + 0.01 * ops.mean(ops.sigmoid(y)), step(y)

        return ops.while_loop(lambda time, _: time < 0.5, body, (ops.zeros(()), x[:, 0]), 60)[1]

    plain = model_of(Looping(run, layers.Dropout(0.3), layers.BatchNormalization()))
    assert_same_through_time(plain, normal(6, STEPS, WIDTH), mode)


@pytest.mark.tensorflow
def test_a_weight_that_changes_before_the_gradient_is_replayed_as_it_was():
    plain = model_of(lstm := layers.LSTM(WIDTH))

    def gradients(model, x):
        with tf.GradientTape() as tape:
            loss = ops.sum(model(x, training=True))
        lstm.cell.kernel.assign(2 * lstm.cell.kernel)
        found = tape.gradient(loss, model.trainable_weights)
        lstm.cell.kernel.assign(lstm.cell.kernel / 2)
        return found

    models = (plain, through_time(plain))
    for expected, actual in zip(*(tf.function(gradients)(m, normal(3, STEPS, WIDTH)) for m in models), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.tensorflow
@pytest.mark.parametrize("compiled", [lambda run: run, tf and tf.function], ids=["bare", "in a function"])
def test_a_budget_refuses_a_loop_of_unknown_length_by_name(compiled):
    def run(step, x):
        return ops.while_loop(lambda y: ops.max(ops.abs(y)) < 4, lambda y: 1.1 * step(y), x[:, 0])

    plain = model_of(Looping(compiled(run), name="solver"))
    for _ in range(2):  # the second time, a function is not traced again
        with pytest.raises(ValueError, match="'solver' runs a loop whose number of steps is not known"):
            zoo.checkpoint(plain, zoo.Budget("1GiB", 3))


@pytest.mark.tensorflow
def test_a_loop_that_two_tapes_watch_is_costed_and_kept():
    """TensorFlow puts such a loop into a function."""

    class TwoTapes(keras.Model):
        def __init__(self):
            super().__init__()
            self.network, self.built = model_of(layers.LSTM(32), steps=200), True

        def train_step(self, x):
            with tf.GradientTape() as tape, tf.GradientTape():
                loss = ops.mean(self.network(x, training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    plain = TwoTapes()
    plain.compile("sgd")
    model = through_time(plain, zoo.Budget("1GiB", 32, input_shape=(200, WIDTH)), count=0)
    assert model.plan.peak_bytes > 200 * 32 * 32 * 4 * 7
    vars(plain)["network"] = through_time(plain.network)
    with pytest.warns(zoo.KeptLayerWarning, match="a second tape, watches its loop"):
        tf.function(plain.train_step).get_concrete_function(tf.TensorSpec((32, 200, WIDTH)))


@pytest.mark.tensorflow
def test_an_open_length_and_a_model_that_has_only_a_step():
    class Stepping(keras.Model):
        def __init__(self):
            super().__init__()
            self.network, self.built = model_of(layers.LSTM(32), steps=None), True

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = ops.mean(self.network(x, training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    plain = Stepping()
    plain.compile("sgd")
    model, x = zoo.checkpoint(plain), normal(32, 200, WIDTH)
    assert activation_peak(model, 32, sample=x) < 0.3 * activation_peak(plain, 32, sample=x)
    assert "through time" in str(model.plan) and zoo.verify(model, x[:2, :STEPS]).ok

    slope = tf.function(lambda m, x: autodiff.gradients_of(lambda: (ops.sum(m(x)), 0), m.weights)[0])
    spec = tf.TensorSpec((None, None, WIDTH))
    traced = [slope.get_concrete_function(m, spec) for m in (plain.network, through_time(plain.network))]
    for steps in (1, STEPS):
        for expected, actual in zip(*(each(x=tf.constant(x[:2, :steps])) for each in traced), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
