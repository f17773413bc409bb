"""The transformer's feed-forward layer, and its encoder block with the norms after the sums, as BERT has it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from zoo.backend import kernels, windows
from zoo.blocks.attention import Attention
from zoo.blocks.layers import Dense, LayerNormalization, check_rate
from zoo.engine.replay import Tensors
from zoo.engine.rowwise import RowCost, RowWise, Stage, own_rows
from zoo.engine.tiled import KEY
from zoo.plan.trace import work

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": kernels.gelu,
    "gelu_tanh": functools.partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "silu": ops.silu,
    "tanh": ops.tanh,
}


@keras.saving.register_keras_serializable("zoo")
class FeedForward(RowWise):
    """Widen each position to `hidden`, activate it, and narrow it again. Under "memory", a few positions at a time.

    >>> FeedForward(32)(ops.ones((3, 5, 8))).shape
    TensorShape([3, 5, 8])
    """

    def __init__(self, hidden: int, activation: str = "gelu", **kwargs: Any) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}.")
        super().__init__(**kwargs)
        self.hidden, self.activation = hidden, activation

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = input_shape[-1]
        self.widen = Dense.built_for(width, self.hidden, f"{self.name}_widen", self.dtype_policy)
        self.narrow = Dense.built_for(self.hidden, width, f"{self.name}_narrow", self.dtype_policy)

    def stages(self) -> Sequence[Stage]:
        return (
            lambda carry: {**carry, KEY: self.widen(carry[KEY])},
            lambda carry: {**carry, KEY: self.narrow(ACTIVATIONS[self.activation](carry[KEY]))},
        )

    def row_cost(self, length: int, width: int) -> RowCost:
        row, hidden = width * self.value_bytes, self.hidden * self.value_bytes
        return RowCost(
            kept=2 * hidden,
            products=hidden,
            passing=3 * hidden + row,
            heavy=work(2 * width * self.hidden, row + hidden),
            cheap=work(0, 5 * hidden),
        )

    def get_config(self) -> dict[str, Any]:
        return {**keras.Layer.get_config(self), "hidden": self.hidden, "activation": self.activation}


@keras.saving.register_keras_serializable("zoo")
class TransformerBlock(RowWise):
    """Attention, then feed-forward. Each is followed by dropout, a sum with its input, and layer norm.

    All of it but the keys and values works row by row, so under "memory" the whole block runs in tiles.

    >>> TransformerBlock(heads=2, hidden=32)(ops.ones((3, 5, 8))).shape
    TensorShape([3, 5, 8])
    """

    def __init__(
        self,
        heads: int,
        hidden: int,
        activation: str = "gelu",
        dropout: float = 0.0,
        attention_dropout: float | None = None,
        epsilon: float = 1e-12,
        causal: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        name, own = self.name, {"dtype": self.dtype_policy}
        self.dropout = check_rate(dropout)
        rate = dropout if attention_dropout is None else attention_dropout
        self.attention = Attention(heads, rate, causal, name=f"{name}_attention", **own)
        self.attention_norm = LayerNormalization(epsilon=epsilon, name=f"{name}_attention_norm", **own)
        self.feed_forward = FeedForward(hidden, activation, name=f"{name}_feed_forward", **own)
        self.output_norm = LayerNormalization(epsilon=epsilon, name=f"{name}_output_norm", **own)
        self.seed_generator = keras.random.SeedGenerator()

    def build(self, input_shape: tuple[int, ...]) -> None:
        for layer in (self.attention, self.attention_norm, self.feed_forward, self.output_norm):
            layer.build(input_shape)

    def context(self, x: Any, mask: Any, training: bool | None) -> Tensors:
        context = self.attention.context(x, mask, training)
        if training and self.dropout:  # these masks grow only with the length, so they are drawn whole
            seed = self.seed_generator.next()
            context |= {
                ("dropout_mask", at): kernels.dropout_mask(seed, at, windows.sizes(x), self.dropout) for at in (0, 1)
            }
        return context

    def stages(self) -> Sequence[Stage]:
        (project, *attend), (widen, narrow) = self.attention.stages(), self.feed_forward.stages()

        def skipping(carry: Tensors) -> Tensors:
            return {**carry, "skip": carry[KEY]}

        return (
            lambda carry: project(skipping(carry)),
            *attend,
            lambda carry: widen(skipping(self._add_and_norm(carry, 0, self.attention_norm))),
            narrow,
            lambda carry: self._add_and_norm(carry, 1, self.output_norm),
        )

    def _add_and_norm(self, carry: Tensors, number: int, norm: keras.Layer) -> Tensors:
        carry = dict(carry)
        x = carry[KEY]
        if ("dropout_mask", number) in carry:
            x = ops.where(own_rows(carry.pop(("dropout_mask", number)), carry), x * (1 / (1 - self.dropout)), 0)
        x += carry.pop("skip")
        return {**carry, KEY: norm(x)}

    def row_cost(self, length: int, width: int) -> RowCost:
        row = width * self.value_bytes
        norms = RowCost(
            context=2 * width if self.dropout else 0, kept=3 * row, products=3 * row, cheap=work(0, 16 * row)
        )
        return self.attention.row_cost(length, width) + self.feed_forward.row_cost(length, width) + norms

    def get_config(self) -> dict[str, Any]:
        return {
            **keras.Layer.get_config(self),
            "heads": self.attention.heads,
            "hidden": self.feed_forward.hidden,
            "activation": self.feed_forward.activation,
            "dropout": self.dropout,
            "attention_dropout": self.attention.dropout,
            "epsilon": self.output_norm.epsilon,
            "causal": self.attention.causal,
        }


@keras.saving.register_keras_serializable("zoo")
class PositionEmbedding(keras.Layer):
    """Adds a learnt vector for each of up to `max_length` positions.

    >>> PositionEmbedding(16)(ops.ones((3, 5, 8))).shape
    TensorShape([3, 5, 8])
    """

    def __init__(self, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_length, self.supports_masking = max_length, True

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.embeddings = self.add_weight((self.max_length, input_shape[-1]), Dense.initializer(), name="embeddings")

    def call(self, x: Any) -> Any:
        return x + self.embeddings[: self._checked(windows.sizes(x)[1])]

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        self._checked(input_shape[1] or 0)
        return input_shape

    def _checked(self, length: Any) -> Any:
        message = f"This model has positions for {self.max_length} tokens, so longer input must be truncated."
        return kernels.require_at_most(length, self.max_length, message)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "max_length": self.max_length}
