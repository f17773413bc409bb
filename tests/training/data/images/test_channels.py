"""Images that are not plain RGB pictures, and TIFFs that Pillow cannot decode."""

import itertools
import struct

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
    for channels in (None, "all"):
        np.testing.assert_array_equal(images.read(path, LEVELS, channels).pixels, expected)
    np.testing.assert_array_equal(images.read(path, LEVELS, [count - 1, 0]).pixels, expected[..., [-1, 0]])
    with pytest.raises(UserError, match=f"asks for channel 9, and it has 0 to {count - 1}"):
        images.read(path, LEVELS, [9])


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"ome": True, "metadata": {"axes": "CYX"}}, {"imagej": True, "metadata": {"axes": "ZYX"}}],
)
def test_a_page_for_each_channel(options, write):
    expected = RANDOM.integers(0, 256, (48, 32, 5), np.uint8)
    path = write(np.moveaxis(expected, 2, 0), **options)
    assert images.PARTIAL in images.read(path, LEVELS, "rgb").remarks
    pixels, remarks = images.read(path, LEVELS)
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


def test_a_dim_channel_can_have_a_scale_of_its_own(write):
    path = write(RGB.astype(np.uint16) * np.uint16([1, 200, 200]), photometric="rgb")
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
    with pytest.raises(UserError, match=r"unpacks to 7\.5 GiB, over the limit of 4 GiB"):
        images.read(path, Contrast(), "all")


def test_all_files_need_the_same_channels(write):
    with pytest.raises(UserError, match=r"b\.tif has 1 and .*a\.tif has 3"):
        inspection.inspect([write(RGB), write(RGB[..., 0], "b.tif")], Contrast(), "all")


def test_a_stacks_colour_map_is_only_for_display(write):
    red = np.uint16([np.arange(256) * 257, np.zeros(256), np.zeros(256)])
    path = write(np.moveaxis(RGB, 2, 0), imagej=True, colormap=red, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(images.read(path, Contrast()).pixels, RGB)


def test_the_picture_of_an_unnamed_array(write):
    path = write(np.dstack([RGB, RGB[..., :2]]))
    np.testing.assert_array_equal(images.read(path, Contrast(), "rgb").pixels, RGB)


# What a viewer shows for each orientation, by the definitions in the TIFF standard.
UPRIGHT = [np.asarray, np.fliplr, lambda a: np.rot90(a, 2), np.flipud]
UPRIGHT += [lambda a: a.swapaxes(0, 1), lambda a: np.rot90(a, -1), lambda a: np.rot90(a, 2).swapaxes(0, 1), np.rot90]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "F"])
def test_each_orientation_in_each_mode(mode, tmp_path):
    picture = Image.fromarray(RGB).convert("L" if mode in ("I;16", "F") else "RGB").convert(mode)
    for compression, channels in itertools.product(("raw", "tiff_lzw"), (None, "all")):
        if (mode, compression) == ("YCbCr", "raw"):  # Pillow cannot read what it writes here
            continue
        found = []
        for way in range(1, 9):
            picture.save(path := tmp_path / "a.tif", compression=compression, tiffinfo={274: way})
            found.append(images.read(path, LEVELS, channels).pixels)
        assert found[0].shape[:2] == RGB.shape[:2]
        np.testing.assert_equal(found, [turn(found[0]) for turn in UPRIGHT])


@pytest.mark.parametrize(
    ("axis", "options"),
    [
        (2, {"photometric": "rgb", "tile": (16, 16)}),
        (2, {"photometric": "rgb", "rowsperstrip": 5, "bigtiff": True}),
        (2, {"photometric": "rgb", "compression": "zstd"}),
        (0, {"photometric": "rgb", "planarconfig": "separate"}),
        (0, {"photometric": "minisblack"}),
        (0, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    ],
)
def test_each_orientation_in_each_layout(axis, options, write):
    for (way, turn), scale in itertools.product(enumerate(UPRIGHT, 1), (np.uint8(1), np.uint16(10))):
        path = write(np.moveaxis(RGB, 2, axis) * scale, extratags=[(274, "H", 1, way, False)], **options)
        np.testing.assert_array_equal(images.read(path, LEVELS).pixels, turn(RGB))


@pytest.mark.parametrize("mark", [0, 1, 2, 999])
@pytest.mark.parametrize("colours", [1, 3])
def test_an_opaque_extra_sample_is_no_channel(mark, colours, write):
    stored = np.dstack([RGB[..., :colours], np.full_like(RGB[..., 0], 255)])
    path = write(stored, photometric="rgb" if colours == 3 else "minisblack", extrasamples=[2], metadata=None)
    tag = struct.pack("<HHI", 338, 3, 1)
    path.write_bytes(path.read_bytes().replace(tag + struct.pack("<H", 2), tag + struct.pack("<H", mark)))
    np.testing.assert_array_equal(images.read(path, LEVELS).pixels, RGB[..., :colours].repeat(3 // colours, axis=2))


def test_each_file_of_an_ome_set_stands_alone(write):
    uuid = "urn:uuid:00000000-0000-0000-0000-00000000000{}".format
    places = "".join(f'<TiffData FirstC="{c}"><UUID FileName="{c}.ome.tif">{uuid(c)}</UUID></TiffData>' for c in (0, 1))
    sizes = 'DimensionOrder="XYCZT" Type="uint8" SizeX="32" SizeY="48" SizeC="2" SizeZ="1" SizeT="1"'
    image = (
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" {sizes}><Channel ID="0"/><Channel ID="1"/>{places}</Pixels></Image>'
    )
    schema = 'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    texts = [f'<?xml version="1.0"?><OME {schema} UUID="{uuid(c)}">{image}</OME>' for c in (0, 1)]
    paths = [write(RGB[..., c], f"{c}.ome.tif", description=texts[c], metadata=None) for c in (0, 1)]
    assert tifffile.imread(paths[1]).shape == (2, 48, 32)
    for c, path in enumerate(paths):
        np.testing.assert_array_equal(images.read(path, LEVELS, "all").pixels, RGB[..., [c]])


def test_the_levels_are_of_all_images_together_and_ignore_a_hot_pixel(write):
    dim, bright = (RANDOM.integers(low, high, (20, 32, 32, 2), np.uint16) for low, high in ((100, 200), (100, 40_000)))
    stack = np.concatenate([dim, bright]) // np.uint16([1, 10])
    stack[0, 0, 0] = 65535
    paths = [write(image.transpose(2, 0, 1), f"{at}.tif") for at, image in enumerate(stack)]
    levels = inspection.levels_of(paths, inspection.inspect(paths, inspection.UNDECIDED), None)
    np.testing.assert_allclose(levels, np.quantile(stack, [1e-4, 1 - 1e-4], axis=(0, 1, 2)).T.ravel(), rtol=0.005)
    pixels = images.read(paths[1], Contrast(levels, rounded=False)).pixels[..., 0]
    assert pixels.max() < 1 and len(np.unique(pixels)) == len(np.unique(dim[1, ..., 0]))  # dim, with every gray level


def test_floats_and_whole_numbers_get_no_common_levels(write):
    paths = [write(RGB[..., 0] / 255), write(RGB[..., 0].astype(np.uint16), "b.tif")]
    with pytest.raises(UserError, match=r"a\.tif holds floats and .*b\.tif whole numbers"):
        inspection.levels_of(paths, inspection.inspect(paths, inspection.UNDECIDED), None)
