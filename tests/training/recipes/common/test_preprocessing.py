import numpy as np
import pytest

from training.data.images.contrast import Contrast
from training.recipes.common.preprocessing import Preprocessing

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
    stretched = Preprocessing([0], [1], shapes=[], contrast=contrast).stretch(batch)
    np.testing.assert_array_equal(stretched, [contrast.to_bytes(image).repeat(3, axis=-1) for image in batch])


@pytest.mark.parametrize("levels", [None, "each", [0, 10, 0, 100, 0, 1000, 5, 50]])
def test_it_is_also_for_four_channels(levels):
    batch, contrast = np.float32(RANDOM.integers((10, 100, 1000, 50), size=(2, 9, 7, 4))), Contrast(levels)
    stretched = Preprocessing([0], [1], contrast=contrast, channel_count=4).stretch(batch)
    np.testing.assert_array_equal(stretched, [contrast.to_bytes(image) for image in batch])
