"""The meter's figures are those of `fit`, and it says where they come from."""

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from benchmarks.sections.meter import SPARSE, fit_peak
from tests.networks import chain, mlp, normal
from zoo.backend.tf import costs

TOKENS = np.ones((4, 256), "int32")


def language_model(**compiled):
    model = keras.Sequential([keras.Input((256,), dtype="int32"), layers.Embedding(4096, 8), layers.Dense(4096)])
    model.compile("sgd", SPARSE(), **compiled)
    return model


def test_metrics_and_sample_weights_count():
    bare = zoo.profile(language_model(), 4, steps=1)
    model, weights = language_model(weighted_metrics=["accuracy"]), np.ones((4, 256), "float32")
    report = zoo.profile(model, 4, sample_weight=weights)
    assert report.peak_bytes > 1.5 * bare.peak_bytes
    assert report.peak_bytes == pytest.approx(fit_peak(model, TOKENS, TOKENS, weights), rel=0.1)
    assert zoo.checkpoint(model, zoo.Budget("1GiB", 4)).plan.peak_bytes > report.peak_bytes


def test_made_up_targets_do_not_decide_what_accuracy_means():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model.compile("sgd", lambda y, outputs: keras.ops.mean(outputs, -1), metrics=["accuracy"])
    zoo.profile(model, 8, steps=1)  # with targets in the outputs' shape
    x = normal(8, 4)
    assert model.evaluate(x, np.argmax(model(x), -1), verbose=0, return_dict=True)["accuracy"] == 1


def test_sample_weights_need_a_compiled_model():
    with pytest.raises(ValueError, match=r"compile '.*' first"):
        zoo.profile(chain(1), 2, sample_weight=np.ones(2))


@pytest.mark.parametrize("fills_the_cache", [False, True])
def test_a_budget_counts_what_a_3d_convolution_unfolds(fills_the_cache):
    """The kernel unfolds as many volumes as the processor's cache holds, but only for a batch about as large."""
    volume = 32**3 * 27 * 8 * 4
    batch_size = max(4, costs._cache_bytes() // volume) if fills_the_cache else 1
    plain = keras.Sequential([keras.Input((32, 32, 32, 8)), *(layers.Conv3D(8, 3, padding="same") for _ in range(2))])
    model = zoo.checkpoint(plain, zoo.Budget("8GiB", batch_size, optimizer="sgd"))
    peak = zoo.profile(model, batch_size, optimizer="sgd", steps=1).peak_bytes
    assert volume < peak < 1.1 * model.plan.peak_bytes


def test_a_loop_is_replayed_only_after_a_kept_loop_has_let_go():
    def peak(policy):
        first, last = (layers.GRU(64, return_sequences=True) for _ in range(2))
        model = keras.Sequential([keras.Input((32, 64)), zoo.Recompute(first) if policy else first, last])
        return zoo.profile(model, 256).peak_bytes

    assert peak(True) < 0.75 * peak(False)


def test_a_budget_is_met_where_the_estimate_for_the_whole_batch_is_too_high():
    plain = language_model()  # with no metric the loss works in place, which that estimate does not count on
    memory = 1.1 * zoo.profile(plain, 4, steps=1).peak_bytes
    assert zoo.profile(zoo.checkpoint(plain, zoo.Budget(memory, 4)), 4, steps=1).peak_bytes <= memory


@pytest.mark.parametrize(
    ("build", "batch_size", "part", "advice"),
    [
        (language_model, 4, "loss", 'the policy "memory" computes'),
        (lambda: chain(8), 4096, "activations", "stronger policy"),
        (lambda: mlp(2, 1024), 1, "weights", "Freeze some layers"),
    ],
)
def test_the_peak_is_explained(build, batch_size, part, advice):
    report = zoo.profile(build(), batch_size, steps=1)
    parts = {name: size for name, size in vars(report.breakdown).items() if isinstance(size, int)}
    assert sum(parts.values()) == report.peak_bytes
    assert parts[part] > 0.4 * report.peak_bytes
    assert advice in str(report)


def test_each_remedy_for_the_optimizers_state_takes_what_the_report_says():
    parts = [layers.Embedding(300, 128), layers.EinsumDense("ab,bcd->acd", (4, 64)), layers.Dense(200)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *parts])
    report = zoo.profile(model, 1, optimizer="adam", steps=1).breakdown
    assert "Most of it is the optimizer's state" in str(report) and "with Adafactor" in str(report)
    lora, *leaner = report.remedies
    optimizers = {name: getattr(keras.optimizers, name)() for name in leaner} | {lora: keras.optimizers.Adam()}
    assert leaner == ["Lion", "Adafactor", "SGD"]
    for name, optimizer in optimizers.items():
        for layer in parts if name == lora else ():
            layer.enable_lora(8)
        optimizer.build([weight for weight in model.trainable_weights if name != lora or "lora" in weight.name])
        state = sum(variable.numpy().nbytes for variable in optimizer.variables)
        assert report.remedies[name] == pytest.approx(state, abs=32)


def test_the_advice_is_not_to_do_what_was_done():
    parts = [layers.Conv2D(16, 1), layers.Activation("tanh"), layers.Conv2D(1, 1, name="last")]
    plain = keras.Sequential([keras.Input((64, 64, 1)), *parts])
    done = zoo.stream(zoo.checkpoint(plain, "memory"), 64, "last")
    before, after = (zoo.profile(model, 4, steps=1).breakdown.advice for model in (plain, done))
    assert "zoo.stream" in before
    assert "Smaller tiles" in after and "zoo.stream" not in after and '"memory"' not in after
    budgeted = zoo.checkpoint(plain, zoo.Budget("128MiB", 4))
    within, above = (zoo.profile(budgeted, size, steps=1).breakdown.advice for size in (4, 512))
    assert "within its budget" in within and "above its budget" in above


def test_the_largest_tensors_are_named():
    parts = [layers.Dense(512, name="wide"), layers.Activation("tanh", name="bend"), layers.Dense(8)]
    plain = keras.Sequential([keras.Input((8,)), *parts])
    before = zoo.profile(plain, 64, steps=1).breakdown
    assert [(each.layer, each.shape) for each in before.largest[:2]] == [("wide", (64, 512)), ("bend", (64, 512))]
    assert before.activations == 64 * 512 * 4
