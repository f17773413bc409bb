"""Models from files and from keras.applications, and what a run works out for them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import training
import zoo
from training import Run, UserError
from training.data.images import inspection, labelled
from training.data.images.contrast import Contrast
from training.data.reading import Reading
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.images import image_setup, networks
from training.settings import settings_for

X = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3)).astype(np.float32)


def small(*top, shape=(None, None, 3)):
    """A trained network of the user's own: its batch norm has moved."""
    norm = layers.BatchNormalization(moving_mean_initializer=keras.initializers.Constant(0.1), name="norm")
    body = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3), norm, layers.ReLU(), layers.MaxPooling2D()]
    return keras.Sequential([keras.Input(shape), *body, *top])


def scores(*top):
    return small(layers.GlobalAveragePooling2D(), *top)


@pytest.fixture
def saved(tmp_path):
    def save(model, **given):
        model.save(tmp_path / "own.keras")
        return settings_for("images", {"model": tmp_path / "own.keras", **given})

    return save


@pytest.fixture(scope="module")
def folder(write_classes, tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), {"a": 12, "b": 12})


@pytest.fixture
def resolve(folder):
    found = labelled.load(str(folder), Reading())
    shapes = inspection.inspect([item.path for item in found.train], Contrast())

    def model_and_resolved(settings):
        return image_setup.prepare(settings, found.drawn(0.2, None, 0, ""), shapes, {})[::2]

    return model_and_resolved


@pytest.mark.parametrize(
    "build",
    [
        lambda: scores(layers.Dense(3, "softmax")),
        lambda: scores(layers.Dense(3), layers.Softmax()),
        lambda: keras.Model(x := keras.Input((16, 16, 3)), scores(layers.Dense(3), layers.Activation("softmax"))(x)),
    ],
)
def test_a_files_top_gives_logits_and_is_replaced_only_for_other_classes(build, saved):
    settings = saved(own := build())
    np.testing.assert_allclose(keras.ops.softmax(networks.create(settings, (16, 16, 3), 3)(X)), own(X), atol=1e-6)
    other = networks.create(settings, (16, 16, 3), 5)
    assert other(X).shape == (2, 5)
    np.testing.assert_equal(other.get_weights()[:-2], own.get_weights()[:-2])


@pytest.mark.parametrize("build", [small, scores, lambda: scores(layers.Dense(3, "relu"))])
def test_a_file_that_ends_in_features_gets_a_head(build, saved):
    model = networks.create(saved(own := build()), (16, 16, 3), 3)
    assert model(X).shape == (2, 3)
    np.testing.assert_equal(model.get_weights()[:-2], own.get_weights())


@pytest.mark.parametrize("name", ["ResNet50", "DenseNet121", "MobileNetV2", "EfficientNetB0"])
def test_an_application_gets_its_own_preprocess_input(name):
    family = {"ResNet50": "resnet", "DenseNet121": "densenet", "MobileNetV2": "mobilenet_v2"}.get(name, "efficientnet")
    scale = networks.input_scale(settings_for("images", {"model": name}), small(), 3)
    expected = getattr(keras.applications, family).preprocess_input(X.copy())
    np.testing.assert_allclose(Preprocessing(**scale, shapes=[]).standardize(X), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "batch_size", "frozen"),
    [
        ({}, 16, False),
        ({"batch_size": 4}, 4, True),
        ({"image_size": "3000x4000"}, 1, True),
        ({"batch_size": 4, "freeze_norm": False}, 4, False),
    ],
)
def test_large_images_get_small_batches_and_those_get_frozen_norm(given, batch_size, frozen, saved, resolve, capsys):
    model, resolved = resolve(saved(scores(), **given))
    assert (resolved["batch_size"], model.get_layer("norm").trainable) == (batch_size, not frozen)
    assert ("Batch norm is frozen" in capsys.readouterr().err) == frozen


@pytest.mark.parametrize(
    ("size", "given", "rate"),
    [(0.02, {}, 2e-4), (0.2, {}, 2e-3), (0.2, {"batch_size": 2, "accumulate": 2}, 2e-4), (9, {}, 3e-3)],
)
def test_the_fine_tuning_rate_follows_the_size_of_the_weights(size, given, rate, saved, resolve):
    own = scores(layers.Dense(2))
    own.set_weights([np.full(weight.shape, size) for weight in own.weights])
    assert resolve(saved(own, **given))[1]["learning_rate"] == pytest.approx(rate)


