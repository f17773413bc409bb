"""What each process of a job does: worker.py MODE FOLDER. Starting a job is slow, so one does many things.

It trains the runs in FOLDER/jobs.json, from a directory of its own, as if no file system were shared.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import training
import zoo
from tests.distributed.steps import dense_steps
from training.cluster import launch
from training.loop import snapshot
from training.recipes.common.trainer import Update
from zoo.backend import replicas
from zoo.memory import StepSpec

mode, folder = sys.argv[1], Path(sys.argv[2])
cluster = launch.join(mode)
(home := folder / f"rank{cluster.share.first}").mkdir()
os.chdir(home)
seen = {}


def small_update(policy, optimizer):
    """A model with dropout, and an update that reports its output."""
    keras.utils.set_random_seed(0)
    with cluster.scope():
        stack = [keras.layers.Dense(64), keras.layers.Dropout(0.5), keras.layers.Dense(64, "tanh", name="hidden")]
        model = zoo.checkpoint(keras.Sequential([keras.Input((4,)), *stack, keras.layers.Dense(1)]), policy)
        optimizer = optimizer()

        def metrics(_, outputs):
            own = tf.one_hot(replicas.index(), 2) * tf.reduce_mean(outputs)
            return {"first": own[0], "second": own[1]}

        spec = StepSpec(optimizer=optimizer, loss=lambda _, outputs: outputs, metrics=metrics, xla=True)
        return model, optimizer, Update(model, spec, cluster)


def dropout():
    for policy in (False, ["hidden"]):
        model, _, update = small_update(policy, keras.optimizers.SGD)
        steps = [cluster.gather(update([[np.ones((cluster.share.local, 4), "float32")]], 0.1)) for _ in range(2)]
        outputs = [[sum(own[name] for own in step) for name in ("first", "second")] for step in steps]
        seen[f"dropout {bool(policy)}"] = {"outputs": outputs, "kernel": model.get_weights()[0].tolist()}


def overflow():
    model, optimizer, update = small_update(False, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    seen["overflow"] = []
    for second in (np.inf, 1):
        before = model.get_weights()[0]
        update([[np.float32([[1] * 4, [second] * 4])[cluster.share.rows(2)]]], 0.1)
        moved = [bool((copy != before).any()) for copy in cluster.copies(model.weights[0])]
        scales = [float(copy) for copy in cluster.copies(optimizer.dynamic_scale)]
        seen["overflow"].append(
            [np.concatenate(each).tolist() for each in zip(*cluster.gather((moved, scales)), strict=True)]
        )


@contextlib.contextmanager
def without_allreduce():
    """The control. The check at each snapshot must notice, and is then overruled."""
    check = snapshot.require_agreement

    def noting(*arguments):
        try:
            check(*arguments)
        except training.UserError as error:
            seen["drift"] = str(error)

    with (
        mock.patch.object(replicas, "combined", lambda own, _: own),
        mock.patch.object(snapshot, "require_agreement", noting),
    ):
        yield


dropout()
overflow()
seen["float64"] = dense_steps(cluster, True)
for job in json.loads((folder / "jobs.json").read_text()):
    with without_allreduce() if job["out"] == "control" else contextlib.nullcontext():
        training.train(distribute=mode, **job)
if cluster.is_chief:
    (folder / "seen.json").write_text(json.dumps(seen))
