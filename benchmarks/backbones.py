"""KerasHub's backbones with random weights, twelve thin blocks deep. Most hold all their blocks inside one layer."""

from typing import Any

import keras
import numpy as np

BATCH_SIZE = 16

_BLOCKS = {"num_layers": 12, "hidden_dim": 32, "num_heads": 4, "intermediate_dim": 128}
_IMAGE = {"image_shape": (96, 96, 3), "patch_size": 8}
_TEXT = {"vocabulary_size": 100, **_BLOCKS}
_LENGTH = 128

# For each: its class in `keras_hub.models`, and that class's arguments. None takes one of the common ones away.
BACKBONES: dict[str, tuple[str, dict[str, Any]]] = {
    "ViT": ("ViTBackbone", {**_BLOCKS, **_IMAGE, "intermediate_dim": None, "mlp_dim": 128}),
    "DeiT": ("DeiTBackbone", {**_BLOCKS, **_IMAGE}),
    "DINOv2": ("DINOV2Backbone", {**_BLOCKS, **_IMAGE, "position_embedding_shape": (96, 96, 3)}),
    "DINOv3": ("DINOV3Backbone", {**_BLOCKS, **_IMAGE}),
    "Swin": (
        "SwinTransformerBackbone",
        {"image_shape": (112, 112, 3), "embed_dim": 16, "depths": (2, 2, 8), "num_heads": (1, 2, 4), "window_size": 7}
        | {"drop_path": 0},  # with any other, KerasHub 0.29 fails in training
    ),
    "SigLIP's vision encoder": ("SigLIPVisionEncoder", {**_BLOCKS, **_IMAGE}),
    "CLIP's vision encoder": ("CLIPVisionEncoder", {**_BLOCKS, **_IMAGE}),
    "Gemma 3's vision encoder": (
        "Gemma3VisionEncoder",
        {**_BLOCKS, "image_size": 96, "patch_size": 8, "output_dim": 32, "pool_size": 2},
    ),
    "DeBERTa": ("DebertaV3Backbone", {**_TEXT, "max_sequence_length": _LENGTH, "bucket_size": 32}),
    "Qwen3": (
        "Qwen3Backbone",
        {**_TEXT, "num_heads": None, "num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    ),
    "ESM": ("ESMBackbone", _TEXT),
    "BART": ("BartBackbone", {**_TEXT, "num_layers": 6}),  # in the encoder, and again in the decoder
}


def backbone(name: str) -> tuple[keras.Model, Any]:
    """The model, and two examples of its inputs."""
    import keras_hub  # an optional extra

    kind, options = BACKBONES[name]
    model = getattr(keras_hub.models, kind)(**{key: value for key, value in options.items() if value is not None})
    random = np.random.default_rng(0)

    def example(x: keras.KerasTensor) -> np.ndarray:
        if x.dtype != "int32":  # Gemma takes any number of images
            return random.random([2, *(size or 1 for size in x.shape[1:])], "float32")
        return np.ones((2, _LENGTH), "int32") if "mask" in x.name else random.integers(1, 100, (2, _LENGTH), "int32")

    return model, keras.tree.map_structure(example, model.input)
