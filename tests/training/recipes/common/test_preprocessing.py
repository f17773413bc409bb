import numpy as np
import pytest

from training.data.images.contrast import Contrast
from training.recipes.common.preprocessing import Preprocessing, stretch

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(("size", "shape"), [((2, 3), (4, 4)), ((4, 5), (4, 9)), ((4, 4), (4, 4)), ((5, 2), (5, 2))])
def test_native_images_are_centred_on_the_mean_colour(size, shape):
    native = Preprocessing([30, 20, 10], [1], shapes=[[4, 4], [4, 9]], channels="bgr", resize=False)
    image = RANDOM.integers(0, 256, (*size, 3), np.uint8)
    expected = np.full((*shape, 3), (10, 20, 30))
    top, left = (np.array(shape) - size) // 2
    expected[top : top + size[0], left : left + size[1]] = image
    np.testing.assert_array_equal(native.fit(image[None])[0], expected)
    assert native.shapes_of(np.array([size])).tolist() == [list(shape)]


@pytest.mark.parametrize("levels", [None, [900, 1100]])
def test_the_exported_stretch_is_the_readers(levels):
    noisy, spot = RANDOM.normal(1000, 50, (200, 200, 1)).round(), np.zeros((200, 200, 1))
    spot[0, 0] = 5
    batch, contrast = np.float32([noisy, spot, spot * 0]), Contrast(levels)
    stretched = stretch(batch, contrast, 3)
    np.testing.assert_array_equal(stretched, [contrast.scaled(image).repeat(3, axis=-1) for image in batch])


@pytest.mark.parametrize("levels", [None, "each", [0, 10, 0, 100, 0, 1000, 5, 50]])
@pytest.mark.parametrize("rounded", [True, False])
def test_it_is_also_for_four_channels(levels, rounded):
    batch, contrast = (
        np.float32(RANDOM.integers((10, 100, 1000, 50), size=(2, 9, 7, 4))),
        Contrast(levels, rounded=rounded),
    )
    stretched = stretch(batch, contrast, 4)
    np.testing.assert_allclose(stretched, [contrast.scaled(image) for image in batch], atol=1e-4)
