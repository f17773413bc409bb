"""`zoo.Budget`, and the dynamic programme behind it."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from tests.networks import assert_same, chain, mlp, normal, precision, residual
from zoo.recompute.api.model import Checkpointed
from zoo.recompute.engine.graph import graph_of
from zoo.recompute.engine.plan import Replay
from zoo.recompute.planning import dynamic_program, planner
from zoo.recompute.planning.cost_analysis import analyse
from zoo.recompute.planning.estimate import Estimator


def smallest(model, batch_size, **options):
    with pytest.raises(zoo.BudgetError, match=r"smallest budget that works is \d+MiB") as refusal:
        zoo.checkpoint(model, zoo.Budget(1, batch_size, **options))
    return refusal.value.smallest


def test_steps_stay_inside_their_budgets():
    plain = chain()
    plain.compile("adam", "mse")
    least, most = smallest(plain, 4096), zoo.profile(plain, 4096, steps=1).peak_bytes
    assert least < 0.5 * most
    for memory in np.linspace(least, most, 3):
        model = zoo.checkpoint(plain, zoo.Budget(memory, 4096))
        peak = zoo.profile(model, 4096, steps=2).peak_bytes
        assert peak <= memory
        assert model.plan.peak_bytes == pytest.approx(peak, rel=0.15)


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


def every_plan(links):
    """Each way to run a chain: its first link in one of its own ways, or some of its first links replayed."""
    if not links:
        yield []
        return
    for way, rest in itertools.product(links[0].ways, every_plan(links[1:])):
        yield [*way, *rest]
    for split in range(1, len(links)):
        for inside, rest in itertools.product(every_plan(links[:split]), every_plan(links[split:])):
            yield [Replay(tuple(inside)), *rest]


@pytest.mark.parametrize("seed", range(4))
def test_the_planner_matches_brute_force(seed):
    parts = [keras.Input((16,))]
    for width in np.random.default_rng(seed).integers(4, 64, 5):
        parts += [layers.Dense(int(width)), layers.Activation("sigmoid"), layers.Activation("tanh")]
    graph = graph_of(keras.Sequential(parts))
    estimator = Estimator(graph, analyse(graph))
    links = dynamic_program.coarsened(estimator, planner.budget_links(estimator), 5)
    costs = [estimator.cost(plan) for plan in every_plan(links)]
    table = dynamic_program.Table(estimator, links, 1.01 * max(cost.working for cost in costs))

    def best(memory):
        return min((cost.extra for cost in costs if cost.working <= memory), default=np.inf)

    answers = set()
    for slots in range(0, dynamic_program.SLOTS + 1, 50):
        extra = table.extra(outermost=False)[slots]
        # The table rounds each link up to a whole slot.
        assert best(slots * table.slot) <= extra * (1 + 1e-9) <= best((slots - 6) * table.slot) * (1 + 2e-9)
        if np.isfinite(extra):
            cost = estimator.cost(table.segments(slots, outermost=False))
            assert cost.working <= slots * table.slot
            assert cost.extra == pytest.approx(extra)
            answers.add(extra)
    assert len(answers) > 2
