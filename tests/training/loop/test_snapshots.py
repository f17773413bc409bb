"""Whatever happens to a snapshot, at most its own work is lost."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import training
from training import Run, UserError, cli
from training.loop.snapshot import Progress, keep_best


@pytest.fixture(scope="module")
def given(write_classes, tmp_path_factory):
    """Four epochs of two steps. A snapshot is larger than a pipe's buffer."""
    folder = tmp_path_factory.mktemp("given")
    keras.utils.set_random_seed(0)
    keras.Sequential([keras.Input((64, 64, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]).save(folder / "m.keras")
    data = write_classes(folder / "data", {"a": 5, "b": 5})
    return {"data": data, "model": folder / "m.keras", "checkpoint": False, "batch_size": 4, "epochs": 4}


@pytest.fixture(scope="module")
def runs(given, tmp_path_factory):
    whole, half = (Run(tmp_path_factory.mktemp("run")) for _ in range(2))
    training.train("images", out=whole.folder, **given)
    training.train("images", out=half.folder, max_steps=4, **given)
    return whole, half


@pytest.fixture
def run(runs, tmp_path):
    return Run(shutil.copytree(runs[1].folder, tmp_path / "run"))


@pytest.fixture
def finish(run, runs, capsys):
    def finish():
        assert cli.main(["train", "--resume", "--out", str(run.folder), "--max-steps", "8"]) == 0
        assert run.steps() == runs[0].steps()
        np.testing.assert_equal(*(keras.models.load_model(each.best_path).get_weights() for each in (run, runs[0])))
        return capsys.readouterr().err

    return finish


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:9999] + b"12345" + data[10004:], None]
)
def test_a_damaged_snapshot_gives_way_to_the_one_before(damage, run, finish):
    if damage:
        run.snapshot_path.write_bytes(damage(run.snapshot_path.read_bytes()))
    else:  # as after a crash between the two renamings
        run.snapshot_path.unlink()
    assert "goes on from snapshot.previous.npz, of step 2" in finish()


def test_two_damaged_snapshots_are_refused(run):
    for path in (run.snapshot_path, run.previous_snapshot_path):
        path.write_bytes(b"PK")
    with pytest.raises(UserError, match=r"snapshot\.npz is damaged, and snapshot\.previous\.npz is damaged"):
        training.train("images", out=run.folder, resume=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
@pytest.mark.parametrize(("name", "step"), [("snapshot.npz", 4), ("model.keras", 6), ("metrics.csv", 6)])
def test_a_full_disk_names_the_file_and_leaves_the_run_resumable(name, step, run, finish, capsys):
    (run.folder / f".partial-{name}").symlink_to("/dev/full")
    assert cli.main(["train", "--resume", "--out", str(run.folder), "--max-steps", "8"]) == 1
    assert f"error: Cannot write {run.folder / name}: No space left on device." in capsys.readouterr().err
    assert f"Resuming after step {step} " in finish()


def test_kill_9_in_the_middle_of_a_snapshot(run, finish, start_zoo):
    """The snapshot goes into a pipe, so the process is known to be in the middle of it."""
    os.mkfifo(partial := run.folder / ".partial-snapshot.npz")
    process = start_zoo("train", "--resume", "--out", run.folder, "--max-steps", 8)
    with partial.open("rb+", buffering=0) as pipe:
        written = pipe.read(4096)
        process.kill()
        process.wait()
    partial.unlink()
    partial.write_bytes(written)
    assert written.startswith(b"PK") and len(run.steps()) == 6
    assert "Resuming after step 4 " in finish()


def test_the_best_model_goes_back_with_the_snapshot(tmp_path):
    run, model = Run(tmp_path), keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    for step, best in ((2, 2), (4, 2), (5, 5), (4, 2)):  # the last is a resumption, after the snapshot of 5 was lost
        model.set_weights([np.full((1, 1), step)])
        keep_best(run, model.save, Progress(step, best={"step": best}))
        assert keras.models.load_model(run.best_path).get_weights()[0].item() == run.best()["step"] == best
