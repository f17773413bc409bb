"""What every image classifier promises."""

import math

import keras
import numpy as np
import pytest

import zoo
from tests.networks import POLICIES, assert_close, assert_same, normal, precision

FAMILIES = ["densenet_cifar", "resnet50", pytest.param("densenet121", marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_size_and_channels_in_mixed_precision(name, tmp_path):
    small = {"depth": 10} if name == "densenet_cifar" else {}
    with precision("mixed_bfloat16"):
        model = zoo.create(name, input_shape=(None, None, 5), classes=3, checkpoint=True, **small)
    x = normal(2, 33, 40, 5)
    y = model(x)
    assert (y.dtype, y.shape) == ("float32", (2, 3))
    np.testing.assert_allclose(np.sum(y, axis=1), 1, rtol=1e-5)
    model.save(tmp_path / "model.keras")
    assert_close(keras.models.load_model(tmp_path / "model.keras")(x), y)


@pytest.mark.parametrize(
    ("pooling", "shape"), [(None, (None, None, None, 27)), ("avg", (None, 27)), ("max", (None, 27))]
)
def test_features(pooling, shape):
    with precision("mixed_float16"):
        model = zoo.densenet_cifar(10, include_top=False, pooling=pooling)
    assert (model.output.dtype, model.output_shape) == ("float32", shape)


@pytest.mark.parametrize(
    ("name", "count"), [("resnet34", 21_797_672), ("resnet101", 44_549_160), ("resnet152", 60_192_808)]
)
def test_published_parameter_counts(name, count):
    assert sum(math.prod(weight.shape) for weight in zoo.create(name).trainable_weights) == count


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("densnet121", {}, "Did you mean 'densenet121'"),
        ("resnet50", {"clases": 3}, "no option 'clases'. Did you mean 'classes'"),
        ("resnet50", {"checkpoint": "sped"}, "Did you mean 'speed'"),
        ("densenet121", {"input_shape": (16, 16, 3)}, "at least 29×29"),
        ("densenet121", {"input_shape": (32, 32)}, "height, width, channels"),
        ("resnet18", {"pyramid": True}, "needs include_top=False"),
        ("unet", {"norm": "layer"}, "norm must be one of"),
        ("unet", {"input_shape": (8, 1)}, "two or three sides"),
        ("densenet_cifar", {"depth": 41}, r"6n \+ 4"),
        ("densenet_cifar", {"depth": 10, "pooling": "mean"}, "pooling must be"),
        ("densenet_cifar", {"depth": 10, "classes": 0}, "classes must be"),
        ("densenet_cifar", {"dropout": 1}, "dropout must be"),
        ("densenet_cifar", {"depth": 10, "weights": "imagenet"}, "no ImageNet weights"),
        ("densenet_cifar", {"depth": 10, "weights": "missing.weights.h5"}, "does not exist"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.create(name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [*POLICIES, ["conv2_block3_out", "conv4_block1_out"]], ids=str)
def test_resnet_under_every_policy(policy):
    assert_same(zoo.resnet50(input_shape=(64, 64, 3), checkpoint=policy), normal(4, 64, 64, 3), "eager")


@pytest.mark.parametrize(
    ("name", "options", "sides"),
    [
        pytest.param("resnet18", {}, {"P2": 16, "P3": 8, "P4": 4, "P5": 2}, marks=pytest.mark.slow),
        ("densenet_cifar", {"depth": 10}, {"P0": 64, "P1": 32, "P2": 16}),
    ],
)
def test_a_pyramid_under_every_policy_and_in_tiles(name, options, sides):
    plain, x = zoo.create(name, include_top=False, pyramid=True, **options), normal(2, 64, 64, 3)
    assert {level: y.shape[1] for level, y in plain(x).items()} == sides
    for policy in POLICIES:
        assert_same(zoo.checkpoint(plain, policy), x, reference=plain)
    assert_same(zoo.stream(zoo.blocks.freeze_norms(plain), 48), x[:1], reference=plain)
