"""The dense block (Huang et al. 2017, arXiv:1608.06993), in memory linear in its depth.

Every layer's input is a channel slice of the block's output, so that output is all that the block need keep: the
backward pass slices its way back, with one running gradient. And a feature's batch moments are the same for every
later layer, so they are taken once and carried along. That pays for much of the replay.

What passes from layer to layer:

    features           all channels so far
    newest             the last layer's channels, whose moments are not yet taken
    mean, variance     of the channels before those; absent while no norm uses the batch's moments

The moments are ordinary differentiable tensors, so the sharing changes no gradient. They are taken by the layer after
the one that made the channels: in the replay, it finds them in the slice and spares that layer's last convolution.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from zoo.backend import kernels
from zoo.blocks.conv import Norm, conv
from zoo.blocks.layers import BatchNorm, Conv
from zoo.engine.composite import Composite
from zoo.engine.replay import Slices, Step, Tensors, one_by_one
from zoo.plan.trace import Cost, LayerPolicy, work

_MOMENTS = ("mean", "variance")


class Container(keras.Layer):
    """A stage's two layers. Keras 3.13 silently leaves layers in a list of pairs out of the files that it writes.

    Later versions store such a pair as `container/batch_norm` and `container/conv`. These names give the same paths.
    """

    def __init__(self, batch_norm: BatchNorm, convolution: Conv, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch_norm, self.conv = batch_norm, convolution
        self.built = True


class DenseLayer(keras.Layer):
    """Norm-ReLU-conv on all features, then another on the narrow result if there is a bottleneck.

    Its two halves are steps that the block replays, and it is never called as a whole.
    """

    def __init__(self, growth_rate: int, bottleneck: bool, dropout: float, norm: Norm, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        name, own = self.name, {"dtype": self.dtype_policy}
        shapes = [(4 * growth_rate, 1), (growth_rate, 3)] if bottleneck else [(growth_rate, 3)]
        # Made in the order of keras.applications, so that get_weights() has that order too.
        self.stages = [
            Container(
                norm(f"{name}_{index}_bn", **own),
                conv(filters, size, f"{name}_{index + 1}_conv", **own),
                name=f"{name}_stage{index}",
                **own,
            )
            for index, (filters, size) in enumerate(shapes)
        ]
        self.dropout = keras.layers.Dropout(dropout, name=f"{name}_dropout", **own) if dropout else None

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        for stage in self.stages:
            stage.batch_norm.build(input_shape)
            stage.conv.build(input_shape)
            input_shape = stage.conv.compute_output_shape(input_shape)

    def mix(self, carry: Tensors, training: bool | None, activate: Callable[..., Any] = kernels.rectify) -> Tensors:
        """The first half of the layer, up to and including its first convolution."""
        norm, convolution = self.stages[0].batch_norm, self.stages[0].conv
        result = {"features": carry["features"]}
        if "newest" in carry:
            for key, new in zip(_MOMENTS, norm.moments(carry["newest"]), strict=True):
                result[key] = kernels.append(carry[key], new) if key in carry else new
        moments = (result["mean"], result["variance"]) if norm.uses_batch(training) else None
        return {**result, "mixed": convolution(activate(carry["features"], *norm.affine(moments)))}

    def grow(self, carry: Tensors, training: bool | None) -> Tensors:
        """The second half of the layer, which ends by appending the new channels to the features."""
        x = self._dropped(carry["mixed"], training)
        for stage in self.stages[1:]:
            x = self._dropped(stage.conv(ops.relu(stage.batch_norm(x, training=training))), training)
        shared = {"newest": x, **{key: carry[key] for key in _MOMENTS}} if "mean" in carry else {}
        return {"features": kernels.append(carry["features"], x), **shared}

    def whole(self, carry: Tensors, training: bool | None) -> Tensors:
        return self.grow(self.mix(carry, training), training)

    def _dropped(self, x: Any, training: bool | None) -> Any:
        return self.dropout(x, training=training) if self.dropout else x


@keras.saving.register_keras_serializable("zoo")
class DenseBlock(Composite):
    """`depth` layers, each of which appends `growth_rate` channels to all that came before.

    Its layers are named `{prefix}_block1`, and so on. It is recomputed as its model's policy says.

    >>> DenseBlock(depth=3, growth_rate=4)(ops.ones((2, 8, 8, 6))).shape
    TensorShape([2, 8, 8, 18])
    """

    def __init__(
        self,
        depth: int,
        growth_rate: int,
        bottleneck: bool = True,
        dropout: float = 0.0,
        norm: Norm | dict[str, float] | None = None,
        prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not all(isinstance(count, int) and count > 0 for count in (depth, growth_rate)):
            raise ValueError(f"depth and growth_rate must be whole numbers above 0, not {depth!r} and {growth_rate!r}.")
        super().__init__(**kwargs)
        self.input_spec = keras.InputSpec(ndim=4)
        self.depth, self.growth_rate, self.bottleneck, self.dropout = depth, growth_rate, bottleneck, dropout
        self.norm = Norm(**norm) if isinstance(norm, dict) else norm or Norm()
        self.prefix, self.radius = prefix or self.name, depth
        self.dense_layers = [
            DenseLayer(growth_rate, bottleneck, dropout, self.norm, name=name, dtype=self.dtype_policy)
            for name in (f"{self.prefix}_block{number}" for number in range(1, depth + 1))
        ]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        for layer, width in zip(self.dense_layers, self._widths(input_shape[-1]), strict=True):
            layer.build((*input_shape[:-1], width))

    def call(self, x: Any, training: bool | None = None, policy: LayerPolicy | None = None) -> Any:
        return self.under_policy(functools.partial(self._run, x, training), x, policy)

    def _run(self, x: Any, training: bool | None, policy: LayerPolicy) -> Any:
        shares = any(layer.stages[0].batch_norm.uses_batch(training) for layer in self.dense_layers)
        carry: Tensors = {"features": x, "newest": x} if shares else {"features": x}
        if not policy:
            # Each layer's input is kept once, in the output. This recomputes nothing, and saves a copy each.
            activate = functools.partial(kernels.rectify_part, whole=lambda: carry["features"])
            for layer in self.dense_layers:
                carry = layer.grow(layer.mix(carry, training, activate), training)
            return carry["features"]
        steps: list[Step] = []
        slices: list[Slices] = []
        for index, (layer, width) in enumerate(zip(self.dense_layers, self._widths(x.shape[-1]), strict=True)):
            prefixes = {key: (key, 0) for key in ("features", *_MOMENTS)}
            newest = {"newest": ("features", width - self.growth_rate)} if index else {}
            if policy == "speed":  # "mixed" is not a slice of the output, so it is kept
                parts = [(layer.mix, prefixes | newest), (layer.grow, prefixes)]
            else:
                parts = [(layer.whole, prefixes | newest)]
            steps += [functools.partial(part, training=training) for part, _ in parts]
            slices += [own for _, own in parts]
        return one_by_one(steps, carry, slices)["features"]

    def costs(self, shape: tuple[int, ...]) -> tuple[float, dict[LayerPolicy, Cost]]:
        positions = math.prod(shape[:-1])
        channel = positions * self.value_bytes
        widths, growth = self._widths(shape[-1]), self.growth_rate
        mixed, taps = (4 * growth, 1) if self.bottleneck else (growth, 9)
        first = work(positions * sum(widths) * taps * mixed, channel * self.depth * mixed)
        second = work(positions * self.depth * 9 * mixed * growth, 0) if self.bottleneck else 0
        cheap = work(0, channel * (3 * sum(widths) + 2 * self.depth * mixed))
        output = channel * (widths[-1] + growth)
        inner = channel * ((2 * mixed + 2 * growth) if self.bottleneck else 2 * growth) * (2 if self.dropout else 1)
        plain = output + channel * sum(widths) + self.depth * inner
        narrow = self.depth * channel * mixed
        # The last layer's backward pass: its normalised input, and the gradients that come in, arise and go out.
        top = 4 * output + inner
        return first + second + cheap, {
            False: Cost(plain, plain + 4 * output, 0),
            "speed": Cost(output + narrow, output + narrow + top - channel * mixed, cheap),  # both have its product
            True: Cost(output, output + top, cheap + first * self.bottleneck),
        }

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape[:-1], input_shape[-1] + self.depth * self.growth_rate)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("depth", "growth_rate", "bottleneck", "dropout", "prefix")}
        return {**keras.Layer.get_config(self), **own, "norm": dataclasses.asdict(self.norm)}

    def _widths(self, first: Any) -> range:
        """The channels that enter each layer."""
        return range(first, first + self.depth * self.growth_rate, self.growth_rate)
