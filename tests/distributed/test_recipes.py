"""Two real replicas against one process, in each mode. Horovod's tests need `make horovod`."""

import itertools
import json
import os
import time

import keras
import numpy as np
import psutil
import pytest

import training
from tests import pretrained_bert
from tests.distributed.steps import dense_steps
from tests.networks import assert_close, residual
from training import Run
from training.cluster import ALONE

pytestmark = [pytest.mark.distributed, pytest.mark.timeout(900)]

MODES = ["horovod", "mirrored", "multiworker"]
RECIPES = ["cifar10", "images", "text", "cyclegan"]
# Every combination would take too long. Each policy is met in some mode, and each mode meets both half types.
POLICIES = {"horovod": ["speed", "memory"], "mirrored": ["memory", "64MiB"], "multiworker": [["block0_out"], "speed"]}
HALF = {
    "horovod": [("text", "bfloat16")],
    "mirrored": [("cifar10", "bfloat16")],
    "multiworker": [("images", "bfloat16")],
}
if EVERY_HALF := bool(os.environ.get("ZOO_TEST_EVERY_PRECISION")):
    HALF = {mode: list(itertools.product(RECIPES, ("float16", "bfloat16"))) for mode in MODES}

# So high a rate soon raises the validation loss.
IMPATIENT = {"max_steps": None, "epochs": 30, "patience": 1, "learning_rate": 1, "augment": "all", "checkpoint": False}


@pytest.fixture(scope="module")
def settings(tiny, write_classes, tmp_path_factory):
    """Of a short run of each recipe, without dropout. The held-out sets do not divide evenly."""
    folder = tmp_path_factory.mktemp("given")
    keras.utils.set_random_seed(0)
    residual(blocks=1, dropout=0).save(folder / "stock.keras")
    residual(blocks=1).save(folder / "dropout.keras")
    lines = [f"{word} {'film ' * count},{word}" for word in ("good", "bad", "film") for count in range(5)]
    (folder / "text.csv").write_text("\n".join(["text,label", *lines]))
    classes = write_classes(folder / "classes", {"red": 5, "green": 5, "blue": 5})
    domains = write_classes(folder / "domains", {"trainA": 3, "trainB": 5, "testA": 3})
    each = {
        "cifar10": {**tiny, "dropout": 0.0},
        "images": {"data": classes, "model": folder / "stock.keras", "accumulate": 2, "freeze_norm": False},
        "text": {"data": folder / "text.csv", "weights": pretrained_bert.write(folder / "bert"), "dropout": 0.0},
        "cyclegan": {"data": domains, "filters": 4, "depth": 1, "crop_size": 24, "pool_size": 3, "batch_size": 2},
    }
    shared = {"batch_size": 4, "max_steps": 3, "sync_norm": True}
    return {recipe: {"recipe": recipe, **shared, **own} for recipe, own in each.items()}


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for recipe, own in settings.items():
        training.train(out=folder / recipe, checkpoint=False, **own)
    return folder


def with_dropout(settings):
    own = settings["images"]
    return {**own, "model": own["model"].with_name("dropout.keras"), "sync_norm": False, "accumulate": 1}


@pytest.fixture(scope="module", params=MODES)
def job(request, settings, launch, tmp_path_factory):
    mode, folder = request.param, tmp_path_factory.mktemp("job")
    cifar = settings["cifar10"]
    noisy = {**with_dropout(settings), "precision": "float16", "compression": "float16"}
    policies = dict(zip(RECIPES[1:], [*POLICIES[mode], mode == "horovod"], strict=True))
    half = {"checkpoint": EVERY_HALF}
    jobs = [
        {**cifar, "out": "cifar10", "checkpoint": True},
        {**cifar, "out": "control", "checkpoint": False},
        *({**settings[recipe], "out": recipe, "checkpoint": policy} for recipe, policy in policies.items()),
        {**noisy, "out": "whole", "max_steps": 4, "checkpoint": False},
        {**noisy, "out": "resumed", "max_steps": 2, "checkpoint": False},
        {"recipe": "images", "out": "resumed", "resume": True, "max_steps": 4},
        {**settings["images"], **IMPATIENT, "out": "impatient"},
        *({**settings[name], **half, "out": f"{kind} {name}", "precision": kind} for name, kind in HALF[mode]),
    ]
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    printed = launch(mode, "-m", "tests.distributed.worker", mode, folder)
    return {
        "mode": mode,
        "runs": folder / "rank0",
        "printed": printed,
        **json.loads((folder / "seen.json").read_text()),
    }


def weights_of(folder):
    return keras.models.load_model(folder / "model.keras", compile=False).get_weights()


def test_two_replicas_end_with_the_weights_of_one_process(job, alone):
    expected = weights_of(alone / "cifar10")
    assert_close(weights_of(job["runs"] / "cifar10"), expected, 1e-3)  # rounding flips a few ReLUs
    with pytest.raises(AssertionError, match="relative error"):
        assert_close(weights_of(job["runs"] / "control"), expected, 1e-3)
    assert "Replica 1 no longer agrees" in job["drift"]


