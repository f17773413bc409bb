import numpy as np
import pytest

from zoo.memory.difference import difference

LARGE = np.ones(100, np.float32)


def test_a_small_tensor_cannot_hide_behind_a_large_one():
    found = difference({"large": LARGE, "small": 2e-9 * LARGE}, {"large": LARGE, "small": 1e-9 * LARGE}, 1e-4)
    assert (found.ok, found.worst, found.worst_error) == (False, "small", pytest.approx(1))
    assert found.error == pytest.approx(1e-9)


@pytest.mark.parametrize(("name", "ok"), [("bias", True), ("kernel", False)])
def test_slack_is_for_the_tensor_that_it_names(name, ok):
    expected = {"kernel": LARGE, "bias": np.zeros(1, np.float32)}
    assert difference({**expected, "bias": np.float32([3e-7])}, expected, 1e-4, {name: 1e-6}).ok == ok


@pytest.mark.parametrize("other", [np.int64([10**9, 1]), np.int64([10**9]), np.int32([10**9, 0]), None])
def test_integers_shapes_and_types_must_be_equal(other):
    assert not difference({"seed": other}, {"seed": np.int64([10**9, 0])}, 1e-4).ok
