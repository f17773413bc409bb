"""`zoo train images` from end to end, on images of two sizes."""

import csv
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

import training
from training import Run, UserError, cli

CLASSES = {"=rouge": 10, "grün": 5, "blue": 5}
SIZES = ((12, 12), (10, 16))


@pytest.fixture(scope="module")
def given(write_classes, tmp_path_factory):
    """A run of 3 steps an epoch, with all that a resumed run has to get right."""
    data = write_classes(tmp_path_factory.mktemp("data"), CLASSES, SIZES)
    model = {"model": "densenet_cifar", "depth": 7, "bottleneck": False, "growth_rate": 4, "dropout": 0.1}
    steps = {"batch_size": 4, "accumulate": 2, "epochs": 8, "learning_rate": 0.05, "class_weights": "balanced"}
    return {"data": data, "image_size": "native", "flip": "both", **model, **steps}


@pytest.fixture(scope="module")
def run(given, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("run"))
    training.train("images", out=run.folder, **given)
    return run


@pytest.fixture(scope="module")
def unseen(write_classes, tmp_path_factory):
    """Other images of the same classes, in sizes that the run has not met."""
    return write_classes(tmp_path_factory.mktemp("unseen"), dict.fromkeys(CLASSES, 2), ((9, 15), (20, 20)), seed=1)


def test_it_learns_and_stores_what_it_worked_out(run):
    assert run.metrics()[-1]["loss"] < run.metrics()[0]["loss"] / 2
    resolved = run.config().resolved
    assert resolved["class_names"] == ["=rouge", "blue", "grün"]
    assert (resolved["shapes"], resolved["resize"], resolved["freeze_norm"]) == ([[12, 12], [10, 16]], False, False)
    assert resolved["contrast"] == {"levels": None, "clipped": 0.0001, "rounded": True}


def test_resuming_within_an_epoch_on_moved_data_is_exact(run, given, tmp_path):
    parts = Run(tmp_path / "parts")
    training.train("images", out=parts.folder, max_steps=4, **given)
    moved = shutil.copytree(given["data"], tmp_path / "moved")
    assert cli.main(["train", "--resume", "--out", str(parts.folder), "--max-steps", "99", "--data", str(moved)]) == 0
    assert parts.steps() == run.steps()
    with np.load(parts.snapshot_path) as ours, np.load(run.snapshot_path) as theirs:
        np.testing.assert_equal(dict(ours) | {"progress": 0}, dict(theirs) | {"progress": 0})

    (moved / "blue/0.png").unlink()
    with pytest.raises(UserError, match=r"not the images that the run was started on.*blue/0\.png is missing"):
        training.train("images", out=parts.folder, resume=True)


def test_an_image_on_both_sides_of_the_users_split_is_not_trained_on(given, write_classes, tmp_path, capsys):
    write_classes(tmp_path / "data/train", {"a": 4, "b": 4})
    shutil.copy(tmp_path / "data/train/a/3.png", write_classes(tmp_path / "data/test", {"a": 1, "b": 1}, seed=1) / "a")
    last = training.train(
        "images", out=tmp_path / "run", **given | {"data": tmp_path / "data", "max_steps": 1, "checkpoint": False}
    )
    assert "Leaving 1 of the images out of training" in capsys.readouterr().err
    rows = Run(tmp_path / "run").config().examples
    assert [row.split for row in rows if row.source.endswith("a/3.png")] == ["test"]
    assert "test_loss" in last and "val_loss" not in last


def test_evaluate_repeats_the_held_out_score(run):
    report = training.evaluate(run.folder, model="last")
    assert report["val_loss"] == pytest.approx(run.metrics()[-1]["val_loss"], rel=1e-4)
    assert [row["images"] for row in report["classes"]] == [2, 1, 1]


def test_evaluate_prints_a_table_for_other_images(run, unseen, tmp_path, capsys):
    for name in ("=rouge", "grün"):  # the classes keep the run's numbers
        shutil.copytree(unseen / name, tmp_path / name)
    shutil.copy(unseen / "blue/1.png", tmp_path / "grün/mislabelled.png")
    assert cli.main(["evaluate", str(run.folder), "--data", str(tmp_path), "--model", "last"]) == 0
    printed = capsys.readouterr()
    assert "all are scored" in printed.err
    assert [[*words[:6], *words[7:]] for words in map(str.split, printed.out.splitlines()[3:6])] == [
        ["0", "=rouge", "2", "1.000", "1.000", "1.000", "2", "0", "0"],
        ["1", "blue", "0", "0.000", "-", "0.000", "0", "0", "0"],
        ["2", "grün", "3", "1.000", "0.667", "0.800", "0", "1", "2"],
    ]


