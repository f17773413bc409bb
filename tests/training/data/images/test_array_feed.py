import itertools

import numpy as np

from training.data.images.feed import Examples, padded_crops
from training.data.sampler import Sampler

FILL = (1, 2, 3)
EXAMPLES = Examples(np.random.default_rng(0).integers(0, 256, (50, 6, 8, 3), np.uint8), np.arange(50, dtype=np.int32))


def batch(step, seed=0, size=16):
    return next(padded_crops(EXAMPLES, Sampler(np.zeros(50), size), seed, step, FILL))


def test_each_epoch_shows_every_example_in_a_new_order():
    first, second = (np.concatenate([batch(step).labels for step in steps]) for steps in (range(4), range(4, 8)))
    assert sorted(first[:50]) == sorted(second[:50]) == list(range(50))
    assert first[50:].tolist() == first[:14].tolist()
    assert first.tolist() != second.tolist()


def test_a_batch_depends_on_seed_and_step_alone():
    expected = batch(5)
    assert batch(5, seed=1).labels.tolist() != expected.labels.tolist()
    from_the_start = padded_crops(EXAMPLES, Sampler(np.zeros(50), 16), 0, 0, FILL)
    np.testing.assert_equal(next(itertools.islice(from_the_start, 5, None)), expected)


def test_images_are_padded_crops_with_every_shift_and_flip():
    moves = {}
    for label, image in enumerate(EXAMPLES.images):
        padded = np.stack([np.pad(image[..., c], 4, constant_values=FILL[c]) for c in range(3)], axis=-1)
        for top, left, flip in itertools.product(range(9), range(9), (1, -1)):
            moves[label, padded[top : top + 6, left : left + 8][:, ::flip].tobytes()] = top, left, flip
    batches = (batch(step, size=50) for step in range(40))
    seen = {moves[label, image.tobytes()] for each in batches for image, label in zip(*each, strict=True)}
    assert len(seen) == 9 * 9 * 2
