"""What needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run(script):
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_import_changes_nothing_and_two_replicas_equal_one_process():
    run("""
import os, random, warnings
import keras, numpy as np, tensorflow as tf

def state():
    return dict(os.environ), random.getstate(), str(np.random.get_state()), keras.config.dtype_policy().name

before = state()
import zoo
assert state() == before
# This raises once TensorFlow's runtime has started.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
from tests.networks import assert_close, mlp, normal

def trained(strategy, policy, build, x, y, loss="mse"):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        plain = build()
        plain.compile(keras.optimizers.SGD(0.1), loss)
    model = zoo.checkpoint(plain, policy)  # outside the scope
    assert model.distribute_strategy is strategy
    model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()

one, two = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
work = lambda: mlp(3, 8), normal(16, 8), normal(16, 8, seed=1)
assert_close(trained(two, True, *work), trained(one, False, *work))
work = lambda: zoo.densenet_cifar(10, 4, input_shape=(8, 8, 3), dropout=0.2), normal(16, 8, 8, 3), normal(16, 10)
assert_close(trained(two, True, *work), trained(two, False, *work))

norm = lambda: keras.layers.BatchNormalization(synchronized=True, name="norm")
whole = lambda: keras.Sequential([keras.Input((12, 12, 1)), keras.layers.Conv2D(2, 3, use_bias=False), norm()])
images = normal(16, 12, 12, 1) + np.arange(16).reshape(16, 1, 1, 1) % 8, normal(16, 10, 10, 2)
assert_close(trained(two, False, lambda: zoo.stream(whole(), 4, "norm"), *images), trained(one, False, whole, *images))

from benchmarks.stock import language_model
warnings.simplefilter("error", zoo.KeptLayerWarning)
tokens = np.random.default_rng(0).integers(0, 5000, (9, 300))  # the last batch leaves one replica nothing
entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
work = lambda: language_model(300, 5000, 1, 8, 2), tokens, tokens, entropy
assert_close(trained(two, "memory", *work), trained(two, False, *work))
""")
