import json

import keras
import numpy as np
import pytest

from training import Run, UserError, api
from training.loop import snapshot
from training.run import Config, replacing
from training.settings import Cifar10


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match=r"run format 3, and this version reads up to 2\. Upgrade"):
        Run(tmp_path).config()


@pytest.mark.parametrize("name", ["config.json", "model.keras", "metrics.csv", "steps.csv"])
def test_a_new_run_overwrites_no_one_elses_file(name, tmp_path):
    (tmp_path / "notes.txt").touch()
    Run(tmp_path).require_vacant()
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=name):
        Run(tmp_path).require_vacant()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("before", "now", "replicas", "said"),
    [
        ({}, {"distribute": "horovod"}, 2, ["Dropout draws other masks, and batch norm"]),
        ({"distribute": "horovod", "sync_norm": True}, {}, 4, ["Dropout draws other masks."]),
        ({"distribute": "horovod"}, {"compression": "float16"}, 2, ["Gradients are now cut to float16"]),
        ({"distribute": "horovod", "compression": "float16"}, {"distribute": "none"}, 1, ["masks", "no longer cut"]),
        ({}, {"compression": "float16"}, 1, []),
        ({"distribute": "horovod"}, {"distribute": "mirrored", "xla": "off"}, 2, []),
    ],
)
def test_resuming_says_what_other_replicas_change(before, now, replicas, said, capsys):
    earlier = Config(Cifar10(**before), {"replicas": 2 if before else 1})
    api._tell_changes(earlier, earlier.settings.resumed(now), replicas)
    printed = capsys.readouterr().err
    assert printed.count("the results differ") == len(said) and all(words in printed for words in said)


@pytest.fixture
def saved(tmp_path):
    snapshot.save(Run(tmp_path), [keras.Variable([1.0, 2.0])], snapshot.Progress(step=5))
    return Run(tmp_path)


def test_diverged_weights_do_not_replace_a_good_snapshot(saved):
    variable = keras.Variable([np.nan, 0.0])
    with pytest.raises(FloatingPointError):
        snapshot.save(saved, [variable], snapshot.Progress(step=6))
    assert snapshot.restore(saved, [variable]).step == 5
    assert variable.numpy().tolist() == [1, 2]


def test_a_snapshot_of_another_model_is_refused(saved):
    with pytest.raises(UserError, match="another model"):
        snapshot.restore(saved, [keras.Variable([1.0])])


@pytest.mark.parametrize("kept", [0, 200])
def test_a_truncated_snapshot_is_refused(kept, saved):
    saved.snapshot_path.write_bytes(saved.snapshot_path.read_bytes()[:kept])
    with pytest.raises(UserError, match="is damaged"):
        snapshot.restore(saved, [keras.Variable([1.0, 2.0])])
