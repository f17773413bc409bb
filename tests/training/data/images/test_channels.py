"""Images that are not plain RGB pictures, and TIFFs that Pillow cannot decode."""

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from training import UserError
from training.data.images import images, inspection
from training.data.images.contrast import Contrast

RANDOM = np.random.default_rng(0)
RGB = RANDOM.integers(0, 256, (48, 32, 3), np.uint8)
LEVELS = Contrast([0, 2550])

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # tifffile's, about the layouts that it guesses


@pytest.fixture
def write(tmp_path):
    def write(values, name="a.tif", **options):
        tifffile.imwrite(tmp_path / name, values, **options)
        return tmp_path / name

    return write


@pytest.mark.parametrize(("count", "axis"), [(2, 2), (4, 2), (4, 0), (5, 2)])
def test_an_array_whose_axes_are_not_named(count, axis, write):
    expected = RANDOM.integers(0, 256, (48, 32, count))
    path = write(np.moveaxis(expected * 10, 2, axis).astype(np.uint16))
    with pytest.raises(UserError, match="--channels all"):
        images.read(path, LEVELS)
    np.testing.assert_array_equal(images.read(path, LEVELS, "all").pixels, expected)
    np.testing.assert_array_equal(images.read(path, LEVELS, [count - 1, 0]).pixels, expected[..., [-1, 0]])
    with pytest.raises(UserError, match=f"asks for channel 9, and it has 0 to {count - 1}"):
        images.read(path, LEVELS, [9])


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True, "metadata": {"axes": "CYX"}}])
def test_a_page_for_each_channel(options, write):
    expected = RANDOM.integers(0, 256, (48, 32, 5), np.uint8)
    path = write(np.moveaxis(expected, 2, 0), **options)
    assert images.PARTIAL in images.read(path, LEVELS).remarks
    pixels, remarks = images.read(path, LEVELS, "all")
    np.testing.assert_array_equal(pixels, expected)
    assert not remarks


def test_a_fourth_channel_as_transparency_or_as_data(write, tmp_path):
    stored = np.dstack([RGB, np.zeros_like(RGB[..., 0])])
    Image.fromarray(stored).save(tmp_path / "a.png")
    assert images.read(tmp_path / "a.png", LEVELS).remarks == {images.TRANSPARENT}
    for path in (tmp_path / "a.png", write(stored)):
        assert images.read(path, LEVELS, "rgb").pixels.min() == 255
        np.testing.assert_array_equal(images.read(path, LEVELS, "all").pixels, stored)
    stored[..., 3] = 255
    np.testing.assert_array_equal(images.read(write(stored), LEVELS).pixels, RGB)


def test_a_dim_channel_gets_a_note_and_a_scale_of_its_own(write, capsys):
    stored = RGB.astype(np.uint16) * np.uint16([1, 200, 200])
    path = write(stored, photometric="rgb")
    inspection.inspect([path], Contrast())
    assert "keeps only a few gray levels (--levels each" in capsys.readouterr().err
    for levels in ("each", [0, 255, 0, 51000, 0, 51000]):
        pixels, remarks = images.read(path, Contrast(levels))
        np.testing.assert_array_equal(pixels, RGB)
        assert remarks == {images.DEEP}
    with pytest.raises(UserError, match="3 channels, and --levels has 2 pairs"):
        images.read(path, Contrast([0, 1, 0, 1]))


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": codec} for codec in ("jpeg2000", "webp", "jpegxl", "zstd", "png")),
        {"bigtiff": True, "byteorder": ">"},
    ],
)
def test_codecs(options, write):
    path = write(RGB, **options)
    np.testing.assert_array_equal(images.read(path, Contrast()).pixels, tifffile.imread(path))


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (RGB[..., 0], {"colormap": RANDOM.integers(0, 2**16, (3, 256), np.uint16)}),
        (RGB[..., [0, 1, 2, 0]], {"photometric": "separated"}),
        (RGB[..., 0] > 99, {}),
        *((RGB, {"extratags": [(ExifTags.Base.Orientation, "H", 1, way)]}) for way in range(2, 9)),
    ],
)
def test_tifffile_and_pillow_give_one_picture(stored, options, write):
    paths = write(stored, **options), write(stored, "b.tif", bigtiff=True, byteorder=">", **options)
    np.testing.assert_array_equal(*(images.read(path, Contrast()).pixels for path in paths))


def test_the_unpacked_size_is_taken_from_the_header(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", np.zeros((2, 2, 9), "f4"), photometric="minisblack", planarconfig=1, metadata=None
    )
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(15_000)
    with pytest.raises(UserError, match=r"unpacks to 7\.5 GiB, which is over the limit of 4 GiB"):
        images.read(path, Contrast(), "all")


def test_all_files_need_the_same_channels(write):
    with pytest.raises(UserError, match=r"b\.tif has 1 and .*a\.tif has 3"):
        inspection.inspect([write(RGB), write(RGB[..., 0], "b.tif")], Contrast(), "all")


def test_a_stacks_colour_map_is_only_for_display(write):
    red = np.uint16([np.arange(256) * 257, np.zeros(256), np.zeros(256)])
    path = write(np.moveaxis(RGB, 2, 0), imagej=True, colormap=red, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(images.read(path, Contrast()).pixels, RGB)


def test_the_picture_of_an_unnamed_array_and_what_a_released_run_saw(write):
    path = write(np.dstack([RGB, RGB[..., :2]]))
    np.testing.assert_array_equal(images.read(path, Contrast(), "rgb").pixels, RGB)
    assert images.read(path, Contrast(), images.AS_RELEASED).pixels.shape == (32, 5, 3)
