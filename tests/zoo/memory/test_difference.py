import numpy as np
import pytest

from zoo.memory.difference import PRECISIONS, difference

FLOAT32 = PRECISIONS["float32"]
LARGE = np.ones(100, np.float32)


def test_a_small_tensor_cannot_hide_behind_a_large_one():
    expected = {"large": LARGE, "small": 1e-9 * LARGE}
    nudged = {name: x * np.float32(1 + 1e-6) for name, x in expected.items()}
    found = difference({"large": LARGE, "small": 2e-9 * LARGE}, expected, FLOAT32, [nudged])
    assert (found.ok, found.worst, found.worst_error) == (False, "small", pytest.approx(1))
    assert found.error == pytest.approx(1e-9)


@pytest.mark.parametrize(("value", "ok"), [(3e-7, True), (1e-2, False)])
def test_rounding_around_zero_is_judged_by_the_other_tensors(value, ok):
    expected = {"kernel": LARGE, "bias": np.zeros(1, np.float32)}
    assert difference({**expected, "bias": np.float32([value])}, expected, FLOAT32, [expected]).ok == ok


@pytest.mark.parametrize(("error", "noise", "ok"), [(1e-2, 1e-6, False), (1e-2, 1e-2, True), (0.5, 0.5, False)])
def test_noise_excuses_an_error_of_its_size_up_to_a_ceiling(error, noise, ok):
    found = difference({"x": LARGE * (1 + error)}, {"x": LARGE}, FLOAT32, [{"x": LARGE * (1 - noise)}])
    assert found.ok == ok


def test_noise_that_is_not_finite_excuses_nothing():
    assert not difference({"x": LARGE * 1.01}, {"x": LARGE}, FLOAT32, [{"x": LARGE * np.inf}]).ok


@pytest.mark.parametrize("other", [np.int64([10**9, 1]), np.int64([10**9]), np.int32([10**9, 0]), None])
def test_integers_shapes_and_types_must_be_equal(other):
    assert not difference({"seed": other}, {"seed": np.int64([10**9, 0])}, FLOAT32).ok
