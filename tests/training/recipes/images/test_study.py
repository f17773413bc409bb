"""The manual's study, from a workbook of patients and images of four channels to numbers that scikit-learn confirms."""

import contextlib
import csv
import json
import shutil

import keras
import numpy as np
import openpyxl
import pytest
import tensorflow as tf
import tifffile
from PIL import Image
from sklearn import metrics

import training
from tests.manual import run_commands, run_examples
from training import Run, UserError, cli

CLASSES = ["$x$ infected", "healthy", "treated"]
SMALL = {"--weights timm/resnet50.a1_in1k": "--model tiny.keras --checkpoint false --image-size 8 --learning-rate 0.1"}


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The classes overlap, and each patient has a tint that a model can learn by heart."""
    folder, random, book = tmp_path_factory.mktemp("study"), np.random.default_rng(0), openpyxl.Workbook()
    (folder / "images").mkdir()
    book.active.append(["sample", "file", "label", "patient"])
    for patient in range(30):
        tint = 2000 + 300 * np.eye(4)[patient % 3 + 1] + random.normal(0, 200, 4)
        for name in (f"images/{patient}-{at}.tif" for at in range(1 + patient % 4)):
            tifffile.imwrite(folder / name, random.normal(tint, 300, (8, 8, 4)).astype(np.uint16), photometric="rgb")
            book.active.append([f"{book.active.max_row:03}", name, CLASSES[patient % 3], f"P{patient}"])
    book.save(folder / "cells.xlsx")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 64, -2), keras.layers.Flatten(), keras.layers.Dense(3)]
    keras.Sequential([keras.Input((8, 8, 4)), *layers]).save(folder / "tiny.keras")
    with contextlib.chdir(folder):
        run_commands("docs/study.md", SMALL)
    return folder


@pytest.fixture(scope="module")
def run(study):
    return Run(study / "runs/cells")


@pytest.fixture
def moved(study, tmp_path):
    return shutil.copytree(study, tmp_path / "moved", ignore=shutil.ignore_patterns("runs"))


def test_no_patient_is_on_two_sides(run):
    rows = rows_of(run.held_out_path) + rows_of(run.trained_on_path)
    assert len({row["path"] for row in rows}) == 73
    assert len({(row["group"], row["split"]) for row in rows}) == 30
    assert len({(row["label"], row["split"]) for row in rows}) == 9
    assert not {row["group"] for row in rows} & {f"P{patient}" for patient in range(30)}
    assert len({(row["path"].rpartition("/")[2].partition("-")[0], row["split"]) for row in rows}) == 30


def test_the_levels_are_of_the_training_images_alone(run):
    trained = np.stack([tifffile.imread(row["path"]) for row in rows_of(run.trained_on_path)])
    ranges = np.stack([trained.min(axis=(0, 1, 2)), trained.max(axis=(0, 1, 2))], axis=1)
    assert run.config().resolved["contrast"]["levels"] == ranges.ravel().tolist()  # too few pixels to clip any


def test_classes_that_differ_only_in_brightness_are_told_apart(study, tmp_path):
    random, rows = np.random.default_rng(0), ["file,label,Subject ID"]
    for at in range(40):
        tifffile.imwrite(
            tmp_path / f"{at}.tif", (random.uniform(0, 900, (8, 8, 4)) * (1 + at // 20)).astype("u2"), photometric="rgb"
        )
        rows.append(f"{at}.tif,{at // 20},{at // 2}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Rescaling(1 / 64, -1.5),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(2, kernel_initializer="zeros"),
    ]
    keras.Sequential([keras.Input((8, 8, 4)), *layers]).save(tmp_path / "mean.keras")
    given = {"model": tmp_path / "mean.keras", "checkpoint": False, "learning_rate": 0.3, "epochs": 3}
    assert training.train("images", data=tmp_path / "t.csv", out=tmp_path / "run", **given)["val_accuracy"] == 1


def test_other_data_is_scored_without_the_patients_that_were_trained_on(run, study, tmp_path, capsys):
    trained = rows_of(run.trained_on_path)[0]["path"].rpartition("/")[2].partition("-")[0]
    for at in range(3):
        tifffile.imwrite(tmp_path / f"{at}.tif", np.full((8, 8, 4), 2000 + at, np.uint16), photometric="rgb")
    (tmp_path / "t.csv").write_text(f"file,label,patient\n0,healthy,p{trained}\n1,healthy,Q\n2,treated,Q\n")
    assert training.evaluate(run.folder, data=tmp_path / "t.csv")["images"] == 2
    assert "1 of the images are of groups that the run was trained on" in capsys.readouterr().err
    assert training.evaluate(run.folder, split="all")["images"] == len(rows_of(run.held_out_path))


def test_it_stops_early_and_keeps_the_best_epoch(run, capsys):
    losses = [row["val_loss"] for row in run.metrics()]
    assert np.argmin(losses) + 1 + 3 == len(losses) < 30
    best, last = (training.evaluate(run.folder, split="validation", model=model) for model in (None, "last"))
    assert [best["val_loss"], last["val_loss"]] == pytest.approx([min(losses), losses[-1]], rel=1e-4)
    assert (best["model"], best["epoch"], last["model"]) == ("best.keras", len(losses) - 3, "model.keras")
    assert f"best.keras: epoch {best['epoch']}" in capsys.readouterr().err


def test_a_validation_score_is_never_printed_as_a_test_score(run, capsys):
    for words in (["train", "--resume", "--out"], ["evaluate", "--split", "validation"]):
        assert cli.main([*words, str(run.folder)]) == 0
        printed = capsys.readouterr().out
        assert "validation loss" in printed and "test" not in printed


def test_the_scores_are_scikit_learns(study, run):
    tested = {row["path"] for row in rows_of(run.held_out_path) if row["split"] == "test"}
    every = rows_of(study / "predictions.csv")
    assert [row["sample"] for row in every] == [f"{at:03}" for at in range(1, 74)]
    rows, report = [row for row in every if row["run_split"] == "test"], training.evaluate(run.folder)
    assert {str(study / row["path"]) for row in rows} == tested
    true, predicted = [row["input_label"] for row in rows], [row["label"] for row in rows]
    probabilities = [[float(row[f"probability_{name}"]) for name in CLASSES] for row in rows]
    assert (report["split"], report["images"]) == ("test", len(rows))
    assert report["auc"] == pytest.approx(metrics.roc_auc_score(true, probabilities, multi_class="ovr"))
    assert 0.5 < report["auc"] < 1
    areas = metrics.roc_auc_score(true, probabilities, multi_class="ovr", average=None)
    expected = [*metrics.precision_recall_fscore_support(true, predicted, zero_division=0), areas]
    found = [[row[name] or 0 for row in report["classes"]] for name in ("precision", "recall", "f1", "images", "auc")]
    np.testing.assert_allclose(found, expected)
    assert report["confusion"] == metrics.confusion_matrix(true, predicted).tolist()
    assert Image.open(run.folder / "confusion.png").width > 500
    with contextlib.chdir(study):
        assert run_examples("docs/study.md")["report"] == report


def test_the_export_is_the_best_model_with_all_channels(study, run):
    levels = tifffile.imread(study / "images/0-0.tif")[None].astype(np.float32)
    model = tf.saved_model.load(run.folder / "saved_model")
    served = model.serve_levels(levels)["probabilities"][0]
    first = rows_of(study / "predictions.csv")[0]
    np.testing.assert_allclose(served, [float(first[f"probability_{name}"]) for name in CLASSES], atol=1e-5)


def test_a_resumed_run_chooses_and_stops_alike_whatever_the_test_images_hold(run, moved, capsys):
    for row in rows_of(run.held_out_path):
        if row["split"] == "test":
            tifffile.imwrite(
                moved / "images" / row["path"].rpartition("/")[2], np.ones((8, 8, 4), np.uint16), photometric="rgb"
            )
    given = json.loads(run.config_path.read_text())["settings"] | {"data": moved / "cells.xlsx", "max_steps": 4}
    training.train("images", out=(parts := Run(moved / "run")).folder, **given)
    training.train("images", out=parts.folder, resume=True, max_steps=None, xla="off")
    assert "this changes --max-steps from 4 to unset, and --xla from auto to off" in capsys.readouterr().err
    assert training.train("images", out=parts.folder, resume=True)["step"] == len(run.steps())
    assert parts.steps() == run.steps()
    np.testing.assert_equal(*(keras.models.load_model(each.best_path).get_weights() for each in (parts, run)))


def test_a_changed_copy_is_scored_on_the_same_images_or_refused(run, moved):
    book = openpyxl.load_workbook(moved / "cells.xlsx")
    tifffile.imwrite(moved / "images/new.tif", tifffile.imread(moved / "images/0-0.tif") + 1, photometric="rgb")
    book.active.append(["x", "images/new.tif", "healthy", "P99"])
    book.save(moved / "cells.xlsx")
    assert training.evaluate(run.folder, data=moved / "cells.xlsx") == training.evaluate(run.folder)
    with pytest.raises(UserError, match=r"new\.tif is new or has changed"):
        training.train("images", out=shutil.copytree(run.folder, moved / "run"), resume=True, data=moved / "cells.xlsx")

    name = rows_of(run.held_out_path)[-1]["path"].rpartition("/")[2]
    (moved / "images" / name).write_bytes(b"changed")
    with pytest.raises(UserError, match=f"test images cannot be scored: .*{name} is missing or has changed"):
        training.evaluate(run.folder, data=moved / "cells.xlsx")


def test_a_converted_copy_is_not_taken_for_new_images(study, run, moved):
    for path in (moved / "images").iterdir():
        tifffile.imwrite(path, tifffile.imread(path), photometric="rgb", compression="zlib")
    book = openpyxl.load_workbook(moved / "cells.xlsx")
    book.active.delete_rows(2)
    book.save(moved / "cells.xlsx")
    with pytest.raises(UserError, match="give --split all"):
        training.evaluate(run.folder, data=moved / "cells.xlsx")
    assert training.evaluate(run.folder, data=moved / "cells.xlsx", split="all")["images"] == 72


def test_a_table_gives_a_row_for_each_row(study, run, tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(tmp_path / "rgb.png")
    (tmp_path / "t.csv").write_text(f"id,path\n1,{study}/images/0-0.tif\n=2,\n3,gone.tif\n4,rgb.png\n")
    assert cli.main(["predict", str(run.folder), str(tmp_path / "t.csv")]) == 1
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["id"], bool(row["label"])) for row in rows] == [
        ("1", True),
        ("'=2", False),
        ("3", False),
        ("4", False),
    ]
    assert [row["error"][-26:] for row in rows] == ["", "", "gone.tif does not exist", "d the run's images have 4."]


def test_a_test_split_alone_chooses_no_epoch(study, tmp_path):
    lines = [f"{study}/images/{at}-0.tif,{CLASSES[at % 3]},{'test' if at < 6 else 'train'}" for at in range(30)]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,part", *lines]))
    given = {
        "data": tmp_path / "t.csv",
        "model": study / "tiny.keras",
        "checkpoint": False,
        "epochs": 1,
    }
    for patience, splits in ((None, {"test"}), (1, {"test", "validation"})):
        run = Run(tmp_path / str(patience))
        training.train("images", out=run.folder, split_column="part", patience=patience, **given)
        assert {row["split"] for row in rows_of(run.held_out_path)} == splits
        assert (run.best() is None) == (patience is None)
