"""Weights from `keras.applications`, which is also the reference for DenseNet-121's outputs."""

import keras
import numpy as np
import pytest
from keras.src.legacy.saving import legacy_h5_format

import zoo
from tests.networks import assert_close, normal

X = normal(2, 224, 224, 3)[:1]


@pytest.fixture(scope="module")
def theirs():
    model, random = keras.applications.DenseNet121(weights=None), np.random.default_rng(0)
    model.set_weights([w + 0.1 * random.random(w.shape) if w.ndim == 1 else w for w in model.get_weights()])
    return model


@pytest.fixture(scope="module")
def legacy_file(theirs, tmp_path_factory):
    """In the format of the files that Keras downloads."""
    import h5py

    path = tmp_path_factory.mktemp("weights") / "densenet121.h5"
    with h5py.File(path, "w") as file:
        legacy_h5_format.save_weights_to_hdf5_group(file, theirs)
    return path


@pytest.mark.tensorflow
def test_copied_weights_give_kerass_outputs(theirs):
    model = zoo.densenet121()
    assert [w.path.split("/")[-2:] for w in model.weights] == [w.path.split("/")[-2:] for w in theirs.weights]
    model.set_weights(theirs.get_weights())
    assert_close(model(X), theirs(X), 1e-4)


def test_a_weights_file_of_kerass(theirs, tmp_path):
    theirs.save_weights(tmp_path / "keras.weights.h5")
    assert_close(zoo.densenet121(weights=tmp_path / "keras.weights.h5").get_weights(), theirs.get_weights(), 0)


def test_imagenet_with_a_new_head_and_one_channel(theirs, legacy_file, monkeypatch):
    monkeypatch.setattr("keras.src.utils.file_utils.get_file", lambda *_, **__: str(legacy_file))
    model = zoo.densenet121(weights="imagenet", input_shape=(224, 224, 1), classes=4)
    features = [keras.Model(each.input, each.get_layer("avg_pool").output) for each in (model, theirs)]
    assert_close(features[0](X[..., :1]), features[1](X[..., :1].repeat(3, axis=-1)), 1e-4)


def test_our_own_file_and_files_that_do_not_fit(tmp_path):
    path, model = tmp_path / "ours.weights.h5", zoo.densenet_cifar(10)
    model.save_weights(path)
    assert_close(zoo.densenet_cifar(10, weights=path).get_weights(), model.get_weights(), 0)
    with pytest.raises(ValueError, match="does not fit densenet_cifar"):
        zoo.densenet_cifar(16, weights=path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="is damaged"):
        zoo.densenet_cifar(10, weights=path)
