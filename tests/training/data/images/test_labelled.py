"""From what --data names to checked and split files."""

import collections
import shutil
import unicodedata

import numpy as np
import pytest

from training import UserError
from training.data.images import images, inspection, labelled
from training.data.images.contrast import Contrast
from training.data.reading import Reading


def prepare(data, seed=0, **reading):
    found = labelled.load(str(data), Reading(**reading))
    inspection.inspect([item.path for item in found.everything], Contrast())
    data = found.drawn(None if found.test else 0.2, None, seed, "images")
    data.check("images")
    return data


def names(data):
    return sorted({item.label for item in data.train})


def counts(items):
    return collections.Counter(item.label for item in items)


def test_the_split_is_stratified_and_seeded(write_classes, tmp_path, capsys):
    data = prepare(write_classes(tmp_path, {"common": 20, "rare": 2, "single": 1}))
    assert counts(data.held_out) == {"common": 4, "rare": 1}
    assert counts(data.train) == {"common": 16, "rare": 1, "single": 1}
    assert "have no validation images, such as single" in capsys.readouterr().err
    assert prepare(tmp_path) == data
    assert prepare(tmp_path, seed=1).held_out != data.held_out


def test_copies_of_a_file_stay_on_one_side(write_classes, tmp_path):
    for path in list(write_classes(tmp_path, {"a": 10, "b": 10}).glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    data = prepare(tmp_path)
    assert {file.sha256 for file in data.train}.isdisjoint(file.sha256 for file in data.held_out)


@pytest.mark.parametrize(("folders", "used"), [(["Val", "test"], "Val"), (["TEST"], "TEST")])
def test_split_folders(folders, used, write_classes, tmp_path, capsys):
    for seed, folder in enumerate(("train", "extra", *folders)):
        write_classes(tmp_path / folder, {"a": 2, "b": 3}, seed=seed)
    data = prepare(tmp_path)
    assert {file.path.parts[-3] for file in data.train} == {"train"}
    assert [file.path.parts[-3] for file in data.held_out] == [used] * 5
    assert "Skipping extra" in capsys.readouterr().err


def test_class_folders_with_stray_files_and_a_class_called_train(write_classes, tmp_path, capsys):
    write_classes(tmp_path, {unicodedata.normalize("NFD", "vélo"): 2, "train": 2, "__MACOSX": 1, ".trash": 1})
    for name in (".DS_Store", "train/._0.png", "train/Thumbs.db", "overview.png"):
        (tmp_path / name).write_text("no image")
    assert names(prepare(tmp_path)) == ["train", "vélo"]
    assert "Skipping 1 of the images as in no class folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    "written", ["photos/{}/{}.png", "photos\\{}\\{}.PNG", "./photos/{}/{}", "{}/{}.png", "D:\\lab\\photos\\{}\\{}.png"]
)
def test_a_table_gives_the_same_run_as_the_folders(written, write_classes, tmp_path):
    folder = write_classes(tmp_path / "photos", {"bébé": 5, "b": 5})
    rows = [f"{written.format(label, index)};{label}" for index in range(5) for label in ("bébé", "b")]
    (tmp_path / "labels.csv").write_text("\r\n".join(["File;Class", *rows, rows[0]]), encoding="utf-8-sig")
    assert prepare(tmp_path / "labels.csv") == prepare(folder)


def test_a_tables_own_split(write_classes, tmp_path):
    write_classes(tmp_path, {"a": 2, "b": 1})
    (tmp_path / "t.csv").write_text("path,label,split\na/0.png,a,Train\na/1.png,a,val\nb/0.png,b,train\n")
    assert [file.path for file in prepare(tmp_path / "t.csv").held_out] == [tmp_path / "a/1.png"]


def test_every_bad_row_is_named(write_classes, tmp_path):
    write_classes(tmp_path, {"a": 2, "b": 1})
    (tmp_path / "t.csv").write_text("path,label\na/0.png,a\nb/1.png,b\n0.png,b\na/0.png,b\n")
    faults = r"line 3: b/1.png does not exist\n.*line 4: 0.png could be .*\n.*line 5: .* another label .* on line 2$"
    with pytest.raises(UserError, match=faults):
        prepare(tmp_path / "t.csv")


