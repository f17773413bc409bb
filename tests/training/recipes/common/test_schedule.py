import pytest

from training.recipes.common.schedule import cosine, stepped


def test_the_papers_schedule():
    schedule = stepped(batch_size=64, epochs=300, steps_per_epoch=782)
    steps = [0, 150 * 782 - 1, 150 * 782, 225 * 782 - 1, 225 * 782]
    assert [schedule(step) for step in steps] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])


def test_a_larger_batch_warms_up_to_a_scaled_rate():
    schedule = stepped(batch_size=256, epochs=100, steps_per_epoch=10)
    assert [schedule(step) for step in (0, 25, 50, 499, 500)] == pytest.approx([0.1, 0.25, 0.4, 0.4, 0.04])


def test_scaling_is_capped_and_a_short_run_has_a_short_warmup():
    assert str(stepped(batch_size=6000, epochs=4, steps_per_epoch=9)) == (
        "Learning rate 0.8, warmed up over 9 steps, cut tenfold after steps 18 and 27."
    )


def test_a_given_rate_is_neither_scaled_nor_capped():
    assert stepped(batch_size=6000, epochs=100, steps_per_epoch=9, peak=2.0)(45) == 2.0


def test_the_cosine_schedule_wastes_no_step():
    schedule = cosine(peak=2.0, steps=40)
    assert [schedule(step) for step in (0, 3, 4, 22)] == pytest.approx([0.5, 2, 2, 1])
    assert 0 < schedule(39) < 0.01
    assert cosine(peak=2.0, steps=1)(0) == 2
