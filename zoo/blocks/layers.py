"""Keras's layers, with the same weights and results, on leaner kernels."""

from typing import Any

import keras
from keras import ops

from zoo.backend import autodiff, keras_training, kernels, replicas, slicing, windows
from zoo.backend.keras_private import batch_norms

Moments = tuple[Any, Any]  # a mean and a variance for each channel


@keras.saving.register_keras_serializable("zoo")
class Conv(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, with faster and smaller gradients on a CPU.

    >>> Conv(8, 3, padding="same")(ops.ones((1, 5, 5, 3))).shape
    TensorShape([1, 5, 5, 8])
    """

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        square = len(set(self.kernel_size)) == len(set(self.strides)) == 1
        if not square or self.groups > 1 or max(self.dilation_rate) > 1 or self.data_format != "channels_last":
            return super().convolution_op(inputs, kernel)
        return kernels.conv2d(inputs, autodiff.read(kernel), self.strides[0], self.padding)


@keras.saving.register_keras_serializable("zoo")
class UpConv(keras.layers.Conv2DTranspose):
    """A transposed 3×3 convolution that doubles an image. It is centred as PyTorch's is, one pixel from Keras's.

    >>> UpConv(8)(ops.ones((1, 5, 4, 3))).shape
    TensorShape([1, 10, 8, 8])
    """

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, **{**kwargs, "kernel_size": 3, "strides": 2, "padding": "same"})

    def call(self, inputs: Any) -> Any:
        outputs = kernels.upsample(inputs, autodiff.read(self.kernel))
        return self.activation(outputs + self.bias if self.use_bias else outputs)


@keras.saving.register_keras_serializable("zoo")
class MaxPooling2D(keras.layers.MaxPooling2D):
    """Keras's layer with a smaller gradient under XLA. Weights files use class names, so it has Keras's."""

    def call(self, inputs: Any) -> Any:
        square = len(set(self.pool_size)) == len(set(self.strides)) == 1
        if square and (self.padding, self.data_format) == ("valid", "channels_last") and kernels.pools_by_itself():
            return kernels.max_pool(inputs, self.pool_size[0], self.strides[0])
        return super().call(inputs)


@keras.saving.register_keras_serializable("zoo")
class Dense(keras.layers.Dense):
    """`keras.layers.Dense` as one matrix product. On sequences, Keras's makes the kernel's gradient for each example.

    >>> Dense(8)(ops.ones((2, 5, 3))).shape
    TensorShape([2, 5, 8])
    """

    @staticmethod
    def initializer() -> keras.Initializer:
        """The initializer that BERT uses."""
        return keras.initializers.TruncatedNormal(stddev=0.02)

    @classmethod
    def built_for(cls, inputs: int, units: int, name: str, dtype: Any) -> "Dense":
        layer = cls(units, kernel_initializer=cls.initializer(), name=name, dtype=dtype)
        layer.build((None, inputs))
        return layer

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        *outer, width = windows.sizes(inputs)
        return ops.reshape(super().call(ops.reshape(inputs, (-1, width))), (*outer, self.units))


@keras.saving.register_keras_serializable("zoo")
class BatchNorm(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization` on the fused kernel, which keeps one copy of its input where Keras keeps more.

    >>> BatchNorm()(ops.ones((2, 5, 5, 3)), training=True).shape
    TensorShape([2, 5, 5, 3])
    """

    save_assets, load_assets = keras_training.save_synchronized, keras_training.load_synchronized

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        is_image = len(inputs.shape) == 4 and self.axis in (-1, 3)
        renorm = getattr(self, "renorm", False)  # Keras 3.13 has no such option
        if not (is_image and self.scale and self.center) or renorm or mask is not None:
            return super().call(inputs, training=training, mask=mask)
        if not self.uses_batch(training):
            return kernels.scale_and_shift(inputs, *self.affine())
        if self.synchronized or self.variable_dtype != "float32" or slicing.is_expected():
            return kernels.scale_and_shift(inputs, *self.affine(self.moments(inputs)))
        gamma, beta = autodiff.read(self.gamma), autodiff.read(self.beta)
        outputs, mean, variance = kernels.batch_norm(inputs, gamma, beta, self.epsilon)
        self._track(mean, variance)
        return outputs

    def uses_batch(self, training: bool | None) -> bool:
        """Whether it normalises by the batch's moments, rather than by its moving ones."""
        return bool(training and self.trainable)

    def moments(self, x: Any) -> Moments:
        """The batch's moments; if it is `synchronized`, over all replicas, also under Horovod."""
        own = kernels.moments(x, self.variable_dtype)
        return replicas.joined_moments(x, *own) if self.synchronized else own

    def affine(self, moments: Moments | None = None) -> tuple[Any, Any]:
        """The scale and shift for the batch's moments, which it then tracks, or else for the moving ones."""
        if moments is not None:
            self._track(*moments)
        mean, variance = moments or (self.moving_mean.value, self.moving_variance.value)
        scale = self.gamma * ops.rsqrt(variance + self.epsilon)
        return scale, self.beta - mean * scale

    def _track(self, mean: Any, variance: Any) -> None:
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving * self.momentum + value * (1.0 - self.momentum))


@keras.saving.register_keras_serializable("zoo")
class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's layer without the float32 copies of its input. Weights files use class names, so it has Keras's."""

    def call(self, inputs: Any) -> Any:
        if list(self.axis) not in ([-1], [len(inputs.shape) - 1]) or self.gamma is None or self.beta is None:
            return super().call(inputs)
        affine = [autodiff.read(self.gamma), autodiff.read(self.beta)]
        return ops.cast(kernels.normalise(inputs, (-1,), self.epsilon, affine), self.compute_dtype)


def check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate!r}.")
    return rate


def freeze_norms(model: keras.Model) -> keras.Model:
    """Freeze every batch norm at any depth, ours and Keras's, and return the model.

    They then use their moving statistics in training too. That suits tiny batches, and makes `zoo.stream` faster.

    >>> freeze_norms(keras.Sequential([keras.Input((4,)), BatchNorm()])).trainable_weights
    []
    """
    for layer in batch_norms(model):
        layer.trainable = False
    return model