def test_all_replicas_stop_early_and_keep_the_best_epoch(job):
    run = Run(job["runs"] / "impatient")
    *_, best, last = run.metrics()
    assert last["epoch"] < 30
    assert best["val_loss"] == min(row["val_loss"] for row in run.metrics())
    assert training.evaluate(run.folder)["val_loss"] == pytest.approx(best["val_loss"], rel=1e-3)


def test_in_float64_they_agree_to_the_last_digits(job):
    assert_close(np.array(job["float64"]), np.array(dense_steps(ALONE, False)), 1e-9)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_reports_what_one_process_does(recipe, job, alone):
    shared, single = Run(job["runs"] / recipe), Run(alone / recipe)
    for ours, theirs in zip([*shared.steps(), *shared.metrics()], [*single.steps(), *single.metrics()], strict=True):
        assert {**ours, "seconds": 0} == pytest.approx({**theirs, "seconds": 0}, rel=2e-3)


def test_only_the_first_rank_writes_and_speaks(job):
    assert not list(job["runs"].parent.glob("rank1/*"))
    assert job["printed"].count("Resuming after step 2") == 1
    assert "2 ranks with a batch of 8 on each, over " in job["printed"]


def test_each_replica_draws_its_own_masks_and_replays_them(job):
    plain, replayed = job["dropout False"], job["dropout True"]
    assert len(np.unique(plain["outputs"])) == 4
    assert_close(np.array(replayed["kernel"]), np.array(plain["kernel"]))


def test_an_overflow_on_one_replica_skips_the_step_on_all(job):
    assert job["overflow"] == [[[False, False], [2**14] * 2], [[True, True], [2**14] * 2]]


def test_a_resumed_float16_run_equals_an_uninterrupted_one(job):
    assert Run(job["runs"] / "resumed").steps() == Run(job["runs"] / "whole").steps()
    resumed, whole = (np.load(job["runs"] / name / "snapshot.npz") for name in ("resumed", "whole"))
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole if name != "progress")


def moments_of(folder):
    """The optimizer's running means of the gradients, which are zero until it has taken a step."""
    model, snapshot = keras.models.load_model(folder / "model.keras", compile=False), np.load(folder / "snapshot.npz")
    state = [snapshot[f"arr_{index}"] for index in range(len(model.variables), len(snapshot) - 1)]
    return [value for value in state if value.ndim][: 2 * len(model.trainable_weights)]  # CycleGAN's pools follow


def test_half_precision_tracks_float32(job, alone):
    for recipe, kind in HALF[job["mode"]]:
        runs = (job["runs"] / f"{kind} {recipe}", alone / recipe)
        losses = [[row["loss"] for row in Run(run).steps()] for run in runs]
        assert losses[0] == pytest.approx(losses[1], rel=0.05)
        assert_close(*map(moments_of, runs), 0.5)
    assert "--precision bfloat16 saves memory here, but will be slow" in job["printed"]


@pytest.mark.parametrize("mode", ["horovod", "multiworker"])
def test_a_killed_rank_ends_the_job_and_resume_recovers(mode, settings, started, launch, tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    words = [f"--{name}={with_dropout(settings)[name]}" for name in ("data", "model", "batch_size")]
    command = ["-m", "training", "train", "images", *words, "--epochs=9999", "--checkpoint=false", "--out", run.folder]
    with started(mode, *command, "--distribute", mode, log=log) as job:
        while not run.metrics_path.exists():
            assert job.poll() is None, log.read_text()
            time.sleep(0.2)
        ranks = [each for each in job.children(recursive=True) if each.cmdline()[1:3] == ["-m", "training"]]
        [second] = [
            each for each in ranks if '"index": 1' in str(each.environ()) or each.environ().get("HOROVOD_RANK") == "1"
        ]
        second.kill()
        assert job.wait(timeout=180) != 0
        assert not psutil.wait_procs(ranks, timeout=30)[1]
    if mode == "multiworker":  # horovodrun ends the other ranks itself, perhaps before they can speak
        assert "Another rank has died" in log.read_text()
        assert "Traceback" not in log.read_text()
    saved = json.loads(np.load(run.snapshot_path)["progress"].item())["step"]
    printed = launch(mode, "-m", "training", "train", "--resume", "--out", run.folder, "--max-steps", saved + 2)
    assert f"Resuming after step {saved} " in printed
    assert [row["step"] for row in run.steps()] == list(range(1, saved + 3))


def test_batch_size_max_is_confirmed_by_the_whole_cluster(write_classes, launch, tmp_path):
    keras.utils.set_random_seed(0)
    residual(blocks=1).save(tmp_path / "model.keras")
    data = write_classes(tmp_path / "data", {"red": 5, "green": 5})
    words = ["--data", data, "--model", tmp_path / "model.keras", "--out", tmp_path / "run", "--max-steps", 1]
    words += ["--batch-size=max", "--checkpoint=false", "--distribute=mirrored"]
    printed = launch("mirrored", "-m", "training", "train", "images", *words)
    assert "on all 2 replicas." in printed
    assert Run(tmp_path / "run").config().resolved["batch_size"] == 8  # the whole training set
