"""The JAX backend against the plain model, by value. `make test-jax` runs these without TensorFlow."""

import json
import sys

import jax
import keras
import numpy as np
import pytest
from jax.extend import core
from keras import layers, ops

import zoo
from tests.networks import assert_close, chain, normal
from tests.on_jax.steps import assert_trains_alike
from training import cli
from zoo.blocks import InstanceNorm
from zoo.views.model import with_policy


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


def two_norms():
    """The loss of a network as a function of its weights and its input, plainly and in tiles, and those arguments."""
    parts = [
        layers.Conv2D(2, 3),
        InstanceNorm(),
        layers.Activation("tanh"),
        InstanceNorm(),
        layers.Dense(1, name="last"),
    ]
    plain = keras.Sequential([keras.Input((12, 12, 1)), *parts])

    def loss_of(model):
        return lambda weights, x: ops.sum(ops.sin(model.stateless_call(weights, [], x)[0]))

    return loss_of(plain), loss_of(zoo.stream(plain, 5, "last")), (plain.get_weights(), normal(1, 12, 12, 1))


def test_tiles_take_one_loop_for_each_norm_and_one_more_in_each_pass():
    def loops(jaxpr):
        inner = (body for equation in jaxpr.eqns for body in core.jaxprs_in_params(equation.params))
        return sum(equation.primitive.name in ("scan", "while") for equation in jaxpr.eqns) + sum(map(loops, inner))

    _, in_tiles, arguments = two_norms()
    assert loops(jax.make_jaxpr(jax.grad(in_tiles))(*arguments).jaxpr) == 2 * 3


def test_a_gradient_penalty_goes_through_the_statistics_of_tiles():
    def of_penalty(loss):
        return jax.jit(jax.grad(lambda weights, x: ops.sum(jax.grad(loss, 1)(weights, x) ** 2)))(*arguments)

    plain, in_tiles, arguments = two_norms()
    assert_close(of_penalty(in_tiles), of_penalty(plain), 1e-4)


def test_a_budget_is_met_or_refused():
    plain = network()
    with pytest.raises(zoo.BudgetError) as refusal:
        with_policy(plain, zoo.Budget(1, 4096))
    model = zoo.checkpoint(plain, zoo.Budget(refusal.value.smallest, 4096))
    assert_trains_alike(plain, model, normal(5, 8, 8, 3), normal(5, 2))


def test_recompute_and_a_saved_policy(tmp_path):
    inner, x = network(), normal(5, 8, 8, 3)
    wrapped = keras.Sequential([keras.Input((8, 8, 3)), zoo.Recompute(inner)])
    assert saved_bytes(wrapped, x) == x.nbytes
    zoo.checkpoint(inner, "speed").save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras").policy == "speed"


def test_a_loop_with_a_choice_is_not_run_again():
    def ranked(x):
        return jax.lax.scan(lambda _, row: (None, row[row.argmax()] * ops.sin(row)), None, ops.tanh(x))[1]

    def loops(function):
        return str(jax.make_jaxpr(jax.grad(lambda x: ops.sin(function(x)).sum()))(normal(5, 4))).count("argmax[")

    assert loops(zoo.Recompute(ranked)) == loops(ranked) == 1


def test_a_leaky_relu_is_no_choice():
    model, x = (
        keras.Sequential([keras.Input((8,)), layers.Dense(64), layers.LeakyReLU(), layers.Dense(8)]),
        normal(5, 8),
    )
    assert saved_bytes(keras.Sequential([keras.Input((8,)), zoo.Recompute(model)]), x) == x.nbytes


class Autoencoder(keras.Model):
    """It has only a step, in which it calls its parts by itself."""

    def __init__(self):
        super().__init__()
        self.parts, self.built = [chain(4, 8) for _ in range(2)], True

    def train_step(self, state, data):
        def loss_of(weights):
            with keras.StatelessScope(list(zip(self.trainable_variables, weights, strict=True))):
                return ops.mean((self.parts[1](self.parts[0](data)) - data) ** 2)

        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        weights, own = self.optimizer.stateless_apply(state[2], gradients, state[0])
        return {"loss": loss}, (weights, state[1], own, state[3])


