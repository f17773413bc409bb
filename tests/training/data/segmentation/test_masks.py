"""Masks as people save them, through the pass that comes before training."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.training.shapes import picture, save
from training import UserError
from training.data.reading import Reading
from training.data.segmentation import cases, legend, masks, survey
from training.data.segmentation.description import Description

IMAGE, TRUTH = picture(0)
COLOURS = np.uint8([(0, 0, 0), (0, 0, 200), (200, 0, 0)])


def read(root, *writers, ignore=None, about=Description()):  # noqa: B008
    """The legend of a study with a case for each writer, and each mask's classes."""
    (root / "masks").mkdir(exist_ok=True)
    for number, write in enumerate(writers):
        if not any(root.glob(f"images/{number}.*")):
            save(IMAGE, root / f"images/{number}.png")
        write(root / f"masks/{number}")
    found = cases.load(str(root), Reading()).train
    looks = survey.look_at(found, 2, None, bool(about.labels))
    result = legend.of({case.mask: look.contents for case, look in looks.items()}, about, ignore)
    survey.require_known(looks, result)
    return result, [result.numbers(masks.read(case.mask, 2)) for case in found]


def saved(array, suffix=".png", palette=None, **options):
    def write(path):
        image = Image.fromarray(array)
        if palette is not None:
            image.putpalette(np.uint8(palette).tobytes())
        image.save(path.with_suffix(suffix), **options)

    return write


def tiff(array, **options):
    return lambda path: tifffile.imwrite(path.with_suffix(".tif"), array, **options)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize(
    ("write", "indices"),
    [
        (saved(TRUTH), [0, 1, 2]),
        (saved(TRUTH * 2), [0, 2, 4]),
        (saved(TRUTH.astype(np.uint16) * 1000), [0, 1000, 2000]),
        (saved(np.uint8([0, 128, 255])[TRUTH]), [0, 1, 2]),
        (saved(np.dstack([TRUTH] * 3)), [0, 1, 2]),
        (saved(TRUTH, palette=COLOURS[[0, 2, 1]]), [0, 1, 2]),
        (saved(TRUTH, ".bmp", palette=COLOURS), [0, 1, 2]),
        (saved(2 - TRUTH, palette=COLOURS[::-1]), [0, 1, 2]),
        (saved(COLOURS[TRUTH]), [0, 1, 2]),
        (saved(np.uint8([(255, 255, 255), *COLOURS[1:]])[TRUTH]), [0, 1, 2]),
        (saved(np.uint8([(9, 9, 9, 0), (0, 0, 200, 128), (200, 0, 0, 255)])[TRUTH]), [0, 1, 2]),
        (saved(np.rot90(TRUTH), exif=exif(6)), [0, 1, 2]),
        (tiff(np.float32(TRUTH)), [0, 1, 2]),
        (tiff(np.int64(TRUTH)), [0, 1, 2]),
        (tiff(TRUTH, colormap=np.tile(np.arange(256, dtype=np.uint16) * 200, (3, 1))), [0, 1, 2]),
        (tiff(np.moveaxis(COLOURS[TRUTH], -1, 0), photometric="rgb"), [0, 1, 2]),
    ],
)
def test_every_form_gives_the_same_classes(write, indices, tmp_path):
    found, [numbers] = read(tmp_path, write)
    np.testing.assert_array_equal(numbers, TRUTH)
    assert found.indices.tolist() == indices


