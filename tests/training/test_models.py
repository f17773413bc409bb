import zipfile

import keras
import pytest
from keras import layers

from training.errors import UserError
from training.models import applications, create_model


def saved(path, *middle, loss="mse"):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), *middle, layers.Dense(2)])
    model.compile("sgd", loss)
    model.save(path)
    return str(path)


def test_a_zoo_name_with_options_and_a_precision():
    model = create_model("densenet_cifar", "bfloat16", depth=10, classes=3, checkpoint="speed")
    assert (model.output_shape, model.policy, model.compute_dtype) == ((None, 3), "speed", "bfloat16")
    assert keras.config.dtype_policy().name == "float32"


def test_a_keras_application_needs_no_download():
    model = create_model("MobileNet", input_shape=(32, 32, 3), classes=3, alpha=0.25, checkpoint=False)
    assert (model.input_shape, model.output_shape) == ((None, 32, 32, 3), (None, 3))
    assert "DenseNet121" in applications()
    assert "densenet121" not in applications()


def test_a_file_keeps_its_optimizer_and_precision_unless_told(tmp_path):
    path = saved(tmp_path / "model.keras")
    model = create_model(path, compiled=True)
    assert (type(model.optimizer).__name__, model.layers[0].compute_dtype) == ("SGD", "float32")
    model = create_model(path, "float16", checkpoint=True)
    assert (model.compiled, model.policy) == (False, True)
    assert model(keras.ops.ones((1, 4))).dtype == "float16"


def test_a_file_whose_loss_is_unknown_loads_with_a_note(tmp_path, capsys):
    def own_loss(targets, outputs):
        return outputs - targets

    assert not create_model(saved(tmp_path / "model.keras", loss=own_loss), compiled=True).compiled
    assert "taken as uncompiled" in capsys.readouterr().err


class Doubling(keras.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("layer", "message"), [(Doubling, "your own 'Doubling'"), (lambda: layers.Lambda(lambda x: 2 * x), "Lambda")]
)
def test_a_file_that_needs_code_is_refused(layer, message, tmp_path):
    with pytest.raises(UserError, match=message):
        create_model(saved(tmp_path / "model.keras", layer()))


def test_a_file_with_an_option_of_a_newer_keras_says_so(tmp_path):
    with zipfile.ZipFile(saved(tmp_path / "own.keras")) as source, zipfile.ZipFile(tmp_path / "new.keras", "w") as new:
        for name in source.namelist():
            content = source.read(name)
            new.writestr(name, content.replace(b'"use_bias"', b'"novelty"') if name == "config.json" else content)
    with pytest.raises(UserError, match="upgrade Keras"):
        create_model(str(tmp_path / "new.keras"))


def test_damaged_files(tmp_path):
    whole = saved(tmp_path / "whole.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "whole.keras").read_bytes()[:2000])
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(tmp_path / "hollow.keras", "w") as hollow:
        hollow.writestr("config.json", source.read("config.json"))
    for name in ("cut.keras", "hollow.keras"):
        with pytest.raises(UserError, match="is damaged"):
            create_model(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("densenet122", {}, "Did you mean densenet121 or DenseNet121"),
        ("mobilenetv2", {}, "Did you mean MobileNetV2"),
        ("missing.keras", {}, "There is no file missing.keras"),
        ("models/old.h5", {}, "not a .keras file"),
        ("VGG16", {"growth_rate": 4}, "--growth-rate does not apply"),
        ("VGG16", {"input_shape": (8, 8, 3)}, "at least 32x32"),
        ("model.keras", {"classes": 4}, "--classes does not apply"),
        ("densenet121", {"depth": 40}, "no option 'depth'"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(UserError, match=message):
        create_model(name, **options)