@pytest.mark.parametrize(("epochs", "momentum"), [(10, 0.01 ** (1 / 10)), (100, 0.9)])
def test_a_short_run_forgets_the_statistics_that_it_starts_with(epochs, momentum, resolve):
    model, _ = resolve(
        settings_for("images", {"model": "densenet_cifar", "depth": 10, "epochs": epochs, "image_size": 8})
    )
    norms = zoo.blocks.batch_norms(model)
    model(X[:, :8, :8] * 0, training=True)  # all variances are 0, and an epoch has two batches
    np.testing.assert_allclose(np.concatenate([each.moving_variance for each in norms]), momentum, rtol=1e-4)


def test_untrained_norm_is_not_frozen(saved, resolve):
    (own := scores()).get_layer("norm").moving_mean.assign(np.zeros(4))
    assert not resolve(saved(own, batch_size=1))[1]["freeze_norm"]


def test_a_file_sets_the_size_and_the_channels(saved, resolve):
    gray = small(layers.Flatten(), shape=(10, 12, 1))
    model, resolved = resolve(saved(gray))
    assert resolved["shapes"] == [[10, 12]]
    preprocessing = Preprocessing.of(resolved)
    assert model(preprocessing.standardize(preprocessing.fit(X))).shape == (2, 2)
    with pytest.raises(UserError, match="takes images of 10×12 only"):
        resolve(saved(gray, image_size=32))


def test_files_that_do_not_fit_are_explained(saved, resolve):
    with pytest.raises(UserError, match="2×2 is too small"):
        resolve(saved(scores(), image_size=2))
    with pytest.raises(UserError, match="from one batch of gray or RGB images"):
        resolve(saved(keras.Sequential([keras.Input((5,)), layers.Dense(2)])))


def test_a_tiled_run_equals_a_whole_one_and_can_be_served_and_trained_further(saved, folder, resolve, tmp_path):
    given = {"model": saved(scores()).model, "data": folder, "image_size": "35x41", "batch_size": 2, "max_steps": 3}
    whole, tiled = Run(tmp_path / "whole"), Run(tmp_path / "tiled")
    training.train("images", out=whole.folder, mean=[9], **given)
    last = training.train("images", out=tiled.folder, mean=[9], tile=16, **given)
    assert [row["loss"] for row in tiled.steps()] == pytest.approx([row["loss"] for row in whole.steps()], rel=1e-4)
    assert training.evaluate(tiled.folder)["val_loss"] == pytest.approx(last["val_loss"], rel=1e-4)
    exported = tf.saved_model.load(training.export(tiled.folder))
    served = exported.serve(np.asarray(Image.open(folder / "a/0.png"))[None])
    predicted = training.predict(tiled.folder, folder / "a/0.png")[0]
    assert served["probabilities"].numpy().max() == pytest.approx(predicted["probability"], rel=1e-5)

    model, resolved = resolve(settings_for("images", {"model": tiled.model_path}))
    assert resolved["mean"] == [9]
    np.testing.assert_allclose(model.get_layer("norm").moving_mean, 0.1)


@pytest.mark.slow
def test_an_application_trains_from_a_weights_file(folder, tmp_path):
    source = keras.applications.MobileNet(weights=None, input_shape=(32, 32, 3))
    source.save_weights(tmp_path / "a.weights.h5")
    given = {"model": "MobileNet", "weights": tmp_path / "a.weights.h5", "image_size": 32, "precision": "float16"}
    training.train("images", data=folder, out=tmp_path / "run", max_steps=1, **given)
    trained = keras.models.load_model(tmp_path / "run/model.keras")
    assert (trained.output_shape, trained.output.dtype) == ((None, 2), "float32")
    np.testing.assert_allclose(trained.get_weights()[0], source.get_weights()[0], atol=1e-3)


@pytest.mark.parametrize(("count", "sources", "scale"), [(2, [0, 1], 1.5), (5, [0, 1, 2, 0, 1], 0.6), (1, None, 1)])
def test_a_pretrained_stem_is_adapted_as_timm_does_it(count, sources, scale, tmp_path):
    given = {"model": "densenet_cifar", "depth": 10}
    rgb = networks.create(settings_for("images", given), (8, 8, 3), 2)
    rgb.save_weights(tmp_path / "rgb.weights.h5")
    settings = settings_for("images", {**given, "weights": tmp_path / "rgb.weights.h5"})
    model = networks.create(settings, (8, 8, count), 2)
    (kernel, *rest), (adapted, *others) = rgb.get_weights(), model.get_weights()
    expected = kernel[:, :, sources] * scale if sources else kernel.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(adapted, expected, rtol=1e-6)
    np.testing.assert_equal(others, rest)
    assert len(networks.input_scale(settings, model, count)["mean"]) == 1
