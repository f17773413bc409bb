"""What can be checked of distribution in one process. tests/distributed has the real jobs."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.networks import assert_close, chain, normal, precision
from training import cli
from training.cluster import ALONE, capacity
from training.data.batches import Share, grouped


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3))
def test_processes_take_equal_steps_and_count_each_example_once(groups, processes, local, each):
    replicas, order = processes * local, np.arange(len(groups))
    shares = [Share(rank * local, local, replicas) for rank in range(processes)]
    batches = [grouped(order, np.array(groups), each * replicas, share) for share in shares]
    assert len({tuple(len(chosen) for chosen, _ in own) for own in batches}) == 1
    assert sorted(index for own in batches for chosen, new in own for index in chosen[:new]) == list(order)


@pytest.mark.parametrize(
    ("environment", "words", "message"),
    [
        ({"HOROVOD_SIZE": "2"}, [], "Add --distribute horovod"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, ["--distribute", "mirrored"], "mpirun started several copies"),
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
    assert capacity.confirmed(ALONE, 100, 1000, lambda size: 12 * size) == (80, 960)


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
