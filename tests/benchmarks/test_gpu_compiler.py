"""Savings must survive XLA's GPU compiler, which needs no GPU. `make jax` installs it."""

import functools

import keras
import pytest
from keras import layers

import zoo
from benchmarks import stock
from benchmarks.gpu import export, plans

pytestmark = pytest.mark.gpu_compiler


def residual():
    x = images = keras.Input((64, 64, 16))
    for index in range(6):
        x = zoo.blocks.bottleneck(x, 16, f"block{index}")
    return keras.Model(images, layers.GlobalAveragePooling2D()(x))


def attention(depth=2):
    x = rows = keras.Input((1024, 64))
    for _ in range(depth):
        x = zoo.blocks.TransformerBlock(4, 128, dropout=0.0)(x)
    return keras.Model(rows, layers.GlobalAveragePooling1D()(x))


def planned(build, policy, card="H100", **step):
    exported = export.exported(lambda: zoo.checkpoint(build(), policy), 16, **step)
    return plans.of_step(exported, [card])["plans"][card]


def test_a_residual_network_drops_its_sums_and_repeats_no_convolution_under_speed():
    plain, speed, true = (planned(residual, policy) for policy in (False, "speed", True))
    assert speed["bytes"] < 0.8 * plain["bytes"]
    assert true["bytes"] < 0.55 * plain["bytes"]
    # Each block has 17 · 16² multiplications at each position, in three passes. The images need no gradient.
    assert plain["multiplications"] == pytest.approx(3 * 6 * 17 * 16**2 * 16 * 64**2, rel=0.02)
    assert speed["multiplications"] == plain["multiplications"]
    assert 1.2 < true["multiplications"] / plain["multiplications"] < 1.34


def test_tiles_hold_no_attention_matrix_on_an_older_card_and_their_loops_are_counted():
    plain, tiles = (planned(attention, policy, "T4") for policy in (False, "memory"))
    matrix = 16 * 4 * 1024**2 * 4
    assert tiles["bytes"] < matrix / 2 < 2 * matrix < plain["bytes"]
    deeper, rows = planned(functools.partial(attention, 4), "memory", "T4"), 16 * 1024 * 64 * 4
    assert deeper["bytes"] - tiles["bytes"] < 2 * 2 * rows  # a block keeps its input, and none of its loops' zeros
    # Two blocks, of three passes each. The last one's output is not needed, so only the first block runs twice.
    assert tiles["multiplications"] / plain["multiplications"] == pytest.approx(7 / 6, rel=0.02)


def test_a_u_net_of_stock_layers_keeps_a_budget_for_the_gpu():
    build = functools.partial(stock.unet, (16, 32))
    memory = 0.8 * planned(build, False, optimizer="sgd")["bytes"]
    assert planned(build, zoo.Budget(memory, 16, optimizer="sgd", xla=True), optimizer="sgd")["bytes"] < memory


def test_the_terms_of_a_replayed_sum_are_not_kept_for_a_kept_layer_after_it():
    def build():
        x = images = keras.Input((64, 64, 16))
        for _ in range(4):
            inputs = keras.Input(x.shape[1:])
            terms = [layers.Conv2D(16, 1)(inputs) for _ in range(2)]
            x = zoo.Recompute(keras.Model(inputs, layers.ReLU()(terms[0] * terms[1] + inputs)))(x)
            x = layers.Conv2D(16, 1)(x)
        return keras.Model(images, layers.GlobalAveragePooling2D()(x))

    tensor = 16 * 64 * 64 * 16 * 4
    step = export.exported(build, 16)
    # Each block keeps two tensors, and one replay takes about seven. The terms would add two for each earlier block.
    assert plans.of_step(step, ["H100"])["plans"]["H100"]["bytes"] < 17 * tensor
