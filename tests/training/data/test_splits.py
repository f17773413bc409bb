import collections
import itertools

import numpy as np
import pytest

from training import UserError
from training.data.splits import Splits
from training.data.text.sentences import Example


def examples(pairs):
    return [Example((str(at),), label, group) for at, (label, group) in enumerate(pairs)]


def patients(count, seed):
    """Of very different sizes. Most have one class, and one class is rare."""
    random = np.random.default_rng(seed)
    return examples(
        ("abc"[own if random.random() < 0.9 else 0], f"P{number}")
        for number, own in enumerate(np.resize([0, 0, 1, 0, 1, 2], count))
        for _ in range(random.integers(1, 20))
    )


def shares(part, everything):
    held, totals = (collections.Counter(each.label for each in own) for own in (part, everything))
    return np.array([held[label] / totals[label] for label in sorted(totals)])


@pytest.mark.parametrize(("count", "seed"), [(60, 0), (60, 1), (3000, 2)])
def test_groups_stay_whole_and_the_classes_balanced(count, seed):
    everything = patients(count, seed)
    data = Splits(everything, [], []).drawn(0.2, 0.1, seed, "")
    assert sum(len({each.group for each in part}) for part in data.parts.values()) == count
    np.testing.assert_allclose(shares(data.validation, everything), 0.2, atol=0.04)
    np.testing.assert_allclose(shares(data.test, everything), 0.1, atol=0.04)
    assert Splits(everything, [], []).drawn(0.2, 0.1, seed, "") == data
    assert Splits(everything, [], []).drawn(0.2, 0.1, seed + 1, "") != data


@pytest.mark.parametrize("seed", range(3))
def test_no_choice_of_a_few_groups_is_better_balanced(seed):
    everything = patients(12, seed)
    groups = {each.group for each in everything}
    choices = (set(chosen) for count in range(1, 12) for chosen in itertools.combinations(groups, count))
    every = (shares([each for each in everything if each.group in chosen], everything) for chosen in choices)
    best = min(np.square(own - 0.25).sum() for own in every if own.min() > 0 and own.max() < 1)
    found = shares(Splits(everything, [], []).drawn(0.25, None, 0, "").validation, everything)
    assert np.square(found - 0.25).sum() == pytest.approx(best)


def test_two_spellings_are_one_group_and_every_class_is_trained_on():
    data = Splits(examples([("a", "p1"), ("a", "P1"), ("b", "01"), ("b", "1"), ("b", "2")]), [], []).drawn(
        0.3, None, 0, ""
    )
    assert [each.group for each in data.validation] == ["2"]
    with pytest.raises(UserError, match=r"No class has groups .* to spare"):
        Splits(data.train, [], []).drawn(0.3, None, 0, "")


def test_a_test_share_leaves_the_validation_split_as_it_is():
    whole = Splits(examples([("a", ""), ("b", "")] * 20), [], [])
    data = whole.drawn(0.2, 0.25, 0, "")
    assert [len(part) for part in data.parts.values()] == [22, 8, 10]
    assert data.validation == whole.drawn(0.2, None, 0, "").validation


def test_the_users_own_split_may_not_divide_a_group():
    one, two, three = examples([("a", "P1"), ("b", "P2"), ("a", "p1")])
    with pytest.raises(UserError, match="The group 'p1' is in the train and the test split"):
        Splits([one, two], [], [three]).check("images")


def test_an_example_on_two_sides_stays_on_the_later_one():
    a, b, c, d = examples([("x", "")] * 4)
    assert Splits([a, b, c, b], [b, c], [c, d]).apart() == Splits([a], [b], [c, d])
    with pytest.raises(UserError, match="Every training example of 'x' is also held out"):
        Splits([a], [a], []).apart()
