import keras
import pytest
from keras import layers

import zoo
from zoo.memory.search import MARGIN, largest, probe

MIB = 2**20


def wide():
    return keras.Sequential([keras.Input((4,)), layers.Dense(16384, "tanh"), layers.Dense(1)])


def test_the_size_is_confirmed_and_nearly_fills_the_memory():
    model, log = wide(), []
    report = zoo.max_batch_size(model, "128MiB", log=log.append)
    assert (report.confirmed, report.optimizer) == (True, "Adam")
    assert f"Trying batch {report.batch_size:,} in 128 MiB." in log
    assert report.batch_size < report.fails_at <= 1.05 * report.batch_size
    assert len(log) <= 5  # the probes, and four trials
    assert 96 * MIB < report.peak_bytes <= 128 * MIB
    assert zoo.profile(model, report.batch_size, optimizer="adam").peak_bytes == pytest.approx(report.peak_bytes, 0.06)


def test_a_prediction_is_not_called_confirmed_and_may_exceed_the_machine():
    with pytest.raises(ValueError, match="confirm=False"):
        zoo.max_batch_size(wide(), "1000TiB")
    report = zoo.max_batch_size(wide(), "1000TiB", optimizer="sgd", confirm=False)
    assert (report.confirmed, report.optimizer, report.step_seconds) == (False, "SGD", None)
    assert 1.9 <= report.bytes_per_example / (16384 * 4) <= 3.1  # two or three activations, and some noise
    assert "not confirmed" in str(report)


def test_batch_one_does_not_fit():
    report = zoo.max_batch_size(keras.Sequential([keras.Input((1024,)), layers.Dense(1024)]), "12MiB")
    assert (report.batch_size, report.confirmed) == (0, False)
    assert report.peak_bytes > 16 * MIB  # weights, gradients and two moments
    assert "does not fit in 12.0 MiB, even at batch 1" in str(report)


# The search itself, on curves whose answer is known.


@pytest.mark.parametrize(
    "curve",
    [
        lambda size: max(800 + size / 10, 400 + size),  # the gradients make the peak of a small batch
        lambda size: 5 + size + min(4 * size, 30),  # scratch space stops growing
        lambda size: 100 + 3000 * size,
    ],
)
def test_probes_go_on_until_the_slope_is_the_true_one(curve):
    growth = probe(lambda size: int(curve(size) * MIB), 12000 * MIB)
    size = growth.largest_batch(12000 * MIB)
    assert curve(size) <= 12000 * (1 - MARGIN) < curve(size + 1)
    assert max(growth.peaks) <= 2048


@pytest.mark.parametrize(
    ("slope", "runs_up_to", "trials"),
    [(10, 1000, 2), (20, 1000, 3), (5, 3000, 3), (10, 900, 5), (10, 500, 10), (10, 1, 9), (10, 0, 9)],
)
def test_the_size_ran_and_is_near_one_that_failed(slope, runs_up_to, trials):
    tried = []

    def trial(size):
        tried.append(size)
        return slope * size if size <= runs_up_to else None

    best = largest(trial, 10_000, range(1, 10**6), 970, known={1: 10, 2: 20})
    assert len(tried) == len(set(tried)) <= trials
    assert (
        best
        <= min(runs_up_to, 10_000 // slope)
        < min(size for size in tried if size > best)
        <= max(1.05 * best, best + 1)
    )
    assert best in tried or (best, tried[-1]) == (0, 1)


@pytest.mark.parametrize(
    ("peak_of", "best", "trials"),
    [(lambda n: 500 + 9 * n, 1055, 3), (lambda n: max(min(12 * n, 9300), 7 * n), 1428, 6)],
)
def test_a_peak_that_fills_the_memory_ends_the_search_also_beyond_a_level_stretch(peak_of, best, trials):
    tried = []
    size = largest(lambda n: tried.append(n) or peak_of(n), 10_000, range(1, 10**6), 700, enough=0.98)
    assert size <= best and peak_of(size) >= 9800 and len(tried) <= trials


def test_peaks_that_do_not_fall_with_the_size_end_the_search_soon():
    tried = []
    assert largest(lambda size: tried.append(size) or (1200 if size > 300 else 900), 1000, range(1, 1001), 1000) > 250
    assert len(tried) <= 10
