"""Finding images and their masks. No file is opened for that, so most of these are empty."""

import json

import pytest

from training import UserError
from training.data.reading import Reading
from training.data.segmentation import cases


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def listed(root, data="", **reading):
    parts = cases.load(str(root / data), Reading(**reading)).parts
    return {
        split: [[str(path.relative_to(root)) for path in (*case.images, case.mask)] for case in own]
        for split, own in parts.items()
        if own
    }


@pytest.mark.parametrize(
    ("image", "mask", "split"),
    [
        ("images/{}.jpg", "masks/{}.png", "train"),
        ("Images/{}.TIF", "Ground Truth/{}_mask.png", "train"),
        ("images/img_{}.png", "labels/label_{}.png", "train"),
        ("images/mask_{}.png", "annotations/mask_{}.png", "train"),
        ("img_{}.png", "img_{}_mask.png", "train"),
        ("images/{}.png", "images/{}_seg.png", "train"),
        ("volume-{}.nii", "segmentation-{}.nii.gz", "train"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz", "train"),
        ("scan{}/image.nii", "scan{}/mask.nii", "train"),
        ("images/ward {}/a.v2.png", "masks/ward {}/a.v2.png", "train"),
        ("val/images/{}.png", "val/masks/{}.png", "validation"),
        ("images/validation/{}.png", "masks/validation/{}.png", "validation"),
        ("test_images/{}.png", "test_masks/{}.png", "test"),
        ("imagesTs/{}.nii.gz", "labelsTs/{}.nii.gz", "test"),
    ],
)
def test_folders_are_paired_by_name(image, mask, split, tmp_path):
    pairs = [[image.format(number), mask.format(number)] for number in (1, 2)]
    write(tmp_path, *pairs[0], *pairs[1], "notes.txt", "masks/.DS_Store", "masks/._1.png", "images/Thumbs.db")
    assert listed(tmp_path) == {split: pairs}


def test_every_missing_or_doubled_partner_is_named(tmp_path):
    write(tmp_path, "images/a.png", "images/b.png", "images/d.png", "images/d.jpg", "masks/a.png", "masks/c.png")
    with pytest.raises(UserError, match=r"(?s)b.png has no mask.*d.jpg and .*d.png are named.*c.png has no image"):
        listed(tmp_path)


def test_test_images_may_have_no_masks_at_all(tmp_path, capsys):
    write(tmp_path, "train/images/a.png", "train/masks/a.png", "test/images/a.png")
    assert [*listed(tmp_path)] == ["train"]
    assert "Skipping the 1 test images" in capsys.readouterr().err


def test_class_folders_are_not_taken_for_a_study(tmp_path):
    write(tmp_path, "cats/a.png", "dogs/a.png")
    with pytest.raises(UserError, match="does not hold both images and masks"):
        listed(tmp_path)


def test_a_table_gives_splits_and_groups(tmp_path):
    write(tmp_path, *(f"{part}/{name}.nii.gz" for part in "xy" for name in "abc"))
    rows = ["Scan;Outline;Patient ID;set", "x\\a.nii.gz;y/a.nii.gz;1;train", "x/b;y/b;1;train", "x/c;y/c;2;Test"]
    (tmp_path / "cases.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    with pytest.raises(UserError, match=r"no mask column.*--mask-column"):
        listed(tmp_path, "cases.csv")
    found = listed(tmp_path, "cases.csv", mask="outline")
    assert (found["train"][1], found["test"]) == (["x/b.nii.gz", "y/b.nii.gz"], [["x/c.nii.gz", "y/c.nii.gz"]])
    train = cases.load(str(tmp_path / "cases.csv"), Reading(mask="outline")).train
    assert [case.group for case in train] == ["1", "1"]
    (tmp_path / "y/b.nii.gz").unlink()
    with pytest.raises(UserError, match="line 3: y/b does not exist"):
        listed(tmp_path, "cases.csv", mask="outline")


def test_the_decathlons_list_is_followed(tmp_path):
    write(tmp_path, "imagesTr/a.nii.gz", "labelsTr/z.nii.gz", "imagesTr/unlisted.nii.gz", "imagesTs/b.nii.gz")
    stored = {"modality": {"1": "ADC", "0": "T2"}, "labels": {"0": "background", "1": "PZ"}, "test": ["./imagesTs/b"]}
    stored["training"] = [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/z.nii.gz"}]
    (tmp_path / "dataset.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    expected = {"train": [["imagesTr/a.nii.gz", "labelsTr/z.nii.gz"]]}
    assert listed(tmp_path) == listed(tmp_path, "dataset.json") == expected
    about = cases.described(str(tmp_path))
    assert (about.labels, about.channels) == ({0: "background", 1: "PZ"}, ["T2", "ADC"])


@pytest.mark.parametrize("version", [1, 2])
def test_nnunet_has_a_file_for_each_channel(version, tmp_path):
    files = ["imagesTr/a_0001_0000.nii.gz", "imagesTr/a_0001_0001.nii.gz", "labelsTr/a_0001.nii.gz"]
    write(tmp_path, *files, "imagesTs/b_0000.nii.gz")
    stored = {"channel_names": {"0": "CT", "1": "PET"}, "labels": {"background": 0, "lesion": 1, "ignore": 2}}
    if version == 1:
        stored = {"modality": stored["channel_names"], "labels": {"0": "background", "1": "lesion", "2": "ignore"}}
        stored["training"] = [{"image": "./imagesTr/a_0001.nii.gz", "label": "./labelsTr/a_0001.nii.gz"}]
    (tmp_path / "dataset.json").write_text(json.dumps(stored))
    assert listed(tmp_path) == {"train": [files]}
    about = cases.described(str(tmp_path))
    assert (about.labels[1], about.ignored) == ("lesion", 2)
    (tmp_path / files[1]).unlink()
    with pytest.raises(UserError, match=r"a_0001_0001\.nii\.gz is missing"):
        listed(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": {"background": 0, "whole tumour": [1, 2]}}', "'whole tumour' a region"),
        ('{"labels": {"a": 1, "b": 1}}', "two labels have one index"),
        ('{"name": "x"}', "it lacks 'labels'"),
        ('{"labels": {', "neither the Decathlon's nor nnU-Net's"),
        ("[]", "neither the Decathlon's nor nnU-Net's"),
    ],
)
def test_a_bad_description_is_named(text, message, tmp_path):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(UserError, match=message):
        listed(tmp_path)
