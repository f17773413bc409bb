import itertools
import threading

import numpy as np
import pytest

from training.data import threads
from training.data.images import shapes
from training.data.images.feed import FileFeed

SHAPES = np.array([(2, 3)] * 7 + [(4, 4)] * 2)


def load(index):
    """An image that shows which one it is, and which way up."""
    image = np.full((*SHAPES[index], 3), index, np.uint8)
    image[0, 0, 1] = 255
    return image


def feed(batch_size=3):
    return FileFeed(range(9), np.arange(9, dtype=np.int32), SHAPES, load, batch_size)


def taken(seed, first, count, flip):
    """An epoch has 4 batches."""
    return list(itertools.islice(feed().from_step(seed, first, flip), count))


def test_an_epoch_has_every_image_in_batches_of_one_shape():
    batches = taken(0, 0, feed().sampler.batch_count, "none")
    assert sorted(batch.images.shape[:3] for batch in batches) == [(2, 4, 4)] + [(3, 2, 3)] * 3
    assert {label for batch in batches for label in batch.labels} == set(range(9))
    for batch in batches:
        np.testing.assert_array_equal(batch.images, [load(label) for label in batch.labels])


def test_a_batch_depends_on_seed_epoch_and_position_alone():
    whole = taken(5, 4, 4, "both")
    np.testing.assert_equal(taken(5, 6, 2, "both"), whole[2:])
    np.testing.assert_equal(taken(5, 0, 8, "both")[4:], whole)
    for seed, epoch in ((5, 2), (6, 1)):
        other = taken(seed, 4 * epoch, 4, "both")
        assert [batch.labels.tolist() for batch in other] != [batch.labels.tolist() for batch in whole]


@pytest.mark.parametrize(("flip", "corners"), [("none", {0}), ("horizontal", {0, 2}), ("both", {0, 2, 3, 5})])
def test_flips(flip, corners):
    batches = taken(0, 0, 36, flip)
    assert {image[..., 1].argmax() for batch in batches for image in batch.images if len(image) == 2} == corners


def test_scoring_labels_each_image_once_in_full_batches():
    batches = list(feed().in_order())
    assert [batch.labels.tolist() for batch in batches] == [[0, 1, 2], [3, 4, 5], [6], [7, 8]]
    assert [len(batch.images) for batch in batches] == [3, 3, 3, 2]


@pytest.mark.parametrize(("size", "ahead"), [((3000, 4000), 1), ((32, 32), threads.WORKERS)])
def test_only_a_few_images_are_read_ahead(size, ahead):
    asked, loaded = [], [threading.Event() for _ in range(99)]

    class Paths:  # the feed looks a path up as it hands that image to a thread
        def __getitem__(self, index):
            asked.append(index)
            return index

    batches = FileFeed(Paths(), np.arange(99), np.tile(size, (99, 1)), lambda at: loaded[at].set() or 0, 1).in_order()
    next(batches)
    assert asked == list(range(1 + ahead))
    for index in asked:
        loaded[index].wait()  # they are read although no further batch is taken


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