def test_a_model_that_has_only_a_step():
    plain, x = Autoencoder(), normal(4, 8)
    plain.compile("sgd")
    plain.optimizer.build(plain.trainable_variables)
    model = zoo.checkpoint(plain)
    report = zoo.verify(model, x)
    assert report.ok and report.replayed_segments
    assert zoo.profile(model, 4096, sample=x).peak_bytes < zoo.profile(plain, 4096, sample=x).peak_bytes
    with pytest.raises(ValueError, match="cannot be costed as a whole"):
        zoo.checkpoint(plain, zoo.Budget("1GiB", sample=x))


def test_measuring_spares_the_arrays_that_the_user_holds():
    model = network(1)
    held = [weight.value for weight in model.weights]
    zoo.profile(model, 4, optimizer="adam", steps=1)
    for old, new in zip(held, model.weights, strict=True):
        np.testing.assert_array_equal(old, new.numpy())


def test_the_commands_that_measure_work_and_the_others_need_tensorflow(tmp_path, capsys):
    chain(6, 64).save(path := tmp_path / "model.keras")
    assert cli.main(["compare", str(path), "--batch-size", "4096", "--memory", "16MiB", "--json"]) == 0
    rows = {row["policy"]: row for row in json.loads(capsys.readouterr().out)["policies"]}
    assert rows["true"]["peak_bytes"] < rows["false"]["peak_bytes"] and rows["true"]["gradient_error"] < 1e-5
    assert cli.main(["max-batch", str(path), "--memory", "16MiB"]) == 0
    assert "confirmed by running it" in capsys.readouterr().out
    cell = ["--only", "densenet-bc100:true", "--precision", "float32", "--confirm", "none", "--no-times"]
    assert cli.main(["tables", "--memory", "200MiB", "--out", str(tmp_path), *cell]) == 0
    assert "JAX 0." in (tmp_path / "tables-200MiB-cpu.md").read_text(encoding="utf-8")
    assert cli.main(["train", "cifar10", "--out", str(tmp_path / "run")]) == 1
    assert "needs Keras's tensorflow backend" in capsys.readouterr().err
    with pytest.raises(NotImplementedError, match="Horovod needs Keras's TensorFlow backend"):
        zoo.distribute.init()


def test_the_forward_pass_draws_each_segments_noise_only_when_it_gets_there():
    def peak(rate):
        x = rows = keras.Input((8,))
        for _ in range(24):
            x = x + layers.Dense(8)(layers.Dropout(rate)(layers.Dense(1024, "tanh")(x)))
        return zoo.profile(zoo.checkpoint(keras.Model(rows, x)), 1024, steps=1).peak_bytes

    assert peak(0.1) < peak(0) + 12 * 4 * 2**20  # half a mask of 4 MiB for each layer


def with_an_extreme(function):
    blocks = [[layers.Dense(8), layers.Lambda(function), layers.Activation("tanh")] for _ in range(4)]
    return keras.Sequential([keras.Input((10, 8)), *keras.tree.flatten(blocks)])


def gradients(model):
    return jax.grad(lambda weights: (model.stateless_call(weights, [], normal(2, 10, 8))[0] ** 2).mean())


def test_a_maximum_finds_its_winner_although_xla_could_round_its_operand_in_two_ways():
    """Under XLA, JAX's own derivative of this is NaN. So the reference runs one operation at a time."""

    def less_the_maximum(x):
        x = 0.6 * x - ops.stop_gradient(ops.max(0.6 * x, -1, keepdims=True))
        return x - ops.max(x, -1, keepdims=True)

    plain = with_an_extreme(less_the_maximum)
    weights = [weight.value for weight in plain.trainable_variables]
    assert_close(jax.jit(gradients(zoo.checkpoint(plain)))(weights), gradients(plain)(weights))


def test_the_derivative_of_a_minimum_compares_nothing_with_its_result():
    def comparisons(jaxpr):
        results = [each.outvars[0] for each in jaxpr.eqns if each.primitive.name == "min"]
        own = sum(each.primitive.name == "eq" and x is y for each in jaxpr.eqns for x in each.invars for y in results)
        return own + sum(map(comparisons, core.subjaxprs(jaxpr)))

    plain = with_an_extreme(lambda x: ops.minimum(x, x[:, ::-1]))
    model, weights = zoo.checkpoint(plain), [weight.value for weight in plain.trainable_variables]
    theirs, ours = (comparisons(jax.make_jaxpr(gradients(each))(weights).jaxpr) for each in (plain, model))
    assert theirs and not ours
    assert_close(jax.jit(gradients(model))(weights), gradients(plain)(weights))
