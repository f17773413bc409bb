import json
import re

import keras
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import training
from training import Run, UserError, cli
from training.cluster import ALONE
from training.loop import build_trainer
from training.recipes import cifar
from training.run import Config
from training.settings import settings_for


def losses(run):
    return [row["loss"] for row in run.steps()]


def test_a_run_learns_and_keeps_its_record(finished):
    steps, epochs = finished.steps(), finished.metrics()
    assert [row["step"] for row in steps] == list(range(1, 22))
    assert [row["learning_rate"] for row in steps] == [0.025] * 11 + [0.0025] * 5 + [0.00025] * 5
    assert [(row["epoch"], row["step"]) for row in epochs] == [(1, 7), (2, 14), (3, 21)]
    assert [row["loss"] for row in epochs] == pytest.approx(np.reshape(losses(finished), (3, 7)).mean(axis=1))
    assert epochs[-1]["loss"] < epochs[0]["loss"] - 0.1
    assert Image.open(finished.curves_path).size == (1200, 320)


def test_tensorboard_has_the_same_figures(finished):
    events = EventAccumulator(str(finished.folder / "tensorboard")).Reload().Tensors("test_loss")
    logged = {event.step: np.frombuffer(event.tensor_proto.tensor_content, np.float32)[0] for event in events}
    assert logged == pytest.approx({row["step"]: row["test_loss"] for row in finished.metrics()})


def test_the_plain_model_has_the_same_losses(finished, tiny, tmp_path):
    training.train("cifar10", out=tmp_path, checkpoint=False, max_steps=5, **tiny)
    assert losses(Run(tmp_path)) == pytest.approx(losses(finished)[:5], rel=1e-3)


@pytest.mark.slow
def test_an_impossible_budget_names_one_that_gives_the_same_losses(finished, tiny, tmp_path):
    with pytest.raises(UserError, match="--checkpoint 1KiB: No plan fits a step at batch 16") as refusal:
        training.train("cifar10", out=tmp_path, checkpoint="1KiB", **tiny)
    smallest = re.search(r"works is (\w+)", str(refusal.value))[1]
    training.train("cifar10", out=tmp_path, checkpoint=smallest, max_steps=3, **tiny)
    assert losses(Run(tmp_path)) == pytest.approx(losses(finished)[:3], rel=1e-3)
    assert keras.models.load_model(tmp_path / "model.keras").policy.batch_size == 16


def test_a_non_finite_loss_ends_the_run_and_leaves_the_folder_free(tiny, tmp_path):
    with pytest.raises(UserError, match=r"diverged at step \d: the loss is (nan|inf)\. .* lower --learning-rate"):
        training.train("cifar10", out=tmp_path, learning_rate=1e38, checkpoint=False, **tiny)
    Run(tmp_path).require_vacant()


@pytest.mark.slow
def test_running_out_of_memory(tiny_command, start_zoo, tmp_path):
    words = [*tiny_command, "--out", tmp_path, "--growth-rate", 64, "--batch-size", 6000, "--checkpoint", "false"]
    process = start_zoo(*words, TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB="48")
    lines = [line for line in process.communicate()[1].splitlines() if not line.startswith("Note:")]
    assert process.returncode == 1
    assert [line.split()[0] for line in lines] == ["A", "Training", "Learning", "error:"]
    assert "batch 100," in lines[1]
    assert lines[-1].startswith("error: Out of memory. Try --checkpoint memory")


@pytest.mark.slow
def test_the_largest_batch_is_at_most_the_training_set_and_is_kept_on_resuming(tiny, tmp_path, capsys):
    training.train("cifar10", out=tmp_path, max_steps=1, **tiny | {"batch_size": "max"})
    assert "Trying batch 100 in" in capsys.readouterr().err
    training.train("cifar10", out=tmp_path, resume=True, batch_size="max", checkpoint=False)
    assert "Searching" not in capsys.readouterr().err
    assert Run(tmp_path).config().resolved["batch_size"] == 100


@pytest.mark.slow
def test_the_default_model_is_densenet121(tiny):
    config = Config(settings_for("cifar10", {"data": tiny["data"], "checkpoint": False}))
    model = build_trainer.build(cifar.Trainer, config, ALONE).model
    assert (model.name, model.output_shape) == ("densenet121", (None, 10))


@pytest.mark.slow
def test_cifar100_in_bfloat16_under_xla(tiny_command, write_layout, tmp_path, capsys):
    data, out = write_layout(tmp_path, "cifar100", "python"), tmp_path / "run"
    flags = [f"--data={data}", f"--out={out}", "--precision=bfloat16", "--xla=on", "--learning-rate=0.1", "--epochs=10"]
    assert cli.main(["train", "cifar100", *tiny_command[2:], *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] < np.log(100) - 0.3  # guessing scores log(100)
    assert keras.config.dtype_policy().name == "float32"
    model = keras.models.load_model(out / "model.keras")
    assert model.output_shape == (None, 100)
    assert "bfloat16" in {layer.compute_dtype for layer in model.layers}


def test_python_callers_get_the_same_checks(tmp_path):
    with pytest.raises(UserError, match="no recipe 'mnist'"):
        training.train("mnist", out=tmp_path)
    with pytest.raises(UserError, match="no setting 'epoch'"):
        training.train("cifar10", out=tmp_path, data=tmp_path / "none", epoch=3)
