"""`zoo train cyclegan` from end to end."""

import csv
import functools
import http.server
import shutil
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

import training
from training import Run, UserError, cli
from training.data.images import domains
from training.data.sampler import Share
from training.loop import snapshot
from training.settings import settings_for

SMALL = {"filters": 4, "depth": 1, "dropout": 0.2, "crop_size": 24, "pool_size": 2, "epochs": 4}


@pytest.fixture(scope="module")
def data(write_classes, tmp_path_factory):
    counts = {"trainA": 3, "trainB": 5, "testA": 2, "testB": 1}
    return write_classes(tmp_path_factory.mktemp("domains"), counts, sizes=((30, 41), (50, 26)))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("run"))
    training.train("cyclegan", out=run.folder, data=data, direction="BtoA", max_steps=12, **SMALL)
    return run


def test_it_learns_scores_and_shows_samples(run):
    first, _, last = run.metrics()
    assert last["cycle_loss"] < first["cycle_loss"]
    assert [row["learning_rate"] for row in run.steps()[9:11]] == pytest.approx([2e-4, 2e-4 * 2 / 3])
    report = training.evaluate(run.folder)
    assert (report["test_cycle_loss"], report["images"]) == (pytest.approx(last["test_cycle_loss"], rel=1e-4), 3)
    assert sorted(path.name for path in run.samples_folder.iterdir()) == [f"step-00000{n:02}.jpg" for n in (5, 10, 12)]
    assert Image.open(run.samples_folder / "step-0000012.jpg").size == (3 * 24, 3 * 24)


@pytest.mark.slow
def test_resuming_restores_networks_optimizer_and_pools(run, rewound):
    training.train("cyclegan", out=(resumed := rewound(run)).folder, resume=True, checkpoint=False)
    for ours, whole in zip(resumed.steps(), run.steps(), strict=True):
        assert ours == pytest.approx(whole, rel=1e-3)
    (_, ours), (_, whole) = (snapshot.read(each.snapshot_path) for each in (resumed, run))
    for own, expected in zip(ours, whole, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_run_goes_on_in_tiles(run, rewound):
    training.train("cyclegan", out=(resumed := rewound(run)).folder, resume=True, tile=16)
    assert keras.models.load_model(resumed.model_path).generator_ab.tiling.tile == 16
    for ours, whole in zip(resumed.steps(), run.steps(), strict=True):
        assert ours == pytest.approx(whole, rel=1e-3)


def test_predict_keeps_sizes_and_overwrites_nothing(run, tmp_path, capsys):
    given = tmp_path / "given"
    given.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (31, 45, 3), np.uint8)
    Image.fromarray(pixels).save(given / "photo.bmp")
    Image.fromarray(pixels[:2, :3, 0]).save(given / "photo.png")
    (given / "torn.jpg").write_text("no")
    assert cli.main(["predict", str(run.folder), str(given), "--direction", "AtoB", "--out", str(given)]) == 1
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [Image.open(row["translation"]).size for row in rows[:2]] == [(45, 31), (3, 2)]
    assert Image.open(given / "photo.png").mode == "L"
    assert "not a readable image" in rows[2]["error"]

    gan = keras.models.load_model(run.model_path)
    served = tf.saved_model.load(str(training.export(run.folder, out=tmp_path / "exported")))
    own = training.predict(run.folder, given / "photo.bmp", out=tmp_path)[0]
    for generator, endpoint, row in ((gan.generator_ab, served.a_to_b, rows[0]), (gan.generator_ba, served.serve, own)):
        expected = (generator(pixels[None] / 127.5 - 1)[0] + 1) * 127.5
        np.testing.assert_allclose(Image.open(row["translation"]), expected, atol=0.51)
        np.testing.assert_allclose(endpoint(pixels[None])["translations"][0], expected, atol=0.51)


