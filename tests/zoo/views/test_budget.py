"""`zoo.Budget`."""

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from tests.networks import assert_same, chain, mlp, normal, peak_for_a_budget, precision, residual
from zoo.views.model import Checkpointed, with_policy


def smallest(model, batch_size, **options):
    """Without slices of the batch."""
    with pytest.raises(zoo.BudgetError, match=r"smallest budget that works is \d+MiB") as refusal:
        with_policy(model, zoo.Budget(1, batch_size, **options))
    return refusal.value.smallest


def test_steps_stay_inside_their_budgets():
    plain = chain()
    plain.compile("adam", "mse")
    least, most = smallest(plain, 4096), peak_for_a_budget(plain, 4096)
    assert least < 0.5 * most
    for memory in np.linspace(least, most, 3):
        model = zoo.checkpoint(plain, zoo.Budget(memory, 4096))
        peak = peak_for_a_budget(model, 4096, steps=2)
        assert peak <= memory
        assert model.plan.peak_bytes == pytest.approx(peak, rel=0.15)


@pytest.mark.tensorflow
def test_half_precision_convolutions_are_costed_without_their_float32_copies():
    x = images = keras.Input((32, 32, 32))
    with precision("mixed_float16"):
        for index in range(12):
            x = zoo.blocks.conv_norm(x, 32, 3, name=f"unit{index}")
    model = keras.Model(images, layers.GlobalAveragePooling2D(dtype="float32")(x))
    model.compile("sgd", "mse")
    model = zoo.checkpoint(model, zoo.Budget("1GiB", 128))
    # Counting the copies as kept would predict 1.8 times the peak.
    assert model.plan.peak_bytes == pytest.approx(zoo.profile(model, 128, steps=1).peak_bytes, rel=0.3)


def test_the_tightest_plan_is_exact():
    plain = residual(4, width=32, size=16)
    model = zoo.checkpoint(plain, zoo.Budget(smallest(plain, 256), 256))
    assert any(row.depth for row in model.plan.rows)
    assert_same(model, normal(2, 16, 16, 3), reference=plain)


def test_more_memory_never_buys_more_recomputation():
    plain = mlp(6, 64)
    budgets = np.geomspace(1, 6, 12) * smallest(plain, 8192)
    extra = [zoo.checkpoint(plain, zoo.Budget(memory, 8192)).plan.extra_passes for memory in budgets]
    assert extra == sorted(extra, reverse=True)
    assert extra[-1] == 0
    assert len(set(extra)) > 3


def test_it_counts_weights_gradients_and_optimizer_state():
    plain, weights = mlp(8, 512), 8 * 512 * 512 * 4
    peaks = {
        name: zoo.checkpoint(plain, zoo.Budget("1GiB", 1, optimizer=name)).plan.peak_bytes for name in ("sgd", "adam")
    }
    assert peaks["sgd"] == pytest.approx(2 * weights, rel=0.25)
    assert peaks["adam"] - peaks["sgd"] == pytest.approx(2 * weights, rel=0.02)
    plain.compile("sgd", "mse")
    assert zoo.checkpoint(plain, zoo.Budget("1GiB", 1)).plan.peak_bytes == pytest.approx(peaks["sgd"], rel=0.01)


def test_it_plans_sizes_that_could_never_run():
    plain = residual(size=None)
    with pytest.raises(ValueError, match="input_shape"):
        zoo.checkpoint(plain, zoo.Budget("1GiB"))
    by_shape = smallest(plain, 1000, input_shape=(4000, 4000, 3))
    assert by_shape > 2**40
    assert smallest(plain, 1000, sample=np.zeros((1, 4000, 4000, 3), "uint8")) == by_shape


@pytest.mark.parametrize("arguments", [("6", 1), ("lots", 1), (-1, 1), ("1GiB", 0), ("1GiB", 1.5)])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"amount of memory|whole number"):
        zoo.Budget(*arguments)


def test_a_saved_budget_that_no_longer_fits_still_opens():
    config = zoo.checkpoint(residual(), zoo.Budget("1GiB", 4)).get_config()
    config["policy"]["memory"] = 1
    with pytest.warns(UserWarning, match="Using the smallest"):
        assert Checkpointed.from_config(config).policy.memory > 1
