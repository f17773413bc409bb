"""What the JAX backend saves, TensorFlow's loads. `tests/released` has the other direction."""

import os
import subprocess

import keras
import numpy as np
import pytest

import zoo
from benchmarks.gpu import plans
from tests.networks import assert_close, assert_same

pytestmark = pytest.mark.gpu_compiler  # since it needs the environment of `make jax`

SAVE = """
import keras, numpy as np, zoo
model = zoo.stream(zoo.unet(input_shape=(None, None, 3), classes=2, filters=4, depth=1, checkpoint="memory"), 16)
model.compile("adam", "mse")
x = np.random.default_rng(0).random((2, 48, 48, 3), "float32")
model.fit(x, x[..., :2], verbose=0)
model.save("model.keras")
model.save_weights("model.weights.h5")
np.savez("values", x=x, y=model.predict(x, verbose=0))
"""


def test_a_model_with_its_policy_and_its_weights_alone(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    subprocess.run([plans.jax_python(), "-c", SAVE], cwd=tmp_path, env=environment, check=True)
    model, values = keras.models.load_model(tmp_path / "model.keras"), np.load(tmp_path / "values.npz")
    assert (model.policy, model.tiling.tile, int(model.optimizer.iterations)) == ("memory", 16, 1)
    assert_close(model(values["x"]), values["y"])
    assert_same(model, values["x"])
    new = zoo.unet(input_shape=(None, None, 3), classes=2, filters=4, depth=1)
    new.load_weights(tmp_path / "model.weights.h5")
    assert_close(new(values["x"]), values["y"])
