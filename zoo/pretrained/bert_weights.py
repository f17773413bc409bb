"""BERT's weights in the layout of `transformers`."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from zoo.blocks.classifier import HEAD
from zoo.pretrained import hub, keras_files
from zoo.pretrained.transfer import leaves

Weights = str | os.PathLike[str]

INPUTS = ("token_ids", "segment_ids", "padding_mask")

_SIZES = {  # the builder's options, by their names in config.json
    "num_hidden_layers": "depth",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "vocab_size": "vocabulary_size",
    "max_position_embeddings": "max_length",
    "type_vocab_size": "segments",
}
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "tanh": "tanh",
}
_SUPPORTED = {"model_type": "bert", "position_embedding_type": "absolute", "is_decoder": False}
_MODULES = {
    "token_embedding": "embeddings.word_embeddings",
    "segment_embedding": "embeddings.token_type_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "pooler": "pooler.dense",
    HEAD: "classifier",
    "prediction_dense": "cls.predictions.transform.dense",
    "prediction_norm": "cls.predictions.transform.LayerNorm",
    "prediction_bias": "cls.predictions",
}
_OPTIONAL = ("pooler", "prediction_")  # a model is saved with one kind of head, and without the others
_IN_BLOCK = {
    "attention_query": "attention.self.query",
    "attention_key": "attention.self.key",
    "attention_value": "attention.self.value",
    "attention_merge": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward_widen": "intermediate.dense",
    "feed_forward_narrow": "output.dense",
    "output_norm": "output.LayerNorm",
}


def options(weights: Weights, given: Mapping[str, Any]) -> dict[str, Any]:
    """The builder's options: those `given`, and the others from the model's config.json."""
    if keras_files.is_one(weights):
        return dict(given)
    config, source = hub.config(weights), repr(str(weights))
    for name, supported in _SUPPORTED.items():
        if config.get(name, supported) != supported:
            raise ValueError(f"{source} is not a plain BERT encoder: its {name} is {config[name]!r}.")
    if given.get("masked_lm") and not config.get("tie_word_embeddings", True):
        raise ValueError(f"{source} has tie_word_embeddings false, and masked_lm=True ties its head to the embedding.")
    for name in _SIZES:
        if not isinstance(config.get(name), int) or config[name] < 1:
            raise ValueError(f"{source} is not a BERT in the layout of transformers: its config.json has no {name}.")
    if (activation := config.get("hidden_act", "gelu")) not in list(_ACTIVATIONS):
        raise ValueError(f"{source} has the activation {activation!r}. Known are: {', '.join(_ACTIVATIONS)}.")
    fixed = {ours: config[theirs] for theirs, ours in _SIZES.items()}
    fixed |= {"activation": _ACTIVATIONS[activation], "epsilon": config.get("layer_norm_eps", 1e-12)}
    for name in sorted(fixed.keys() & given.keys()):
        if given[name] != fixed[name]:
            raise ValueError(
                f"{source} has {name} {fixed[name]}, and this model has {given[name]}. "
                "zoo.bert(weights=...) takes its size from the weights."
            )
    rate, head = config.get("hidden_dropout_prob", 0.1), config.get("classifier_dropout")
    rates = {"dropout": rate, "attention_dropout": config.get("attention_probs_dropout_prob", 0.1)}
    return {**fixed, **rates, "head_dropout": rate if head is None else head, **given}


def load(model: keras.Model, weights: Weights | None) -> None:
    """Load a builder's `weights=`.

    The classifier keeps its random start unless they have one of its size. So do the pooler and the layers that
    predict tokens if they are missing, with a warning.
    """
    if weights is None or keras_files.is_one(weights):
        return keras_files.load(model, weights)
    tensors, source = {_plain(name): value for name, value in hub.tensors(weights).items()}, repr(str(weights))
    untrained = []
    for layer in leaves(model):
        values, parts = [], ("bias",) if layer.name == "prediction_bias" else ("weight", "bias")
        if layer.name.startswith(_OPTIONAL) and not any(f"{_module(layer.name)}.{part}" in tensors for part in parts):
            untrained.append(layer.name)
            continue
        for weight, part in zip(layer.weights, parts, strict=False):
            name, is_kernel = f"{_module(layer.name)}.{part}", weight.name == "kernel"
            wanted = tuple(weight.shape)[:: -1 if is_kernel else 1]  # PyTorch's kernels are (out, in)
            if name in tensors and tensors[name].shape == wanted:
                values.append((tensors.pop(name).T if is_kernel else tensors.pop(name)).astype(np.float32))
            elif layer.name != HEAD:
                has = f"has {name} in the shape {tensors[name].shape}" if name in tensors else f"lacks {name}"
                raise ValueError(f"{source} {has}, and its config.json calls for one of shape {wanted}.")
        if len(values) == len(layer.weights):
            layer.set_weights(values)
    if spare := [name for name in tensors if name.startswith("encoder.")]:
        raise ValueError(f"{source} has the tensor {min(spare)}, for which its config.json leaves no place.")
    if untrained:
        warnings.warn(f"{source} has no weights for {', '.join(untrained)}. Train them before use.", stacklevel=3)
    return None


def _plain(name: str) -> str:
    """Models with a head have a prefix, and those from TensorFlow 1 have its names for a norm's weights."""
    name = name.replace("predictions.decoder.bias", "predictions.bias")  # two names for one tensor
    return name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _module(layer: str) -> str:
    if match := re.fullmatch(r"block(\d+)_(.+)", layer):
        return f"encoder.layer.{int(match[1]) - 1}.{_IN_BLOCK[match[2]]}"
    return _MODULES[layer]
