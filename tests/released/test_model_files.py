"""Model files of the released commits load to the outputs and gradients that they had then.

TensorFlow wrote them, so on JAX they also show that files move between the backends.
"""

import functools
import lzma
import re
import zipfile

import keras
import numpy as np
import pytest

import zoo
from tests.backends import ON_JAX
from tests.released import cases
from tests.released.cases import CASES

WHOLE = [name for name, case in CASES.items() if case.has_config]
REGISTERED = {
    *("Conv", "UpConv", "MaxPooling2D", "Dense", "BatchNorm", "LayerNormalization", "InstanceNorm"),
    *("ReflectionPadding", "CropLike", "DenseBlock", "Attention", "FeedForward", "TransformerBlock"),
    *("PositionEmbedding", "Recompute", "Checkpointed", "CycleGAN", "Transform", "Bias"),
}
TOLERANCE = 1e-4

reads_configs = pytest.mark.skipif(not cases.KERAS_READS_CONFIGS, reason="a newer Keras wrote the files")
pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")  # a new model's has no state


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """From the name of a stored file to the path of an unpacked copy."""
    folder = tmp_path_factory.mktemp("released")

    @functools.cache
    def unpacked(name):
        (folder / name).write_bytes(lzma.decompress((cases.MODEL_FILES / f"{name}.xz").read_bytes()))
        return folder / name

    return unpacked


def recording(name):
    with np.load(cases.MODEL_FILES / f"{name}.npz") as recorded:
        return cases.inputs_of(CASES[name], recorded), dict(recorded)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(), strict=True)


def assert_outputs(model, name):
    inputs, recorded = recording(name)
    expected = [value for key, value in recorded.items() if key.startswith("output")]
    for actual, wanted in zip(cases.outputs(model, inputs), expected, strict=True):
        assert_close(actual, wanted)
    if "scores" in recorded:  # calling a CycleGAN runs only its generators
        assert_close(cases.scores(model, inputs), recorded["scores"])


def assert_gradients(model, name, traced):
    inputs, recorded = recording(name)
    gradients = cases.gradients(model, inputs, traced)
    assert_close(np.concatenate([each.ravel() for each in gradients]), recorded["gradients"])


@reads_configs
@pytest.mark.parametrize("name", WHOLE)
def test_a_model_file_loads_with_its_policy(name, stored):
    case, model = CASES[name], keras.models.load_model(stored(f"{name}.keras"))
    assert_outputs(model, name)
    if case.tiling:
        assert (model.tiling.tile, model.tiling.until) == case.tiling
    if isinstance(case.policy, zoo.Budget):  # each is too small for the plain model
        assert model.policy == zoo.Budget(case.policy.memory, case.policy.batch_size)
        assert model.plan.peak_bytes <= case.policy.memory
    else:
        assert getattr(model, "policy", False) == case.policy
    if case.has_gradients and not ON_JAX:
        assert_gradients(model, name, traced=True)


@pytest.mark.parametrize("name", CASES)
def test_a_weights_file_loads_into_a_new_model(name, stored):
    model = CASES[name].build()
    model.load_weights(stored(f"{name}.weights.h5"))
    assert_outputs(model, name)
    if CASES[name].has_gradients and not ON_JAX:
        assert_gradients(model, name, traced=False)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("densenet", "memory"),
        ("resnet50", True),
        ("bert", "speed"),
        ("cyclegan", True),
        ("policy_true", False),
        ("policy_memory", False),
        ("policy_budget", "memory"),
        ("subclassed", False),
        ("streamed", False),
        ("streamed_live", False),
        ("language_memory", False),
    ],
)
def test_a_weights_file_loads_under_another_policy(name, policy, stored):
    model = zoo.checkpoint(CASES[name].plain(), policy)
    model.load_weights(stored(f"{name}.weights.h5"))
    assert_outputs(model, name)


@pytest.mark.parametrize("name", ["densenet", "bert", "cyclegan", "policy_true"])
def test_the_weights_in_a_model_file_load_into_a_new_model(name, stored):
    """This also works on a Keras that is too old for the file's config."""
    model = CASES[name].plain()
    model.load_weights(stored(f"{name}.keras"))
    assert_outputs(model, name)


@reads_configs
def test_a_checkpointed_model_keeps_its_optimizer(stored):
    model = keras.models.load_model(stored("policy_true.keras"))
    assert (model.loss, type(model.optimizer), int(model.optimizer.iterations)) == ("mse", keras.optimizers.Adam, 1)


@reads_configs
def test_a_cyclegan_keeps_its_settings_and_optimizer(stored):
    gan = keras.models.load_model(stored("cyclegan.keras"))
    assert (gan.lambda_cycle, gan.lambda_identity, gan.pool_size) == (7, 0.25, 3)
    assert (gan.is_scheduled, int(gan.optimizer.iterations)) == (True, 1)


def test_the_files_hold_every_class_that_was_registered(stored):
    found = set()
    for name in WHOLE:
        with zipfile.ZipFile(stored(f"{name}.keras")) as archive:
            found |= set(re.findall(r'"zoo>(\w+)"', archive.read("config.json").decode()))
    assert found == REGISTERED
    assert [name for name in found if keras.saving.get_registered_object(f"zoo>{name}") is None] == []
