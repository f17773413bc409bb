"""A run that is stopped in any way, and resumed, equals one that was not."""

import shutil
import signal
import time

import keras
import numpy as np
import pytest

import training
from training import Run, UserError, cli


def assert_same_run(run, expected):
    assert run.steps() == expected.steps()
    assert [row | {"seconds": 0} for row in run.metrics()] == [row | {"seconds": 0} for row in expected.metrics()]
    with np.load(run.snapshot_path) as ours, np.load(expected.snapshot_path) as theirs:
        np.testing.assert_equal(dict(ours) | {"progress": 0}, dict(theirs) | {"progress": 0})


def wait_for_step(run, step, process):
    while not run.steps_path.exists() or run.steps_path.read_text().count("\n") <= step:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_after_a_signal(number, finished, tiny_command, start_zoo, tmp_path):
    run = Run(tmp_path)
    process = start_zoo(*tiny_command, "--out", tmp_path)
    wait_for_step(run, 2, process)
    process.send_signal(number)
    message = process.communicate()[1].splitlines()[-1]
    assert process.returncode == 128 + number
    assert message == f"Saved step {len(run.steps())}. Go on with: zoo train cifar10 --out {tmp_path} --resume"
    assert cli.main(message.split("zoo ")[1].split()) == 0
    assert_same_run(run, finished)


@pytest.mark.slow
def test_after_kill_9_with_snapshots_by_time(finished, tiny_command, start_zoo, tmp_path, capsys):
    run = Run(tmp_path)
    process = start_zoo(*tiny_command, "--out", tmp_path, "--snapshot-minutes", 0)
    wait_for_step(run, 3, process)
    with pytest.raises(UserError, match="Another process is training"):
        training.train("cifar10", out=tmp_path, resume=True)
    process.kill()
    process.wait()
    assert cli.main(["train", "--resume", "--out", str(tmp_path), "--snapshot-minutes", "10"]) == 0
    assert "Resuming after step" in capsys.readouterr().err
    assert_same_run(run, finished)


@pytest.mark.slow
def test_in_float16_with_the_loss_scale_and_the_older_command_line(tiny, tiny_command, rewound, tmp_path):
    whole, older = Run(tmp_path / "whole"), ["--efficient", "True", "--fp16", "True", "--train_epochs", "3"]
    assert (
        cli.main([*tiny_command, *older, "--data_dir", tiny["data"], f"--model_dir={whole.folder}", "--max_steps=9"])
        == 0
    )
    training.train("cifar10", out=(parts := rewound(whole)).folder, resume=True)
    assert_same_run(parts, whole)
    with np.load(parts.snapshot_path) as stored:
        assert any(
            value.shape == () and value in 2.0 ** np.arange(6, 16) for value in stored.values() if value.dtype == "f4"
        )
    assert keras.config.dtype_policy().name == "float32"


def test_after_max_steps_with_moved_data_and_another_policy(finished, tiny, write_layout, tmp_path):
    run = Run(tmp_path / "run")
    assert training.train("cifar10", out=run.folder, max_steps=3, **tiny)["step"] == 3
    moved = write_layout(tmp_path, layout="python")
    training.train("cifar10", out=run.folder, resume=True, max_steps=8, data=moved, checkpoint=False)
    assert [row["loss"] for row in run.steps()] == pytest.approx(
        [row["loss"] for row in finished.steps()[:8]], rel=1e-3
    )
    assert [row["step"] for row in run.metrics()] == [7, 8]
    assert run.config().settings.data == str(moved)


def test_a_finished_run_only_mends_its_files(finished, copied):
    copied.model_path.unlink()
    copied.metrics_path.unlink()
    assert training.train("cifar10", out=copied.folder, resume=True) == pytest.approx(finished.metrics()[-1])
    assert_same_run(copied, finished)
    assert copied.model_path.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cifar10 --resume --batch_size=64", "started with --batch-size 16, and 64 would change its results"),
        ("cifar10 --resume --learning-rate 0.1", "started without --learning-rate"),
        ("cifar10 --resume --fp16 True", "started with --precision float32"),
        ("cifar100 --resume", "is a cifar10 run"),
        ("cifar10", "already holds a run. Go on with --resume"),
    ],
)
def test_conflicts_leave_the_run_alone(words, message, finished, copied, capsys):
    assert cli.main(["train", *words.split(), "--model_dir", str(copied.folder)]) == 1
    assert message in capsys.readouterr().err
    assert copied.config() == finished.config()


def test_other_images_are_refused(tiny, copied, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "other")
    shutil.copy(data / "data_batch_1.bin", data / "data_batch_2.bin")
    with pytest.raises(UserError, match=r"not the images that the run was started on.* data_batch_2, image"):
        training.train("cifar10", out=copied.folder, resume=True, data=data)


@pytest.mark.parametrize("kept", [None, 300])
def test_lost_or_truncated_lists_stop_evaluate_until_they_are_written_again(kept, finished, copied):
    whole = copied.held_out_path.read_bytes()
    copied.held_out_path.write_bytes(whole[:kept]) if kept else copied.held_out_path.unlink()
    for split in (None, "all"):
        with pytest.raises(UserError, match="cannot be told from others"):
            training.evaluate(copied.folder, split=split)
    training.train("cifar10", out=copied.folder, resume=True)
    assert copied.held_out_path.read_bytes() == whole


@pytest.mark.slow
def test_on_other_replicas_it_says_what_changes(finished, rewound, start_zoo, capsys):
    run = rewound(finished)
    words = ["train", "--resume", "--out", run.folder, "--distribute", "mirrored", "--compression", "float16"]
    said = start_zoo(*words, "--max-steps", 15, "--checkpoint=false", ZOO_CPU_REPLICAS="2").communicate()[1]
    assert "Dropout draws other masks, and batch norm" in said and "Gradients are now cut to float16" in said
    *same, changed = run.steps()
    assert same == finished.steps()[:14] and abs(changed["loss"] / finished.steps()[14]["loss"] - 1) > 1e-4
    training.train("cifar10", out=run.folder, resume=True, distribute="none")
    assert "Gradients are no longer cut to float16" in capsys.readouterr().err


def test_a_lost_snapshot_does_not_restart_the_run_over_its_model(copied):
    copied.snapshot_path.unlink()
    copied.previous_snapshot_path.unlink()
    with pytest.raises(UserError, match=r"snapshot\.npz is missing"):
        training.train("cifar10", out=copied.folder, resume=True)
