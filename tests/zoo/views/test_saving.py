"""Files do not depend on the policy, and a saved model keeps its own."""

import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest

import zoo
from tests.backends import tf
from tests.networks import POLICIES, assert_close, mlp, normal, residual

X, Y = normal(8, 8, 8, 3), normal(8, 4)


def contents(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[()].tobytes() if hasattr(item, "shape") else None}))
    return found


@pytest.mark.parametrize("build", [residual, lambda: mlp(3, 8), lambda: zoo.densenet_cifar(10)])
def test_a_weights_file_is_the_same_under_every_policy(build, tmp_path):
    plain = build()
    plain.save_weights(tmp_path / "plain.weights.h5")
    for policy in POLICIES:
        zoo.checkpoint(plain, policy).save_weights(tmp_path / "policy.weights.h5")
        assert contents(tmp_path / "policy.weights.h5") == contents(tmp_path / "plain.weights.h5")


def test_a_nested_checkpointed_model_has_the_plain_ones_file(tmp_path):
    backbone = residual()
    for name, inner in (("plain", backbone), ("policy", zoo.checkpoint(backbone))):
        outer = keras.Sequential([keras.Input((8, 8, 3)), inner])
        outer.save_weights(tmp_path / f"{name}.weights.h5")
    assert contents(tmp_path / "policy.weights.h5") == contents(tmp_path / "plain.weights.h5")
    outer.save(tmp_path / "outer.keras")
    assert keras.models.load_model(tmp_path / "outer.keras").layers[0].policy is True


@pytest.mark.parametrize("policy", [*POLICIES, ("block0_out",), zoo.Budget("1GiB", 4)], ids=str)
def test_the_policy_is_saved(policy, tmp_path):
    model = zoo.checkpoint(residual(2), policy)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert (loaded.policy, loaded.plan) == (policy, model.plan)
    assert_close(loaded(X), model(X))


def test_a_sequential_model_stays_one(tmp_path):
    zoo.checkpoint(mlp(3, 8)).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert isinstance(loaded, keras.Sequential)
    with pytest.raises(TypeError, match="fixed"):
        loaded.add(keras.layers.Dense(1))


def test_training_goes_on_in_a_new_process(tmp_path):
    model = zoo.densenet_cifar(10, input_shape=(8, 8, 3), classes=4, checkpoint=True)
    model.compile("adam", "mse")
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", X, Y)
    script = """
import keras, numpy as np, zoo
model = keras.models.load_model("model.keras")
assert model.policy is True
model.train_on_batch(*np.load("data.npz").values())
np.savez("weights.npz", *model.get_weights())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model.train_on_batch(X, Y)
    assert_close(list(np.load(tmp_path / "weights.npz").values()), model.get_weights())


@pytest.mark.tensorflow
def test_export_gives_a_plain_graph(tmp_path):
    model = zoo.densenet_cifar(10, input_shape=(8, 8, 3), checkpoint="memory")
    model.export(tmp_path, verbose=False)
    assert b"XlaOptimizationBarrier" not in (tmp_path / "saved_model.pb").read_bytes()
    exported = tf.saved_model.load(str(tmp_path))
    assert_close(exported.serve(X), model(X))
