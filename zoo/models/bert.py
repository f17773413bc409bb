"""BERT (Devlin et al. 2019, arXiv:1810.04805), and its small form (Turc et al. 2019, arXiv:1908.08962)."""

import dataclasses
import os
from typing import Any, TypedDict, Unpack

import keras
from keras import layers

from zoo.blocks.classifier import HEAD, dropout
from zoo.blocks.layers import Dense, LayerNormalization, check_rate
from zoo.blocks.prediction import Bias, Transform
from zoo.blocks.transformer import PositionEmbedding, TransformerBlock
from zoo.checkpointing import checkpoint
from zoo.models.registry import register
from zoo.pretrained import bert_weights
from zoo.step.policy import Policy, check_policy, suggestion
from zoo.units import check_count


class BertOptions(TypedDict, total=False):
    """For editors and type checkers. `Config` has the meanings and the defaults."""

    checkpoint: Policy
    weights: str | os.PathLike[str] | None
    classes: int | None
    masked_lm: bool
    depth: int
    width: int
    heads: int
    hidden: int
    vocabulary_size: int
    max_length: int
    segments: int
    activation: str
    epsilon: float
    dropout: float
    name: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are BERT-base's. Pretrained weights bring their own."""

    checkpoint: Policy = False
    weights: str | os.PathLike[str] | None = None
    classes: int | None = None  # None leaves the classifier off
    masked_lm: bool = False  # predict each position's token instead
    depth: int = 12
    width: int = 768
    heads: int  # by default, one for each 64 of the width
    hidden: int  # the width inside the feed-forward layer; by default four times the width
    vocabulary_size: int = 30522
    max_length: int = 512
    segments: int = 2
    activation: str = "gelu"
    epsilon: float = 1e-12
    dropout: float = 0.1  # if given, it is also the two rates below
    attention_dropout: float = 0.1
    head_dropout: float = 0.1
    name: str = "bert"

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Config":
        """Check what was given before any time goes into downloading or building."""
        known = BertOptions.__annotations__
        for name, value in given.items():
            if name not in known:
                raise ValueError(f"BERT has no option {name!r}.{suggestion(name, known)}")
            if known[name] is int or (name == "classes" and value is not None):
                given[name] = check_count(name, value)
        check_policy(given.get("checkpoint", False))
        if given.get("masked_lm") and given.get("classes") is not None:
            raise ValueError("BERT has one head. Give either masked_lm=True or classes.")
        if "dropout" in given:
            given = given | dict.fromkeys(("attention_dropout", "head_dropout"), check_rate(given["dropout"]))
        if given.get("weights") is not None:
            given = bert_weights.options(given["weights"], given)
        width = given.get("width", cls.width)
        return cls(**{"heads": max(width // 64, 1), "hidden": 4 * width, **given})


@register
def bert(**options: Unpack[BertOptions]) -> keras.Model:
    """BERT of any size, or of the size of its `weights`. Its blocks are named `block1`, `block2` and so on.

    It takes a dict of `token_ids`, `segment_ids` and `padding_mask`, as `zoo.tokenizer` makes. With `classes` it
    returns logits, and without them a dict of `sequence_output` and `pooled_output`. With `masked_lm=True` it returns
    logits over the vocabulary for each position, projected by the token embedding itself.

    Its other options are `checkpoint`, `depth`, `width`, `heads`, `hidden`, `vocabulary_size`, `max_length`,
    `segments`, `activation`, `epsilon` and `dropout`. Their defaults are those of the weights, or else BERT-base's.

    >>> bert(depth=1, width=64, classes=3).output_shape
    (None, 3)
    >>> bert(depth=1, width=64, masked_lm=True).output_shape
    (None, None, 30522)
    """
    config = Config.of(dict(options))
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in bert_weights.INPUTS}

    def embedding(count: int, name: str, kind: type = layers.Embedding) -> keras.Layer:
        return kind(count, config.width, embeddings_initializer=Dense.initializer(), name=name)

    words = embedding(
        config.vocabulary_size, "token_embedding", layers.ReversibleEmbedding if config.masked_lm else layers.Embedding
    )
    tokens = words(inputs["token_ids"])  # (batch, length, width)
    segments = embedding(config.segments, "segment_embedding")(inputs["segment_ids"])
    x = PositionEmbedding(config.max_length, name="position_embedding")(layers.Add(name="sum")([tokens, segments]))
    x = LayerNormalization(epsilon=config.epsilon, name="embedding_norm")(x)
    x = dropout(x, config.dropout, "embedding_dropout")
    for number in range(1, config.depth + 1):
        block = TransformerBlock(
            config.heads,
            config.hidden,
            config.activation,
            config.dropout,
            config.attention_dropout,
            config.epsilon,
            name=f"block{number}",
        )
        x = block(x, mask=inputs["padding_mask"])

    wide = "float64" if x.dtype == "float64" else "float32"  # outputs stay so under mixed precision

    def dense(units: int, name: str, activation: str | None = None) -> keras.Layer:
        return layers.Dense(units, activation, kernel_initializer=Dense.initializer(), dtype=wide, name=name)

    def pooled() -> Any:
        return dense(config.width, "pooler", "tanh")(x[:, 0])

    if config.masked_lm:
        x = Transform(config.activation, name="prediction")(x)
        x = LayerNormalization(epsilon=config.epsilon, name="prediction_norm")(x)
        outputs = Bias(dtype=wide, name="prediction_bias")(words(x, reverse=True))  # (batch, length, vocabulary)
    elif config.classes is None:
        outputs = {"sequence_output": layers.Identity(dtype=wide, name="sequence")(x), "pooled_output": pooled()}
    else:
        outputs = dense(config.classes, HEAD)(dropout(pooled(), config.head_dropout, "top_dropout"))
    model = keras.Model(inputs, outputs, name=config.name)
    bert_weights.load(model, config.weights)
    return checkpoint(model, config.checkpoint)


def _sized(name: str, depth: int, width: int, options: BertOptions) -> keras.Model:
    sizes: BertOptions = {"name": name, "depth": depth, "width": width}
    return bert(**(sizes | options))


@register
def bert_tiny(**options: Unpack[BertOptions]) -> keras.Model:
    """Two blocks of width 128, with the options of `bert`.

    >>> bert_tiny().count_params()
    4385920
    """
    return _sized("bert_tiny", 2, 128, options)


@register
def bert_base(**options: Unpack[BertOptions]) -> keras.Model:
    """12 blocks of width 768, with the options of `bert`."""
    return _sized("bert_base", 12, 768, options)


@register
def bert_large(**options: Unpack[BertOptions]) -> keras.Model:
    """24 blocks of width 1,024, with the options of `bert`."""
    return _sized("bert_large", 24, 1024, options)
