import numpy as np
import pytest

from training.recipes.images.augmentation import Augmentation

IMAGE = np.random.default_rng(0).integers(60, 200, (16, 16, 3), np.uint8)


def drawn(kinds, image=IMAGE, flip="horizontal"):
    augment = Augmentation(kinds, flip, is_rgb=image.shape[-1] == 3)
    return [augment(image, [0, at]) for at in range(40)]


@pytest.mark.parametrize(
    ("kinds", "flip", "expected"),
    [
        (["flip"], "horizontal", [IMAGE, IMAGE[:, ::-1]]),
        (["flip"], "both", [np.flip(IMAGE, axes) for axes in ((), 0, 1, (0, 1))]),
        (["turn"], "horizontal", [np.rot90(IMAGE, turns) for turns in range(4)]),
    ],
)
def test_flips_and_turns_move_whole_pixels(kinds, flip, expected):
    assert {each.tobytes() for each in drawn(kinds, flip=flip)} == {each.tobytes() for each in expected}


def test_crops_shift_the_image_at_its_scale():
    padded = np.pad(IMAGE, [(2, 2), (2, 2), (0, 0)], "symmetric")
    places = {padded[y : y + 16, x : x + 16].tobytes(): (y, x) for y in range(5) for x in range(5)}
    assert len({places[each.tobytes()] for each in drawn(["crop"])}) > 12


def test_colour_changes_a_little_and_moves_nothing():
    changed = drawn(["colour"])
    assert len({each.tobytes() for each in changed}) == 40
    assert min(np.corrcoef(each.ravel(), IMAGE.ravel())[0, 1] for each in changed) > 0.8


def test_an_image_of_any_shape_depends_on_its_seed_alone():
    image, kinds = np.dstack([IMAGE, IMAGE])[:9, :, :5], ["flip", "turn", "crop", "colour"]
    last = drawn(kinds, image)[-1]
    assert last.shape == image.shape
    np.testing.assert_array_equal(Augmentation(kinds, "horizontal", is_rgb=False)(image, [0, 39]), last)
