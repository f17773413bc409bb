import time

import numpy as np
import pytest

from training.data import threads
from training.data.images import shapes
from training.data.images.feed import Feed

SHAPES = np.array([(2, 3)] * 7 + [(4, 4)] * 2)


def load(index):
    """An image that shows which one it is, and which way up."""
    image = np.full((*SHAPES[index], 3), index, np.uint8)
    image[0, 0, 1] = 255
    return image


def feed(batch_size=3):
    return Feed(range(9), np.arange(9, dtype=np.int32), SHAPES, load, batch_size)


def test_an_epoch_has_every_image_in_batches_of_one_shape():
    batches = list(feed().augmented(0, 0, range(feed().batch_count), "none"))
    assert sorted(batch.images.shape[:3] for batch in batches) == [(2, 4, 4)] + [(3, 2, 3)] * 3
    assert {label for batch in batches for label in batch.labels} == set(range(9))
    for batch in batches:
        np.testing.assert_array_equal(batch.images, [load(label) for label in batch.labels])


def test_a_batch_depends_on_seed_epoch_and_position_alone():
    whole = list(feed().augmented(5, 1, range(4), "both"))
    np.testing.assert_equal(list(feed().augmented(5, 1, range(2, 4), "both")), whole[2:])
    for seed, epoch in ((5, 2), (6, 1)):
        other = feed().augmented(seed, epoch, range(4), "both")
        assert [batch.labels.tolist() for batch in other] != [batch.labels.tolist() for batch in whole]


@pytest.mark.parametrize(("flip", "corners"), [("none", {0}), ("horizontal", {0, 2}), ("both", {0, 2, 3, 5})])
def test_flips(flip, corners):
    batches = [batch for epoch in range(9) for batch in feed().augmented(0, epoch, range(4), flip)]
    assert {image[..., 1].argmax() for batch in batches for image in batch.images if len(image) == 2} == corners


def test_scoring_labels_each_image_once_in_full_batches():
    batches = list(feed().in_order())
    assert [batch.labels.tolist() for batch in batches] == [[0, 1, 2], [3, 4, 5], [6], [7, 8]]
    assert [len(batch.images) for batch in batches] == [3, 3, 3, 2]


@pytest.mark.parametrize(("size", "most"), [((3000, 4000), 2), ((32, 32), 1 + threads.WORKERS)])
def test_only_a_few_images_are_read_ahead(size, most):
    loaded = []
    batches = Feed(range(99), np.arange(99), np.tile(size, (99, 1)), lambda at: loaded.append(at) or 0, 1).in_order()
    next(batches)
    time.sleep(0.1)
    assert 1 <= len(loaded) <= most


def test_a_few_sizes_are_kept_as_they_are():
    sizes = [[10, 10], [30, 20], [20, 30], [10, 11]]
    assert shapes.covering(np.array(sizes * 3)) == [[10, 10], [10, 11], [20, 30], [30, 20]]


def test_many_sizes_share_a_few_shapes_with_little_padding():
    random = np.random.default_rng(0)
    cameras = np.array([(3000, 4000), (4000, 3000), (500, 500)])
    sizes = cameras[random.integers(3, size=2000)] - random.integers(20, size=(2000, 2))
    covering = shapes.covering(sizes)
    padded = shapes.padded(sizes, covering)
    assert len(np.unique(padded, axis=0)) <= shapes.MAX_SHAPES
    assert (padded >= sizes).all() and (padded - sizes).max() < 20
    assert shapes.padded(np.array([[1, 9000]]), covering).tolist() == [[1, 9000]]
