"""The public helpers in a user's own `fit`, and `zoo max-batch`, on real Horovod."""

import json
import re

import keras
import numpy as np
import pytest

import training
from tests.distributed import own_fit
from tests.networks import assert_close, mlp, normal, residual

pytestmark = [pytest.mark.distributed, pytest.mark.timeout(900)]

MANUAL = """
import numpy, tensorflow as tf
from tests.manual import run_examples

examples = tf.data.Dataset.from_tensor_slices((numpy.random.rand(8, 32, 32, 3).astype("float32"), range(8)))
shrunk = {"resnet50(checkpoint": "densenet_cifar(10, checkpoint", "steps_per_epoch=100": "steps_per_epoch=2"}
model = run_examples("docs/scaling.md", shrunk, examples=examples)["model"]
print("SUM", sum(weight.sum() for weight in model.get_weights()))
"""
FIT = """
import sys, keras, pytest, zoo
from tests.networks import normal, precision, residual
from zoo.distribute import Broadcast, DistributedOptimizer, synchronize_norms

with pytest.raises(RuntimeError, match="init"):
    DistributedOptimizer("sgd")
rank = zoo.distribute.init().rank()
x, y = normal(8, 8, 8, 3)[rank::2], normal(8, 4, seed=1)[rank::2]
keras.utils.set_random_seed(rank)
model = zoo.checkpoint(synchronize_norms(residual(1, dropout=0)))
model.compile(DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.1)), "mse")
history = model.fit(x, y, batch_size=2, epochs=2, shuffle=False, verbose=0, callbacks=[Broadcast()]).history
model.save(f"{sys.argv[1]}/{rank}.keras")
print("LOSS", history["loss"][-1])

with precision("mixed_float16"):
    half = residual(1)
for subject, optimizer, options, cause in [
    (residual(1), "sgd", {}, "would drift apart"),
    (residual(1), DistributedOptimizer("sgd"), {"jit_compile": True}, "jit_compile=False"),
    (half, DistributedOptimizer("sgd"), {}, "outside the LossScaleOptimizer"),
]:
    subject.compile(optimizer, "mse", **options)
    with pytest.raises(ValueError, match=cause):
        subject.fit(x, y, verbose=0, callbacks=[Broadcast()])
"""
WITHOUT_HELP = """
import sys, zoo
from tests.distributed import own_fit

rank = zoo.distribute.init().rank()
own_fit.check_all(sys.argv[1], rank=rank)
own_fit.check_a_loop_of_ones_own()
own_fit.check_broadcast(rank)
print("CHECKED")
"""
UNDER_GLOBAL_POLICY = """
import json, sys, keras, training

keras.config.set_dtype_policy("mixed_float16")
training.train("cifar10", distribute="horovod", out=sys.argv[1], **json.loads(sys.argv[2]))
"""


def test_the_manuals_example_runs(launch, tmp_path):
    (tmp_path / "example.py").write_text(MANUAL)
    assert len(set(re.findall(r"SUM (\S+)", printed := launch("horovod", tmp_path / "example.py")))) == 1
    assert printed.count("SUM") == 2


def test_fit_equals_one_process_and_mistakes_are_named(launch, tmp_path):
    (tmp_path / "fit.py").write_text(FIT)
    printed = launch("horovod", tmp_path / "fit.py", tmp_path)
    keras.utils.set_random_seed(0)
    model = residual(1, dropout=0)
    model.compile(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.1), "mse")
    history = model.fit(normal(8, 8, 8, 3), normal(8, 4, seed=1), batch_size=4, epochs=2, shuffle=False, verbose=0)
    for rank in (0, 1):
        loaded = keras.models.load_model(tmp_path / f"{rank}.keras")
        assert type(loaded.optimizer) is keras.optimizers.SGD
        assert_close(loaded.get_weights(), model.get_weights())
        assert_close(loaded.optimizer.variables, model.optimizer.variables)
    losses = list(map(float, re.findall(r"LOSS (\S+)", printed)))
    assert losses == pytest.approx([history.history["loss"][-1]] * 2, rel=1e-4)


def test_fit_is_right_without_the_users_help(launch, tmp_path):
    own_fit.record_one_process(tmp_path)
    (tmp_path / "fit.py").write_text(WITHOUT_HELP)
    assert launch("horovod", tmp_path / "fit.py", tmp_path).count("CHECKED") == 2


def test_ranks_average_under_a_global_float16_policy(tiny, launch, tmp_path):
    settings = {**tiny, "dropout": 0.0, "checkpoint": False, "sync_norm": True, "max_steps": 2}
    (tmp_path / "train.py").write_text(UNDER_GLOBAL_POLICY)
    launch("horovod", tmp_path / "train.py", tmp_path / "two", json.dumps(settings))
    training.train("cifar10", out=tmp_path / "one", **settings)
    two, one = (np.load(tmp_path / name / "snapshot.npz") for name in ("two", "one"))
    names = [name for name in one if name != "progress"]  # the weights, the learning rate and the momenta
    assert list(two) == list(one)
    assert_close([two[name] for name in names], [one[name] for name in names], 1e-2)


def test_max_batch_finds_the_global_batch(launch, tmp_path):
    mlp(2).save(tmp_path / "model.keras")
    words = ["-m", "training", "max-batch", tmp_path / "model.keras", "--memory", "96MiB", "--json"]
    printed = launch("horovod", *words, HOROVOD_FUSION_THRESHOLD=str(2**20))
    report = json.loads("".join(re.findall(r"\[0\]<stdout>:(.*)", printed)))
    assert (report["ranks"], report["confirmed"]) == (2, True)
    assert f"Trying batch {report['batch_size']:,} on all 2" in printed
    assert 0.6 < report["peak_bytes"] / report["memory_bytes"] < 1
    # The ranks begin with the batch that each ran alone, and the result is more than one of them could hold.
    first = int(re.search(r"Trying batch ([\d,]+) on all 2", printed)[1].replace(",", ""))
    assert first / 2 < report["batch_size"] <= first