def test_0_and_255_are_background_and_foreground(tmp_path):
    white = np.uint8(TRUTH > 0) * 255
    stencil = np.dstack([0 * white] * 3 + [white])
    forms = [saved(white), saved(stencil), saved(white // 255, palette=[0, 0, 0, 255, 255, 255]), saved(white > 0)]
    found, each = read(tmp_path, *forms, saved(0 * white, ".jpg"))
    assert (found.names, found.indices.tolist()) == (["background", "foreground"], [0, 1])
    np.testing.assert_array_equal(each, [TRUTH > 0] * 4 + [0 * white])


def test_255_among_other_indices_is_ignored_in_every_mask(tmp_path):
    both, alone = np.uint8([0, 1, 255])[TRUTH], np.uint8([0, 0, 255])[TRUTH]
    found, each = read(tmp_path, saved(both), saved(alone))
    assert found.codes == [0, 1]
    np.testing.assert_array_equal(each, [both, alone])
    np.testing.assert_array_equal(read(tmp_path, saved(both), saved(alone), ignore="none")[1][0], TRUTH)


def test_a_description_names_the_classes_and_what_to_ignore(tmp_path):
    about = Description({0: "background", 1: "liver", 2: "ignore", 3: "never drawn"}, ignored=2)
    found, [numbers] = read(tmp_path, saved(TRUTH), about=about)
    assert found.names == ["background", "liver", "never drawn"]
    np.testing.assert_array_equal(numbers, np.uint8([0, 1, legend.IGNORED])[TRUTH])
    with pytest.raises(UserError, match=r"0\.png holds the value 4, and the classes have 0, 1, 3"):
        read(tmp_path, saved(TRUTH * 2), about=about)


def test_palettes_that_were_made_for_each_file_go_by_colour(tmp_path):
    swapped = saved(np.uint8([0, 2, 1])[TRUTH], palette=COLOURS[[0, 2, 1]])
    found, each = read(tmp_path, saved(TRUTH, palette=COLOURS), swapped, saved(COLOURS[TRUTH]))
    assert found.names == ["background", "#0000c8", "#c80000"]
    np.testing.assert_array_equal(each, [TRUTH] * 3)


def test_thin_classes_are_not_taken_for_smears(tmp_path):
    stripes = np.uint8(np.indices(TRUTH.shape)[0] % 12)
    np.testing.assert_array_equal(read(tmp_path, saved(stripes))[1], [stripes])


def through_jpeg(path):
    saved(np.uint8(TRUTH > 0) * 255, ".jpg")(path.parent.parent / ".jpeg")
    Image.open(path.parent.parent / ".jpeg.jpg").save(path.with_suffix(".png"))


def smoothly_resized(path):
    small = Image.fromarray(np.uint8(TRUTH[::2, ::2] > 0) * 255)
    small.resize(TRUTH.shape[::-1], Image.Resampling.BILINEAR).save(path.with_suffix(".png"))


@pytest.mark.parametrize(
    ("writers", "message"),
    [
        ([saved(TRUTH, ".jpg")], r"0\.jpg is a JPEG, which has smeared"),
        ([through_jpeg], r"0\.png has \d+ values, smeared"),
        ([smoothly_resized], r"0\.png has \d+ values, smeared"),
        ([tiff(np.float32(TRUTH) / 2)], r"holds 0\.5, and the labels of a mask are whole numbers"),
        ([saved(TRUTH[1:])], r"0\.png has the size .* Save both on one grid"),
        ([saved(TRUTH.T)], "One of them has another orientation"),
        ([saved(0 * TRUTH)], "nothing but background"),
        ([tiff(np.int8(TRUTH) - 1)], "hold -1, which is no index. Give it to --ignore"),
        ([saved(np.uint8(TRUTH > 0)), saved(np.uint8(TRUTH > 0) * 255)], r"255 marks the foreground in .*1\.png"),
        ([saved(TRUTH), saved(COLOURS[TRUTH])], r"1\.png holds colours and .*0\.png holds indices"),
        ([saved(TRUTH), tiff(np.stack([TRUTH] * 5))], "a volume among flat masks"),
        ([lambda path: path.with_suffix(".png").write_text("no")], "not a readable image"),
    ],
)
def test_faults_are_named(writers, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, *writers)


def test_a_photo_that_lies_on_its_side(tmp_path, capsys):
    (tmp_path / "images").mkdir()
    saved(np.rot90(IMAGE), ".jpg", exif=exif(6))(tmp_path / "images/0")
    assert ImageOps.exif_transpose(Image.open(tmp_path / "images/0.jpg")).size == TRUTH.shape[::-1]
    np.testing.assert_array_equal(read(tmp_path, saved(TRUTH))[1], [TRUTH])
    assert "stored in another orientation" in capsys.readouterr().err
    with pytest.raises(UserError, match="is stored as upright against EXIF's orientation 6"):
        read(tmp_path, saved(np.rot90(TRUTH)))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("labels", [TRUTH, TRUTH * np.uint16(1000)])
def test_a_written_mask_holds_its_indices_and_shows_their_colours(name, labels, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / name, dpi=(300, 600))
    masks.write(labels, np.pad(COLOURS, [(0, 253), (0, 0)]), tmp_path / name, target := tmp_path / f"mask_{name}")
    with Image.open(target) as written:
        np.testing.assert_array_equal(written, labels)
        if labels.dtype == np.uint8:
            np.testing.assert_array_equal(written.convert("RGB"), COLOURS[TRUTH])
        assert name == "a.png" or written.info["dpi"] == (300, 600)
