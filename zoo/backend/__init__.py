"""Everything that needs more than Keras's public API. The names below are what a Keras backend has to supply."""

import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"zoo needs Keras's TensorFlow backend, but Keras is using {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing keras."
    )

from zoo.backend.tf import (
    allocator,
    autodiff,
    costs,
    devices,
    inventory,
    order,
    programs,
    replicas,
    state,
    structure,
    tensors,
    tracing,
    widening,
    windows,
)
from zoo.backend.tf.autodiff import Gradients, Tensor
from zoo.backend.tf.costs import bytes_of
from zoo.backend.tf.kernels import channels, convolution, normalising, pooling, sequences
from zoo.backend.tf.replay import segments
from zoo.backend.tf.rows import tiler
from zoo.backend.tf.windows import Size
