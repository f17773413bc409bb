"""`zoo train segmentation` from end to end: on pictures of shapes, and on CT volumes in nnU-Net's layout."""

import json
import shutil
import time

import nibabel
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn import metrics

import training
from tests.manual import run_commands, run_examples
from tests.training.shapes import picture, save, write_pictures
from training import Run, UserError, cli

SMALL = {"filters": 4, "depth": 1, "epochs": 12, "batch_size": 2, "checkpoint": False}


def write_ct(folder, name, seed, spacing=(1, 1, 2), turn=((0, 1), (1, 1), (2, 1)), split="Tr"):
    """A body of 12×12×12 mm in air, with a bright organ whose label is 3, and a second channel of noise."""
    random = np.random.default_rng(seed)
    places = np.moveaxis(np.meshgrid(*(np.arange(side / 2, 12, side) for side in spacing), indexing="ij"), 0, -1)
    labels = np.uint8(np.abs(places - random.integers(5, 8, 3)).max(axis=-1) < 3) * 3
    ct = np.where(places[..., 0] < 1, -1000, 50 * labels + random.normal(0, 10, labels.shape))
    labels[0] = 4
    files = {f"images{split}/{name}_0000": ct, f"images{split}/{name}_0001": random.random(labels.shape)}
    for file, values in (files | {f"labels{split}/{name}": labels}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        image = nibabel.Nifti1Image(np.float32(values), np.diag([*spacing, 1]))
        image.as_reoriented(np.array(turn)).to_filename(folder / f"{file}.nii.gz")


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ct")
    for seed in range(8):
        write_ct(folder, f"case{seed}", seed, spacing=(1, 1, 2) if seed else (0.5, 0.5, 1))
    write_ct(folder, "upright", 8, split="Ts")
    write_ct(folder, "turned", 8, turn=((2, -1), (0, 1), (1, -1)), split="Ts")
    write_ct(folder, "fine", 9, spacing=(0.5, 1, 1), split="Ts")
    labels = {"background": 0, "organ": 3, "ignore": 4}
    (folder / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT", "1": "PET"}, "labels": labels}))
    return folder


@pytest.fixture(scope="module")
def run(ct, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("run"))
    training.train("segmentation", data=ct, out=run.folder, validation=0.25, learning_rate=0.05, **SMALL)
    return run


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_volumes_are_scored_predicted_and_exported_on_their_own_grids(ct, run, tmp_path):
    resolved, report = run.config().resolved, training.evaluate(run.folder)
    assert (resolved["spacing"], resolved["modalities"]) == ([1, 1, 2], ["ct", "mri"])
    assert (report["split"], report["cases"], report["classes"][0]["class"]) == ("test", 3, "organ")
    assert report["test_dice"] > 0.8
    assert Image.open(run.folder / "cases.png").size == (1230, 1050)

    rows = training.predict(run.folder, ct / "imagesTs", out=tmp_path)
    assert [(row["mask"], row["run_split"]) for row in rows] == [
        (str(tmp_path / f"{name}.nii.gz"), "test") for name in ("fine", "turned", "upright")
    ]
    for name, scored in zip(("fine", "turned", "upright"), report["by_case"], strict=True):
        ours, theirs = (nibabel.load(folder / f"{name}.nii.gz") for folder in (tmp_path, ct / "labelsTs"))
        np.testing.assert_array_equal(ours.affine, theirs.affine)
        true, predicted = (np.asarray(each.dataobj)[theirs.get_fdata() != 4] for each in (theirs, ours))
        assert scored["dice"] == pytest.approx(metrics.f1_score(true, predicted, pos_label=3))
    turned = nibabel.as_closest_canonical(nibabel.load(tmp_path / "turned.nii.gz"))
    np.testing.assert_array_equal(turned.dataobj, voxels(tmp_path / "upright.nii.gz"))

    served = tf.saved_model.load(training.export(run.folder, out=tmp_path / "served"))
    fine, upright = (
        np.stack([voxels(ct / f"imagesTs/{name}_000{at}.nii.gz") for at in (0, 1)], -1)[None]
        for name in ("fine", "upright")
    )
    np.testing.assert_array_equal(served.serve(upright)["mask"][0], voxels(tmp_path / "upright.nii.gz"))
    np.testing.assert_array_equal(
        served.serve_spaced(fine, [0.5, 1.0, 1.0])["mask"][0], voxels(tmp_path / "fine.nii.gz")
    )


def test_predict_goes_on_after_a_bad_case_and_replaces_nothing(ct, run, tmp_path, capsys):
    for ward in ("a", "b"):
        write_ct(tmp_path / ward, "scan", 0)
    (tmp_path / "b/imagesTr/scan_0001.nii.gz").unlink()
    (tmp_path / "new.csv").write_text("image\nb/imagesTr/scan_0000.nii.gz\nnone.nii\na/imagesTr/scan_0000.nii.gz\n")
    assert (
        cli.main(["predict", str(run.folder), str(tmp_path / "new.csv"), "--out", str(tmp_path / "out"), "--json"]) == 1
    )
    printed = capsys.readouterr()
    lost, unknown, good = json.loads(printed.out)
    assert "scan_0001.nii.gz cannot be read" in lost["error"] and unknown["error"] == "none.nii does not exist"
    assert good["mask"] == str(tmp_path / "out/a/imagesTr/scan.nii.gz")
    assert "2 of 3 files were not segmented" in printed.err
    [row] = training.predict(run.folder, ct / "imagesTs/fine_0001.nii.gz", out=ct / "labelsTs")
    assert "fine.nii.gz already exists" in row["error"]


@pytest.mark.slow
def test_after_kill_9_it_resumes_to_the_same_weights(ct, run, start_zoo, tmp_path):
    flags = [f"--{name}={value}" for name, value in (SMALL | {"validation": 0.25, "learning_rate": 0.05}).items()]
    killed = Run(tmp_path / "run")
    process = start_zoo("train", "segmentation", "--data", ct, "--out", killed.folder, "--snapshot-minutes=0", *flags)
    while not killed.previous_snapshot_path.exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert len(killed.steps_path.read_text().splitlines()) < len(run.steps())

    moved = shutil.copytree(ct, tmp_path / "moved")
    shutil.copy(moved / "labelsTr/case1.nii.gz", moved / "labelsTr/case2.nii.gz")
    with pytest.raises(UserError, match="Some masks have changed"):
        training.train("segmentation", out=killed.folder, resume=True, data=moved)
    assert cli.main(["train", "--resume", "--out", str(killed.folder), "--snapshot-minutes=10"]) == 0
    assert killed.steps() == run.steps()
    with np.load(killed.snapshot_path) as ours, np.load(run.snapshot_path) as theirs:
        np.testing.assert_equal(dict(ours) | {"progress": 0}, dict(theirs) | {"progress": 0})


@pytest.mark.slow
def test_two_replicas_take_the_steps_of_one(run, rewound, start_zoo):
    shared = rewound(run)
    process = start_zoo("train", "--resume", "--out", shared.folder, "--distribute=mirrored", ZOO_CPU_REPLICAS="2")
    assert "2 ranks with a batch of 1 on each" in process.communicate()[1]
    for ours, alone in zip(*([*each.steps(), *each.metrics()] for each in (shared, run)), strict=True):
        assert ours | {"seconds": 0} == pytest.approx(alone | {"seconds": 0}, rel=1e-3)


def test_a_runs_model_trains_on_in_float16_under_a_budget(ct, run, tmp_path):
    given = {"model": run.best_path, "precision": "float16", "checkpoint": "8MiB", "validation": 0.25, "epochs": 1}
    last = training.train("segmentation", data=ct, out=tmp_path, **given)
    assert last["val_dice"] == pytest.approx(run.best()["val_dice"], abs=0.05)
    assert training.evaluate(tmp_path, split="validation")["val_dice"] > 0.8


@pytest.mark.slow
def test_tiles_give_the_losses_of_the_whole_image(tmp_path):
    data, runs = write_pictures(tmp_path / "data", 5, sides=(60, 61)), [Run(tmp_path / name) for name in "ab"]
    for run, own in zip(runs, ({}, {"tile": 16}), strict=True):
        training.train("segmentation", data=data, out=run.folder, **SMALL | {"epochs": 3, **own})
    assert training.models.of_run(runs[1].model_path).plan.has_runs
    for tiled, whole in zip(*([*run.steps(), *run.metrics()] for run in runs), strict=True):
        assert tiled | {"seconds": 0} == pytest.approx(whole | {"seconds": 0}, rel=1e-3, abs=1e-3)


@pytest.mark.slow
def test_it_learns_two_dozen_pictures_of_shapes_as_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "hippocampus", 24)
    rows = (f"images/{seed:02}.png,masks/{seed:02}.png,{'train' if seed < 22 else 'test'}" for seed in range(24))
    (tmp_path / "hippocampus/cases.csv").write_text("\n".join(["image,mask,split", *rows]))
    unseen = {f"{seed}.png": picture(seed, (50, 80)) for seed in range(100, 106)}
    for name, (image, _) in unseen.items():
        save(image, tmp_path / "new-scans" / name)
    run_commands("docs/segmentation.md", {"--epochs 6": "--depth 2 --epochs 20 --batch-size 2"})
    assert "left out of the means" in capsys.readouterr().err
    assert Run("runs/hippocampus").best()["val_dice"] > 0.95
    predicted = [np.array(Image.open(tmp_path / "new-masks" / name)) for name in unseen]
    true, ours = (np.concatenate([*map(np.ravel, each)]) for each in ([mask for _, mask in unseen.values()], predicted))
    assert metrics.f1_score(true, ours, average=None).min() > 0.95
    names = run_examples("docs/segmentation.md", images=np.float32(unseen["100.png"][0][None]))
    np.testing.assert_array_equal(names["result"]["mask"][0], predicted[0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model resnet50", "--model must be unet or a .keras file"),
        ("--dropout 0.1", "--dropout does not apply to unet"),
        ("--spacing 1,1", "Give --spacing one number or 3"),
        ("--spacing 0.001", "over the limit of 1,073,741,824"),
        ("--channels 2", "asks for channel 2"),
        ("--ignore 3", "dataset.json says that 4 is to be ignored"),
        ("--group-column patient", "is not a table"),
    ],
)
def test_bad_values_end_in_one_message(words, message, ct, tmp_path, capsys):
    assert cli.main(["train", "segmentation", f"--data={ct}", f"--out={tmp_path}", "--epochs=1", *words.split()]) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]
