import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from training import UserError
from training.data.images import finding, images
from training.data.images.contrast import Contrast

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
RGB[0, 0] = 0, 255, 0  # the whole range, so that a stretch gives these values back
DEEP = RGB.astype(np.uint16) * 3 + 32768  # a narrow range on an offset, within three values of the high byte


def read(path, **contrast):
    return images.read(path, Contrast(**contrast)).pixels


def reread(image, path, **options):
    image.save(path, **options)
    return read(path)


@pytest.mark.parametrize("suffix", ["png", "BMP", "TIF", "webp"])
def test_lossless_formats(suffix, tmp_path):
    np.testing.assert_array_equal(reread(Image.fromarray(RGB), tmp_path / f"größe.{suffix}", lossless=True), RGB)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_loses_no_frames_unasked(suffix, tmp_path):
    first, second = (Image.new("RGB", (6, 4), colour) for colour in ("red", "blue"))
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[second], lossless=True)
    with pytest.raises(UserError, match="is an animation"):
        read(path)
    np.testing.assert_array_equal(images.read(path, Contrast(), "rgb").pixels, first)


def test_a_cameras_preview_is_no_animation(tmp_path):
    Image.new("RGB", (16, 8)).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (8, 4))])
    assert read(tmp_path / "a.jpg").shape == (8, 16, 3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_rotation(suffix, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    np.testing.assert_array_equal(reread(Image.fromarray(np.rot90(RGB)), tmp_path / f"a.{suffix}", exif=exif), RGB)


@pytest.mark.parametrize(
    ("mode", "stored", "expected"),
    [
        ("1", 1, [255, 255, 255]),
        ("L", 77, [77, 77, 77]),
        ("LA", (0, 0), [255, 255, 255]),
        ("P", (10, 20, 30), [10, 20, 30]),
        ("RGBA", (255, 0, 0, 128), [255, 127, 127]),
        ("CMYK", (255, 0, 0, 0), [0, 255, 255]),
    ],
)
def test_colour_modes(mode, stored, expected, tmp_path):
    assert reread(Image.new(mode, (1, 1), stored), tmp_path / "a.tif").tolist() == [[expected]]


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        ([0, 13107, 65535], "<u2"),
        ([300, 400, 800], ">u2"),
        ([33000, 33020, 33100], "<u2"),
        ([-30000, -18000, 30000], "i2"),
        ([2**30, 2**30 + 1, 2**30 + 5], "u4"),
        ([-1e-6, 0, 4e-6], "f4"),
        ([100, 120, 200], "f2"),
    ],
)
def test_deep_images_keep_their_contrast(stored, dtype, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([stored], dtype))
    assert read(tmp_path / "a.tif").tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


def test_the_range_ignores_hot_and_missing_pixels_but_not_a_lone_spot():
    values = np.tile(np.float32([100, 120, 200]), 10_000)
    values[:3] = 65535, np.nan, -np.inf
    assert Contrast().scaled(values)[:6].tolist() == [255, 0, 0, 0, 51, 255]
    assert Contrast().scaled(np.array([7] * 30_000 + [9], np.uint16))[-2:].tolist() == [0, 255]
    assert Contrast().scaled(np.array([7, 7], np.uint16)).tolist() == [0, 0]


def test_given_levels_keep_dim_images_dim(tmp_path):
    Image.fromarray(np.array([[50, 300, 2000]], np.uint16)).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png", levels=[100, 1100])[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (DEEP, {"photometric": "rgb", "compression": "lzw"}),
        (RGB / 255, {"photometric": "rgb", "bigtiff": True}),
        (DEEP.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.rot90(DEEP), {"photometric": "rgb", "extratags": [(ExifTags.Base.Orientation, "H", 1, 6)]}),
        (RGB.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_colour_tiffs_as_microscopes_write_them(stored, options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    pixels, remarks = images.read(tmp_path / "a.tif", Contrast())
    np.testing.assert_array_equal(pixels, RGB)
    assert images.PARTIAL not in remarks


@pytest.mark.parametrize(("axes", "order"), [("ZCYX", (0, 3, 1, 2)), ("CZYX", (3, 0, 1, 2))])
def test_a_stack_gives_the_channels_of_its_first_plane(axes, order, tmp_path):
    stack = np.stack([DEEP, DEEP[::-1]])[..., :2].transpose(order)
    tifffile.imwrite(tmp_path / "a.ome.tif", stack, photometric="minisblack", metadata={"axes": axes})
    with pytest.raises(UserError, match="holds several images, such as depths or times"):
        read(tmp_path / "a.ome.tif")
    pixels, remarks = images.read(tmp_path / "a.ome.tif", Contrast(), "rgb")
    np.testing.assert_array_equal(pixels, RGB * [1, 1, 0])
    assert images.PARTIAL in remarks


def test_a_thumbnail_before_the_image_is_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB[:3, :3], photometric="rgb", subfiletype=1)
        file.write(RGB, photometric="rgb")
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), RGB)


def test_white_is_zero(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[10, 12, 20]], np.uint16), photometric="miniswhite")
    assert read(tmp_path / "a.tif")[0, :, 0].tolist() == [255, 204, 0]


def test_16_bit_colour_png_with_alpha(tmp_path):
    alpha = np.full((4, 6), 65535, np.uint16)
    alpha[-1] = 0
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([DEEP, alpha])))
    assert read(tmp_path / "a.png").shape == (4, 6, 4)  # it may be data
    picture = images.read(tmp_path / "a.png", Contrast(), "rgb").pixels
    np.testing.assert_array_equal(picture, np.where(alpha[..., None], RGB, 255))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("height", "cause"), [(12_501, "20000×12501 pixels are over"), (90_000, "far over")])
def test_the_pixel_limit_is_applied_to_the_header(height, cause, tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20_000, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"{cause} the limit of 250,000,000"):
        read(path)


@pytest.mark.slow
def test_an_image_of_200_megapixels(tmp_path):
    assert reread(Image.new("L", (20_000, 10_000)), tmp_path / "a.tif", compression="packbits").shape[0] == 10_000


@pytest.mark.parametrize("kept", [8, 100, -20])
@pytest.mark.parametrize("stored", [RGB, DEEP])
def test_a_truncated_tiff_is_named(stored, kept, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="rgb")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"a\.tif cannot be read"):
        read(path)


@pytest.mark.parametrize(("kept", "cause"), [(0, "is not a readable image"), (70, "cannot be read: .*truncated")])
def test_a_damaged_image_is_named(kept, cause, tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"a.png {cause}"):
        read(path)


def test_folders_are_searched_without_their_stray_files(tmp_path, capsys):
    folder = tmp_path / "photos [1]"
    for name in (
        "b.JPG",
        "sub/a.png",
        ".DS_Store",
        "._b.JPG",
        "Thumbs.db",
        "notes.txt",
        ".cache/c.png",
        "../far/d.tif",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "link").symlink_to(tmp_path / "far")
    assert finding.find([folder]) == [folder / "b.JPG", folder / "link/d.tif", folder / "sub/a.png"]
    assert capsys.readouterr().err == f"Skipping 1 of the files in {folder} as not images, such as notes.txt.\n"


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        finding.find([tmp_path])
    with pytest.raises(UserError, match="does not exist"):
        finding.find([tmp_path / "typo.png"])
