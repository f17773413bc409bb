"""The same networks from stock Keras layers alone: the baseline for time and memory, and the reference for values."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers


def densenet_cifar(depth: int = 100, growth_rate: int = 12, bottleneck: bool = True, size: int = 32) -> keras.Model:
    """Its weights are in the order of `zoo.densenet_cifar`'s."""

    def unit(x: Any, filters: int, side: int) -> Any:
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))
        return layers.Conv2D(filters, side, padding="same", use_bias=False)(x)

    images = keras.Input((size, size, 3))
    x = layers.Conv2D(2 * growth_rate if bottleneck else 16, 3, padding="same", use_bias=False)(images)
    for block in range(3):
        for _ in range((depth - 4) // (6 if bottleneck else 3)):
            x = layers.Concatenate()([x, unit(unit(x, 4 * growth_rate, 1) if bottleneck else x, growth_rate, 3)])
        if block < 2:
            x = layers.AveragePooling2D(2)(unit(x, x.shape[-1] // 2 if bottleneck else x.shape[-1], 1))
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))
    return keras.Model(images, layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x)))


class Flat(keras.Model):
    """Built layers in a subclassed model, which has no graph of them."""

    def __init__(self, parts: Sequence[keras.Layer]) -> None:
        super().__init__()
        self.parts, self.built = parts, True

    def call(self, x: Any) -> Any:
        for part in self.parts:
            x = part(x)
        return x


def unet(
    widths: Sequence[int] = (16, 32, 64, 128),
    shape: tuple[int | None, ...] = (128, 128, 3),
    classes: int = 1,
    norm: Callable[[], keras.Layer] = layers.BatchNormalization,
    activation: Callable[[], keras.Layer] = layers.ReLU,
    place: Callable[..., Any] = operator.call,
) -> keras.Model:
    """For images or volumes. Its skips leave no single tensor at which to cut. `place` applies each stage."""
    axes = len(shape) - 1
    conv, up = getattr(layers, f"Conv{axes}D"), getattr(layers, f"Conv{axes}DTranspose")

    def double(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = activation()(norm()(conv(filters, 3, padding="same")(x)))
        return x

    def joined(x: Any, skip: Any, filters: int) -> Any:
        return double(layers.Concatenate()([up(filters, 2, 2)(x), skip]), filters)

    x = images = keras.Input(shape)
    skips = []
    for width in widths:
        skips.append(place(double, x, filters=width))
        x = getattr(layers, f"MaxPooling{axes}D")()(skips[-1])
    x = place(double, x, filters=2 * widths[-1])
    for width in reversed(widths):
        x = place(joined, x, skips.pop(), filters=width)
    return keras.Model(images, conv(classes, 1)(x), name="unet")


def encoder_block(x: Any, mask: Any, heads: int, hidden: int, dropout: float, causal: bool = False) -> Any:
    """Its weights are in the order of `zoo.blocks.TransformerBlock`'s. `mask` is (batch, length)."""
    attention = layers.MultiHeadAttention(heads, x.shape[-1] // heads, dropout=dropout)
    attended = attention(x, x, attention_mask=mask[:, None, :], use_causal_mask=causal)
    x = layers.LayerNormalization(epsilon=1e-12)(x + layers.Dropout(dropout)(attended))
    fed = layers.Dense(x.shape[-1])(layers.Dense(hidden, "gelu")(x))
    return layers.LayerNormalization(epsilon=1e-12)(x + layers.Dropout(dropout)(fed))


def bert(
    depth: int = 12, width: int = 768, length: int = 512, place: Callable[..., Any] = operator.call
) -> keras.Model:
    """BERT with two classes. `place` applies each block, and may wrap it."""
    names = ("token_ids", "segment_ids", "padding_mask")
    inputs = {name: keras.Input((length,), dtype="int32", name=name) for name in names}
    x = layers.Embedding(30522, width)(inputs["token_ids"]) + layers.Embedding(2, width)(inputs["segment_ids"])
    x += layers.Embedding(length, width)(keras.ops.cumsum(keras.ops.ones_like(inputs["token_ids"]), axis=1) - 1)
    x = layers.Dropout(0.1)(layers.LayerNormalization(epsilon=1e-12)(x))
    for _ in range(depth):
        x = place(encoder_block, x, inputs["padding_mask"], heads=width // 64, hidden=4 * width, dropout=0.1)
    return keras.Model(inputs, layers.Dense(2)(layers.Dropout(0.1)(layers.Dense(width, "tanh")(x[:, 0]))))


def transformer(depth: int = 6, width: int = 128, length: int = 128, dropout: float = 0.1) -> keras.Model:
    """An encoder through which a padding mask travels."""
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(1000, width, mask_zero=True)(tokens)
    for _ in range(depth):
        attended = layers.MultiHeadAttention(4, width // 4, dropout=dropout)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(dropout)(attended)]))
        fed = layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(dropout)(fed)]))
    return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)), name="transformer")


def language_model(
    length: int | None, vocabulary: int, depth: int = 4, width: int = 256, heads: int = 8
) -> keras.Model:
    """A decoder with causal attention, whose output is the logits of each position."""
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(heads, width // heads)(normed, normed, use_causal_mask=True)
        wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(wide)
    return keras.Model(tokens, layers.Dense(vocabulary)(layers.LayerNormalization()(x)), name="decoder")


def hub_decoder(family: str, vocabulary: int, depth: int = 4, width: int = 256, **options: Any) -> keras.Model:
    """A small `CausalLM` of KerasHub with random weights. `family` is "GPT2", "Llama" or "Gemma"."""
    import keras_hub  # an optional extra

    heads = {
        "GPT2": {"num_heads": 4, "intermediate_dim": 4 * width},
        "Llama": {"num_query_heads": 4, "num_key_value_heads": 2, "intermediate_dim": 4 * width},
        "Gemma": {
            "num_query_heads": 4,
            "num_key_value_heads": 1,
            "intermediate_dim": 8 * width,
            "head_dim": width // 4,
        },
    }
    build = getattr(keras_hub.models, f"{family}Backbone")
    backbone = build(vocabulary_size=vocabulary, num_layers=depth, hidden_dim=width, **heads[family], **options)
    return getattr(keras_hub.models, f"{family}CausalLM")(backbone)
