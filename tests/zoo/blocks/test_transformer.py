import keras
import numpy as np
import pytest
from keras import ops

import zoo
from benchmarks import stock
from tests.backends import tf
from tests.networks import (
    MODES,
    POLICIES,
    activation_peak,
    assert_close,
    assert_same,
    normal,
    peak_for_a_budget,
    precision,
    run_in_mode,
)
from zoo.backend import autodiff
from zoo.blocks import Attention, FeedForward, TransformerBlock
from zoo.views.model import with_policy

WIDTH = 8


def around(*blocks, length=None, width=WIDTH):
    inputs = [keras.Input((length, width)), keras.Input((length,), dtype="bool")]
    x = inputs[0]
    for block in blocks:
        x = block(x, inputs[1]) if not isinstance(block, keras.Layer) else block(x, mask=inputs[1])
    model = keras.Model(inputs, x)
    if len(blocks) == 1:  # BERT's start is so small that attention would be nearly uniform
        model.set_weights([0.4 * normal(*w.shape, seed=i) for i, w in enumerate(model.get_weights())])
    return model


def batch(length):
    """A whole sequence and a padded one."""
    return [normal(2, length, WIDTH), np.arange(length) < np.array([[length], [length // 2 + 1]])]


def results(model, inputs, mode=MODES[0]):
    def compute(x, mask):
        def forward(x):
            y = model([x, mask], training=True)
            return ops.sum(ops.cast(y, "float32") * normal(*x.shape, seed=9)), y

        gradients, y = autodiff.gradients_of(forward, model.trainable_weights, [x])
        return y, [ops.ravel(g) for g in (gradients[-1], *gradients[:-1])]

    return run_in_mode(compute, [*map(ops.convert_to_tensor, inputs)], mode, model.variables)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("policy", [False, "memory"])
def test_a_block_equals_one_of_kerass_layers(policy, causal):
    ours = around(TransformerBlock(2, 16, causal=causal))
    theirs = around(lambda x, mask: stock.encoder_block(x, mask, 2, 16, 0, causal))
    theirs.set_weights([w.reshape(like.shape) for w, like in zip(ours.get_weights(), theirs.weights, strict=True)])
    for actual, expected in zip(*(results(m, batch(131)) for m in (zoo.checkpoint(ours, policy), theirs)), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("length", [1, 64, 65, 131])
def test_no_policy_changes_the_dropout_masks(policy, length):
    plain = around(TransformerBlock(2, 16, dropout=0.3))
    assert_same(zoo.checkpoint(plain, policy), batch(length), reference=plain)


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("policy", POLICIES)
def test_in_a_graph_and_under_xla(policy, mode):
    plain = around(TransformerBlock(2, 16, dropout=0.3))
    assert_same(zoo.checkpoint(plain, policy), batch(131), mode, reference=plain)


@pytest.mark.tensorflow
def test_one_trace_serves_every_length():
    plain = around(TransformerBlock(2, 16, dropout=0.3))
    model, seeds = zoo.checkpoint(plain, "memory"), [v for v in plain.variables if "seed" in v.name]

    def gradients(model, x, mask):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model([x, mask], training=True) * x)
        return tape.gradient(loss, model.trainable_weights)

    specs = [tf.TensorSpec((None, None, WIDTH)), tf.TensorSpec((None, None), tf.bool)]
    traced = [tf.function(lambda *both, m=m: gradients(m, *both), input_signature=specs) for m in (model, plain)]
    for length in (5, 131):
        before, found = [seed.numpy() for seed in seeds], []
        for function in traced:
            for seed, value in zip(seeds, before, strict=True):
                seed.assign(value)
            found.append(function(*batch(length)))
        assert_close(*found)


@pytest.mark.parametrize("block", [lambda: Attention(2, 0.3), lambda: FeedForward(16, "relu")])
def test_the_parts_work_alone(block):
    plain = around(block())
    assert_same(zoo.checkpoint(plain, "memory"), batch(131), reference=plain)


@pytest.mark.parametrize("name", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_fully_padded_row_gives_no_nan(name):
    with precision(name):
        plain = around(TransformerBlock(2, 16, dropout=0.1))
    model, inputs = zoo.checkpoint(plain, "memory"), [normal(2, 70, WIDTH), np.arange(70) < np.array([[70], [0]])]
    assert all(np.isfinite(np.asarray(x, "float32")).all() for x in keras.tree.flatten(results(model, inputs)))
    assert_same(model, inputs, reference=plain)


def test_attention_dropout_has_its_rate_and_never_repeats():
    """With equal scores and one-hot values, the output is the mask itself."""
    length = 128
    layer = Attention(1, dropout=0.25)
    layer.build((None, length, length))
    for part, scale in ((layer.query, 0), (layer.value, 1), (layer.merge, 1)):
        part.kernel.assign(scale * np.eye(length))
    x = np.eye(length, dtype="float32")[None].repeat(2, 0)
    first, second = (np.asarray(layer(x, training=True, policy="memory")) * length for _ in range(2))
    np.testing.assert_allclose(np.unique(first.round(4)), [0, 1 / 0.75], atol=1e-3)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    for a, b in ((first, second), (first[0], first[1]), (first[:, :64], first[:, 64:])):
        assert ((a == 0) & (b == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    np.testing.assert_allclose(np.asarray(layer(x)) * length, 1, atol=1e-5)


@pytest.mark.tensorflow
@pytest.mark.parametrize("policy", [False, "memory"])
def test_second_order_gradients_equal_kerass(policy):
    ours = around(TransformerBlock(2, 16))
    ours.layers[-1].attention.dropout = 1e-9  # drops nothing, but takes dropout's own gradient
    theirs = around(lambda x, mask: stock.encoder_block(x, mask, 2, 16, 0))
    theirs.set_weights([w.reshape(like.shape) for w, like in zip(ours.get_weights(), theirs.weights, strict=True)])
    x, mask = map(tf.constant, batch(70))

    def penalty(model):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.reduce_sum(model([x, mask], training=True) * normal(*x.shape, seed=9))
            total = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return [tf.reshape(g, [-1]) for g in outer.gradient(total, model.trainable_weights[:-1])]

    assert_close(penalty(zoo.checkpoint(ours, policy)), penalty(theirs), 1e-4)


def test_kerass_own_masks_arrive():
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), keras.layers.Embedding(9, WIDTH, mask_zero=True), TransformerBlock(2, 16)]
    )
    assert_close(zoo.checkpoint(model, "memory")(np.array([[3, 4, 0, 0]]))[:, :2], model(np.array([[3, 4]])))


@pytest.mark.parametrize("xla", [False, True])
def test_memory_never_holds_the_whole_matrix(xla):
    model = zoo.checkpoint(around(TransformerBlock(2, 16, dropout=0.1), length=2048), "memory")
    assert activation_peak(model, 1, xla=xla) < 0.25 * (2 * 2048 * 2048 * 4)


def test_a_budget_takes_tiles_only_when_it_must():
    plain = around(*(TransformerBlock(4, 128, dropout=0.1) for _ in range(2)), length=512, width=32)
    with pytest.raises(zoo.BudgetError) as refusal:
        with_policy(plain, zoo.Budget(1, batch_size=8))
    for memory, has_tiles in ((refusal.value.smallest, True), (8 * refusal.value.smallest, False)):
        model = zoo.checkpoint(plain, zoo.Budget(memory, batch_size=8))
        assert ("a few rows at a time" in str(model.plan)) == has_tiles
        assert peak_for_a_budget(model, 8, optimizer="adam", loss="mse") <= memory


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="8 cannot be divided among 3 heads"):
        Attention(3)(normal(1, 4, 8))
    with pytest.raises(ValueError, match=r"mask of shape \(batch, length\)"):
        Attention(2)(normal(1, 4, 8), mask=np.ones((1, 4, 4), bool))
    with pytest.raises(ValueError, match="activation must be one of"):
        FeedForward(8, "gleu")
