"""A few seeds that cover every mechanism, mode and precision. `make test-differential` runs many more."""

import pytest

from tests.differential import case, worker
from tests.differential.draw import MECHANISMS, PRECISIONS, Draw

IN_TILES = [6, 11, 15, 80]
REPLAYED = [1, 5, 26, 27, 29, 32, 37, 39, 60]


@pytest.mark.parametrize("seed", [*IN_TILES, *REPLAYED])
def test_it_trains_like_the_plain_model(seed):
    result = case.check(seed)
    assert result["verdict"] == "passed", worker.described(result)
    assert result["tiled"] == (seed in IN_TILES) and not result["redraws"]


def test_a_loop_is_replayed_through_time():
    result = case.check(3)
    assert result["verdict"] == "passed" and result["through time"], worker.described(result)


def test_the_seeds_cover_every_mechanism_mode_and_precision():
    draws = [Draw(seed) for seed in (*IN_TILES, *REPLAYED)]
    assert {d.mechanism for d in draws} == {*MECHANISMS, "slices"}
    assert {d.is_small for d in draws} == {False, True}
    assert {d.precision for d in draws} | {"float64"} == {*PRECISIONS}  # older versions of Keras draw no float64


def test_a_small_error_fails_and_so_does_a_model_that_replays_nothing():
    with case.drawing(14) as d:
        drawn = case.Case(d)
        expected = drawn.train(drawn.plain)
        assert case.judge(drawn, expected, drawn.plain)[0]["verdict"] == "nothing replayed"
        model = drawn.saving_memory()
        drawn.compile(model)
        assert case.judge(drawn, expected, model)[0]["verdict"] == "passed"
        model.optimizer.learning_rate = model.optimizer.learning_rate * 1.001
        assert case.judge(drawn, expected, model)[0]["verdict"] == "differs"


@pytest.mark.tensorflow
@pytest.mark.parametrize(("seed", "part"), [(1185, "SimpleRNN"), (1227, "with a penalty")])
def test_a_loop_over_variables_is_replayed_under_xla_and_a_shared_layer_adds_its_loss_once(seed, part):
    result = case.check(seed)
    assert result["verdict"] == "passed" and part in result["report"], worker.described(result)
