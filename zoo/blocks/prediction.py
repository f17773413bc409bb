"""The two layers that BERT has around its tied embedding, to predict tokens."""

from typing import Any

import keras

from zoo.blocks.layers import Dense
from zoo.blocks.transformer import ACTIVATIONS


@keras.saving.register_keras_serializable("zoo")
class Transform(keras.Layer):
    """A dense layer of its input's width, with one of the transformer's activations."""

    def __init__(self, activation: str = "gelu", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.dense = Dense.built_for(input_shape[-1], input_shape[-1], f"{self.name}_dense", self.dtype_policy)

    def call(self, x: Any) -> Any:
        return ACTIVATIONS[self.activation](self.dense(x))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": self.activation}


@keras.saving.register_keras_serializable("zoo")
class Bias(keras.Layer):
    """Adds a learnt number to each position of the last axis."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.bias = self.add_weight(shape=input_shape[-1:], initializer="zeros", name="bias")

    def call(self, x: Any) -> Any:
        return x + self.bias
