"""The helpers under tf.distribute, which needs a process of its own. tests/distributed has them under Horovod."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys, tensorflow as tf

halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
import numpy as np, zoo
from tests.distributed import own_fit
from tests.networks import assert_close, normal

scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
own_fit.record_one_process(sys.argv[1])
own_fit.check_all(sys.argv[1], scope)

# An optimizer that is not wrapped still has its gradients summed, and a replica without rows spoils no norm.
work = lambda: zoo.distribute.synchronize_norms(own_fit.with_norms()), own_fit.SGD, normal(4, 2, 2, 2)
assert_close(own_fit.trained(*work, scope), own_fit.trained(*work), 1e-4)
assert all(np.isfinite(weight).all() for weight in own_fit.trained(*work, scope, slice(3), batch_size=2))

with scope():
    model = own_fit.dense()
    model.compile("adam", "mse")
zoo.checkpoint(model, zoo.Budget("1GiB", 4))
"""


@pytest.mark.slow
def test_fit_on_two_replicas_is_right_without_the_users_help(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=Path(__file__).parents[2], check=True)
