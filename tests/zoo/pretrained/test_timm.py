"""ResNet weights in timm's layout."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import zoo
from tests.networks import assert_close, normal
from zoo.models.resnet import _resnet

DEPTHS = (1, 1)  # a ResNet of two blocks has every kind of tensor


def tiny(**options):
    return _resnet("resnet50", DEPTHS, {"input_shape": (None, None, 3), "classes": 5, **options})


@pytest.fixture
def tensors():
    shapes = {"conv1.weight": (64, 3, 7, 7), "fc.weight": (5, 512), "fc.bias": (5,)}
    norms = {"bn1": 64}
    for stage, (inputs, width) in enumerate([(64, 64), (256, 128)], 1):
        block = f"layer{stage}.0"
        shapes[f"{block}.downsample.0.weight"], norms[f"{block}.downsample.1"] = (4 * width, inputs, 1, 1), 4 * width
        for number, shape in enumerate([(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)], 1):
            shapes[f"{block}.conv{number}.weight"], norms[f"{block}.bn{number}"] = shape, shape[0]
    parts = ("weight", "bias", "running_mean", "running_var")
    shapes |= {f"{norm}.{part}": (size,) for norm, size in norms.items() for part in parts}
    found = {
        name: 0.05 * normal(*shape, seed=seed) + (len(shape) == 1) for seed, (name, shape) in enumerate(shapes.items())
    }
    return {**found, "bn1.num_batches_tracked": np.array(7)}


def saved(folder, tensors, **config):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet50", **config}), encoding="utf-8-sig")
    return folder


def test_a_local_folder_with_its_own_preprocessing(tensors, tmp_path):
    folder = saved(tmp_path, tensors, pretrained_cfg={"mean": [0.5] * 3, "std": [0.5] * 3, "input_size": [3, 40, 40]})
    model = tiny(weights=folder)
    assert model.get_layer("conv3_block1_2_conv").kernel[0, 1, 2, 3] == tensors["layer2.0.conv2.weight"][3, 2, 0, 1]
    assert_close(model.get_layer("conv2_block1_0_bn").moving_variance, tensors["layer1.0.downsample.1.running_var"], 0)
    prepare = zoo.preprocessing("resnet50", folder)
    assert_close(prepare(prepare.crop(Image.new("L", (90, 60), 255))), np.ones((40, 40, 3)))


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_other_channels_answer_a_gray_image_alike(channels, tensors, tmp_path):
    options = {"weights": saved(tmp_path, tensors), "include_top": False}
    gray = normal(1, 20, 20, 1)
    model = tiny(input_shape=(None, None, channels), **options)
    assert_close(model(gray.repeat(channels, axis=-1)), tiny(**options)(gray.repeat(3, axis=-1)))


def test_an_older_config_has_its_preprocessing_at_the_top(tmp_path):
    flat = {"architecture": "resnet50", "mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 160, 160]}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert zoo.preprocessing("resnet50", tmp_path) == zoo.Preprocessing((127.5,) * 3, (63.75,) * 3, 160)


def test_a_new_head(tensors, tmp_path):
    model = tiny(weights=saved(tmp_path, tensors), classes=3)
    assert model.output_shape == (None, 3)
    assert_close(model.get_layer("conv1_bn").gamma, tensors["bn1.weight"], 0)


def test_what_does_not_fit_is_named(tensors, tmp_path):
    def refused(message, weights):
        with pytest.raises(ValueError, match=message):
            tiny(weights=weights)

    refused("has no config.json", tmp_path)
    refused("neither a folder nor a Hugging Face name", "/no/such/folder")
    refused("is timm's resnet50_gn", saved(tmp_path, tensors, architecture="resnet50_gn"))
    refused("no layer for its 'conv2_block1_se'", saved(tmp_path, {**tensors, "layer1.0.se.weight": normal(4)}))
    refused("for 'conv1_bn'", saved(tmp_path, {**tensors, "bn1.bias": normal(32)}))
    del tensors["layer2.0.conv3.weight"]
    refused("nothing for 'conv3_block1_3_conv'", saved(tmp_path, tensors))
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    refused("damaged or incomplete", tmp_path)


def picture():
    coarse = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
    return Image.fromarray(coarse.repeat(37, axis=0).repeat(37, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["resnet18", "resnet50"])
def test_logits_match_timms(architecture):
    """The reference is what benchmarks/pytorch/timm_logits.py gives for `picture()` as a PNG, with timm 1.0."""
    name = f"timm/{architecture}.a1_in1k"
    prepare, model = (
        zoo.preprocessing(architecture, name),
        zoo.create(architecture, weights=name, classifier_activation=None),
    )
    expected = np.load(Path(__file__).with_name(f"{architecture}_logits.npy"))
    np.testing.assert_allclose(model(prepare(prepare.crop(picture())[None])), expected, atol=1e-3)