def test_every_unreadable_file_is_named(write_classes, tmp_path):
    write_classes(tmp_path, {"a": 3, "b": 3})
    (tmp_path / "a/1.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:200])
    (tmp_path / "b/link.jpg").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"2 of the 7 images .*\n.*a/1.png .*truncated.*\n.*link.jpg .*No such file"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ({"a": 1, "b": 1}, "none can be held out"),
        ({"train/a": 2, "train/b": 2, "val/c": 1}, r"class 'c', which is not among the training classes \(a, b\)"),
        ({"train/cat": 2, "train/dog": 2, "val/Cat": 1}, "'Cat' and 'cat'"),
        ({"1": 2, "1.0": 2}, "'1' and '1.0'"),
        ({"train": 2}, "not in class folders"),
    ],
)
def test_data_that_cannot_be_trained_on(folders, message, write_classes, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(write_classes(tmp_path, folders))


def test_a_name_in_tensorflow_datasets(served, synthetic, write_layout, tmp_path):
    folder = write_layout(tmp_path)
    shutil.make_archive(served / "cifar10", "gztar", folder.parent, folder.name)
    data, expected = prepare("cifar10"), synthetic("cifar10")
    assert (len(data.train), names(data)) == (100, expected.class_names)
    ours = {(images.read(file.path, Contrast()).pixels.tobytes(), file.label) for file in data.held_out}
    assert ours == {(np.asarray(image).tobytes(), f"class{label}") for image, label in zip(*expected.test, strict=True)}
    assert prepare("cifar10") == data
    with pytest.raises(UserError, match="does not exist, and is not a name in tensorflow-datasets"):
        prepare("cifar11")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train_set/{}", "test_set/{}"),
        ("Training Images/{}", "TestData/{}"),
        ("seg_train/{}", "seg_test/{}"),
        ("trainset/{}", "hold-out/{}"),
        ("training_set/training_set/{}", "test_set/test_set/{}"),
        ("{}/train", "{}/test"),
        ("{0}/{0}_train", "{0}/external_test"),
    ],
)
def test_split_folders_under_other_names(train, test, write_classes, tmp_path):
    sizes = {place.format(name): count for name in ("cat", "dog") for place, count in ((train, 2), (test, 1))}
    data = prepare(write_classes(tmp_path, sizes))
    assert (counts(data.train), counts(data.test), data.validation) == ({"cat": 2, "dog": 2}, {"cat": 1, "dog": 1}, [])


def test_classes_that_only_sound_like_splits(write_classes, tmp_path):
    classes = ["beach", "test_tube", "train_station"]
    assert names(prepare(write_classes(tmp_path, {f"{name}/{name[:2]}": 2 for name in classes}))) == classes


def test_unknown_folders_above_the_classes_get_a_note(write_classes, tmp_path, capsys):
    prepare(write_classes(tmp_path, {f"{top}/{name}": 2 for top in ("fit", "check") for name in ("cat", "dog")}))
    assert "the classes are check, fit, and each holds cat, dog" in capsys.readouterr().err


@pytest.mark.parametrize(
    "folders",
    [
        ("images", "masks"),
        ("imagesTr", "labelsTr"),
        ("train/img", "train/gt", "val/img", "val/gt"),
        ("Images/train", "Images/test", "Annotations/train", "Annotations/test"),
        ("benign/images", "benign/masks", "malignant/images", "malignant/masks"),
    ],
)
def test_masks_are_no_class(folders, write_classes, tmp_path):
    with pytest.raises(UserError, match=r"looks like the segmentation masks of .* a classifier needs one label"):
        prepare(write_classes(tmp_path, dict.fromkeys(folders, 2)))


def test_masks_beside_their_images_and_classes_that_only_sound_like_masks(write_classes, tmp_path):
    assert names(prepare(write_classes(tmp_path, {"mask": 2, "no_mask": 2}))) == ["mask", "no_mask"]
    shutil.copy(tmp_path / "mask/0.png", tmp_path / "mask/0_mask.png")
    with pytest.raises(UserError, match=r"0_mask\.png looks like the segmentation masks of .*0\.png"):
        prepare(tmp_path)


@pytest.mark.parametrize("layout", ["{top}/{name}", "{name}/{top}"])
def test_folders_beside_the_splits_are_skipped(layout, write_classes, tmp_path, capsys):
    tops = ("train", "test", "train_masks", "test_masks")
    data = prepare(write_classes(tmp_path, {layout.format(top=top, name=name): 1 for top in tops for name in "ab"}))
    assert [len(part) for part in data.parts.values()] == [2, 0, 2]
    assert "Skipping test_masks, train_masks" in capsys.readouterr().err