@pytest.mark.slow
def test_each_domain_has_the_levels_of_its_own_training_images(tmp_path):
    ramp = np.arange(24 * 24, dtype=np.uint16).reshape(24, 24)
    for folder, scale in {"trainA": 1, "trainB": 100, "valA": 2}.items():
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "0.tif", ramp * scale)
    last = training.train("cyclegan", out=tmp_path / "run", data=tmp_path, checkpoint=False, max_steps=1, **SMALL)
    assert Run(tmp_path / "run").config().resolved["levels"] == {"A": [0, 575], "B": [0, 57_500]}
    assert training.evaluate(tmp_path / "run")["val_cycle_loss"] == pytest.approx(last["val_cycle_loss"], rel=1e-4)
    [row] = training.predict(tmp_path / "run", tmp_path / "valA")
    exported = tf.saved_model.load(training.export(tmp_path / "run"))
    served = exported.a_to_b_levels(np.float32(ramp[None, ..., None] * 2))
    np.testing.assert_allclose(served["translations"][0], Image.open(row["translation"]), atol=1)


def test_each_domain_is_gone_through_whole_and_shared_without_overlap(data):
    paths = [domains.paths_of(domains.load(str(data)).train, domain) for domain in "AB"]

    def batches(share, first=0):
        stream = domains.Pairs(
            paths, [lambda path, _: np.full((1, 1), int(path.stem))] * 2, 2, share, 0, (1,)
        ).from_step(first)
        return np.array([next(stream) for _ in range(15 - first)])[..., 0, 0]  # (step, domain, row)

    whole = batches(Share())
    for domain, count in enumerate((3, 5)):
        assert (np.sort(whole[:, domain].reshape(-1, count)) == np.arange(count)).all()
    assert (batches(Share(), first=4) == whole[4:]).all()
    assert (np.concatenate([batches(Share(rank, 1, 2)) for rank in (0, 1)], axis=2) == whole).all()


@pytest.mark.parametrize("name", ["set/Train_{}", "train/{}", "TRAIN{}"])
def test_folders_as_people_name_them(name, data, tmp_path):
    for domain in "AB":
        shutil.copytree(data / f"train{domain}", tmp_path / name.format(domain))
    assert [file.sha256 for file in domains.load(str(tmp_path)).train] == [
        file.sha256 for file in domains.load(str(data)).train
    ]


def test_a_name_in_tensorflow_datasets(data, tmp_path, monkeypatch):
    from tensorflow_datasets.image_classification import cycle_gan

    for path in data.glob("*/*.png"):
        (folder := tmp_path / "horse2zebra" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"{path.stem}.jpg")
    shutil.make_archive(tmp_path / "horse2zebra", "zip", tmp_path, "horse2zebra")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "default"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setitem(cycle_gan._DL_URLS, "horse2zebra", f"http://127.0.0.1:{server.server_port}/horse2zebra.zip")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            found = domains.load("cycle_gan/horse2zebra")
        finally:
            server.shutdown()
    assert [len(domains.paths_of(files, domain)) for files in (found.train, found.held_out) for domain in "AB"] == [
        3,
        5,
        2,
        1,
    ]


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, ([286, 286], [256, 256])),
        ({"crop_size": 1024}, ([1144, 1144], [1024, 1024])),
        ({"load_size": 143}, ([143, 143], [128, 128])),
        ({"load_size": "native", "crop_size": "64x96"}, ("native", [64, 96])),
    ],
)
def test_sizes(given, sizes, data):
    assert settings_for("cyclegan", given).sizes() == sizes
    assert domains.Cropper(*sizes)(data / "trainA" / "0.png", (0.999, 0.999)).shape == (*sizes[1], 3)


def test_bad_input_is_named(data, finished, tmp_path):
    for given, cause in [
        ({"load_size": 100, "crop_size": 128}, "at least --crop-size"),
        ({"crop_size": 16}, "24 or more"),
        ({"data": data / "trainA"}, "no images in trainA"),
        ({"data": data, "model": "resnet50"}, "must be cyclegan"),
    ]:
        with pytest.raises(UserError, match=cause):
            training.train("cyclegan", out=tmp_path / "run", **given)
    for name in ("one", "two"):
        shutil.copytree(data, tmp_path / "sets" / name)
    with pytest.raises(UserError, match="several data sets"):
        domains.load(str(tmp_path / "sets"))
    with pytest.raises(UserError, match="Only a CycleGAN has a direction"):
        training.predict(finished.folder, data, direction="AtoB")
