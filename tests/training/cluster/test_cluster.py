"""What can be checked of distribution in one process. tests/distributed has the real jobs."""

import keras
import pytest

import zoo
from tests.networks import assert_close, chain, normal, precision
from training import cli
from training.cluster import ALONE, capacity


@pytest.mark.parametrize(
    ("environment", "words", "message"),
    [
        ({"HOROVOD_SIZE": "2"}, [], "Add --distribute horovod"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, ["--distribute", "mirrored"], "mpirun started several copies"),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "4"}, [], "srun or mpirun started several copies"),
        ({"PMIX_RANK": "3"}, [], "Add --distribute horovod"),
        ({"PMIX_RANK": "3", "TF_CONFIG": "{}"}, ["--distribute", "multiworker"], "needs TF_CONFIG"),
        ({"TF_CONFIG": "{}"}, ["--distribute", "multiworker"], "needs TF_CONFIG"),
        ({"ZOO_CPU_REPLICAS": "two"}, ["--distribute", "mirrored"], "whole number"),
        ({}, ["--distribute", "mirrored", "--sync-norm", "--xla", "on"], "cannot be compiled"),
    ],
)
def test_a_wrong_launch_is_refused_before_anything_is_written(
    environment, words, message, monkeypatch, tmp_path, capsys
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["train", "cifar10", "--data", str(tmp_path / "none"), "--out", str(tmp_path / "run"), *words]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_batch_is_lowered_until_the_clusters_step_leaves_a_margin():
    assert capacity.largest_together(ALONE, 100, 1000, lambda size: 12 * size) == (78, 936)


def test_loss_scaling_survives_checkpoint_and_reloading(tmp_path):
    with precision("mixed_float16"):
        plain = chain(4, 8)
        plain.compile("adam", "mse")
        assert isinstance(zoo.distribute.DistributedOptimizer("adam"), keras.optimizers.LossScaleOptimizer)
    model = zoo.checkpoint(plain)
    model.train_on_batch(normal(4, 8), normal(4, 8))
    model.optimizer.dynamic_scale.assign(512)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert float(loaded.optimizer.dynamic_scale) == 512
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)
