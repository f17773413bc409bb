import numpy as np
import pytest
from PIL import ExifTags, Image

from training import UserError
from training.data import images

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def reread(image, path, **options):
    image.save(path, **options)
    return images.read(path)


@pytest.mark.parametrize("suffix", ["png", "BMP", "TIF", "webp"])
def test_lossless_formats(suffix, tmp_path):
    np.testing.assert_array_equal(reread(Image.fromarray(RGB), tmp_path / f"größe.{suffix}", lossless=True), RGB)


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
        ([0, 819, 4095], "<u2"),
        ([0, 819, 4095], ">u2"),
        ([-5, 51, 255], "i4"),
        ([np.nan, 0.2, 1], "f4"),
    ],
)
def test_deep_images_keep_their_contrast(stored, dtype, tmp_path):
    assert reread(Image.fromarray(np.array([stored], dtype)), tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]


def test_the_pixel_limit(tmp_path):
    with pytest.raises(UserError, match="20000×12501 pixels are over the limit of 250,000,000"):
        reread(Image.new("1", (20_000, 12_501)), tmp_path / "huge.png", compress_level=1)


@pytest.mark.parametrize(("kept", "cause"), [(0, "is not a readable image"), (70, "cannot be read: .*truncated")])
def test_a_damaged_image_is_named(kept, cause, tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"a.png {cause}"):
        images.read(path)


def test_folders_are_searched_without_their_stray_files(tmp_path, capsys):
    folder = tmp_path / "photos [1]"
    for name in ("b.JPG", "sub/a.png", ".DS_Store", "._b.JPG", "Thumbs.db", ".cache/c.png", "../far/d.tif"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "link").symlink_to(tmp_path / "far")
    assert images.find([folder]) == [folder / "b.JPG", folder / "link/d.tif", folder / "sub/a.png"]
    assert "Thumbs.db" in capsys.readouterr().err


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        images.find([tmp_path])
    with pytest.raises(UserError, match="does not exist"):
        images.find([tmp_path / "typo.png"])