def test_predict_writes_a_csv_for_excel_and_overwrites_none(run, unseen, tmp_path, capsys):
    words = ["predict", str(run.folder), str(unseen), "--out", str(tmp_path / "labels.csv")]
    assert cli.main(words) == 0
    rows = list(csv.reader((tmp_path / "labels.csv").read_text(encoding="utf-8").splitlines()))
    assert rows[0][0] == "\ufeffpath"
    assert [row[1] for row in rows[1:]] == ["'=rouge"] * 2 + ["blue"] * 2 + ["grün"] * 2
    assert cli.main(words) == 1
    assert "must be a new file" in capsys.readouterr().err


def test_the_export_agrees_with_predict_on_8_and_16_bits(run, unseen, tmp_path):
    photo = np.asarray(Image.open(unseen / "blue/0.png"))
    levels = photo.astype(np.uint16) * 7 + 30_000
    tifffile.imwrite(tmp_path / "deep.tif", levels, photometric="rgb")
    served = tf.saved_model.load(training.export(run.folder, out=tmp_path / "served"))
    results = served.serve(photo[None]), served.serve_levels(np.float32(levels[None]))
    rows = training.predict(run.folder, unseen / "blue/0.png", tmp_path / "deep.tif")
    for result, row in zip(results, rows, strict=True):
        assert result["label"].numpy()[0].decode() == row["label"]
        assert result["probabilities"].numpy().max() == pytest.approx(row["probability"], rel=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--class-weights red=2", "names 'red', but the classes are: =rouge, blue, grün"),
        ("--class-weights blue=0", "--class-weights must be"),
        ("--validation 20", "--validation must be less than 1"),
        ("--levels 9,1", "--levels must be a lower and a higher value"),
        ("--encoding klingon", "no --encoding 'klingon'"),
        ("--std 0", "--std must be"),
        ("--model resnet5", "Did you mean resnet50"),
        ("--model densenet121 --image-size 8", "at least 29×29"),
        ("--model missing.keras", "no file missing.keras"),
        ("--model MobileNet --weights timm/resnet50.a1_in1k", "must be imagenet or a file"),
        ("--model MobileNet --depth 10", "--depth does not apply"),
    ],
)
def test_bad_values_end_in_one_message(words, message, given, tmp_path, capsys):
    assert cli.main(["train", "images", "--data", str(given["data"]), "--out", str(tmp_path), *words.split()]) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]


def test_sizes_are_height_by_width_and_have_one_stored_form(run):
    assert cli.parse(["train", "images", "--image-size", "3000x4000"]).settings.image_size == [3000, 4000]
    settings = run.config().settings
    assert [settings.updated({"image_size": size}).image_size for size in (8, (8, 8), "8×8")] == [[8, 8]] * 3


@pytest.mark.slow
def test_fine_tuning_a_downloaded_resnet_tile_by_tile(given, tmp_path, capsys):
    flags = "--model resnet18 --weights timm/resnet18.a1_in1k --image-size 96x128 --batch-size 1 --tile 64"
    assert (
        cli.main(
            [
                "train",
                "images",
                "--data",
                str(given["data"]),
                "--out",
                str(tmp_path),
                *flags.split(),
                "--max-steps=2",
                "--json",
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    assert "Batch norm is frozen" in printed.err
    assert training.evaluate(tmp_path)["val_loss"] == pytest.approx(json.loads(printed.out)["val_loss"], rel=1e-3)


@pytest.mark.slow
def test_the_largest_batch_fits_and_counts_the_preprocessing(write_classes, start_zoo, tmp_path):
    """Real runs under the hard cap. This model's own step takes far less memory than making its gray input."""
    layers = [keras.Input((256, 256, 1)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
    keras.Sequential(layers).save(tmp_path / "gray.keras")
    words = ["--data", write_classes(tmp_path / "data", {"a": 20, "b": 20}), "--model", tmp_path / "gray.keras"]
    words += ["--checkpoint=false", "--accumulate=2", "--class-weights=a=2", "--max-steps=1"]

    def train(size):
        own = [f"--batch-size={size}", "--out", tmp_path / str(size)]
        process = start_zoo(
            "train", "images", *words, *own, TF_CPU_BFC_MEM_LIMIT_IN_MB="20", TF_CPU_ALLOCATOR_USE_BFC="true"
        )
        return process.communicate()[1], process.returncode

    errors, status = train("max")
    assert status == 0, errors
    size = Run(tmp_path / "max").config().resolved["batch_size"]
    assert 8 <= size <= 20  # an image takes 1 to 2 MiB
    errors, status = train(larger := size * 3 // 2)
    assert f"batch {larger} × 2," in errors  # and not cut to the training set
    assert status == 1 and "error: Out of memory" in errors
