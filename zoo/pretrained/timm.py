"""ResNet weights in timm's layout."""

import os
import re
from collections import defaultdict
from typing import Any

import keras
import numpy as np

from zoo.blocks.classifier import HEAD, STEM
from zoo.pretrained import hub, keras_files
from zoo.pretrained.transfer import LayerWeights, transfer

Weights = str | os.PathLike[str]

_ORDER = ("weight", "bias", "running_mean", "running_var")  # which is Keras's for every layer here
_PARTS = {"downsample.0": "0_conv", "downsample.1": "0_bn"} | {
    f"{kind}{number}": f"{number}_{kind}" for kind in ("conv", "bn") for number in (1, 2, 3)
}


def load(model: keras.Model, weights: Weights | None, architecture: str) -> None:
    """Load a builder's `weights=`."""
    if weights is None or keras_files.is_one(weights):
        return keras_files.load(model, weights)
    config(weights, architecture)
    return transfer(model, _converted(hub.tensors(_source(weights, architecture))), repr(str(weights)))


def config(weights: Weights, architecture: str) -> dict[str, Any]:
    """The model's config.json. Other architectures can have the very same shapes, so its name is checked."""
    found = hub.config(_source(weights, architecture))
    if found.get("architecture") != architecture:
        described = f"timm's {found['architecture']}" if "architecture" in found else "not in timm's layout"
        raise ValueError(f"{str(weights)!r} is {described}, and this model needs timm's {architecture}.")
    if found.get("model_args"):
        raise ValueError(f"{str(weights)!r} changes the architecture with model_args: {found['model_args']}.")
    return found


def _source(weights: Weights, architecture: str) -> Weights:
    return f"timm/{architecture}.a1_in1k" if weights == "imagenet" else weights


def _converted(tensors: dict[str, np.ndarray]) -> LayerWeights:
    layers = defaultdict(list)
    for part in _ORDER:
        for name, value in tensors.items():
            if name.endswith(f".{part}"):
                # (out, in, height, width) becomes (height, width, in, out), and (out, in) becomes (in, out).
                value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
                layers[_layer_name(name.removesuffix(f".{part}"))].append(value.astype(np.float32))
    return layers


def _layer_name(module: str) -> str:
    if match := re.fullmatch(r"layer(\d)\.(\d+)\.(.+)", module):
        return f"conv{int(match[1]) + 1}_block{int(match[2]) + 1}_{_PARTS.get(match[3], match[3])}"
    return {"conv1": STEM, "bn1": "conv1_bn", "fc": HEAD}.get(module, module)
