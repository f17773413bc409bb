"""Everything that needs more than Keras's public API. `interface.py` says what each backend has to supply."""

from typing import TYPE_CHECKING

import keras

from zoo.backend.interface import Gradients, Size, Tensor

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from zoo.backend.tf import (
        allocator,
        autodiff,
        devices,
        inventory,
        keras_replicas,
        kernels,
        order,
        programs,
        replicas,
        state,
        steps,
        structure,
        tensors,
        tracing,
        widening,
        windows,
    )
    from zoo.backend.tf.costs import bytes_of
    from zoo.backend.tf.replay import segments
    from zoo.backend.tf.rows import tiler
    from zoo.backend.tf.slices import finished
elif keras.backend.backend() == "jax":
    from zoo.backend.jax import (
        allocator,
        autodiff,
        devices,
        finished,
        inventory,
        kernels,
        order,
        programs,
        replicas,
        segments,
        state,
        steps,
        structure,
        tensors,
        tracing,
        widening,
        windows,
    )
    from zoo.backend.jax.costs import bytes_of
    from zoo.backend.jax.rows import tiler

    keras_replicas = replicas
else:
    raise ImportError(
        f"zoo works on Keras's TensorFlow and JAX backends, but Keras is using {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax before importing keras."
    )

if TYPE_CHECKING:  # mypy holds both backends to the interface
    from zoo.backend import interface
    from zoo.backend.jax import devices as jax_devices
    from zoo.backend.jax import segments as jax_segments
    from zoo.backend.jax import steps as jax_steps
    from zoo.backend.jax import tracing as jax_tracing
    from zoo.backend.jax.rows import tiler as jax_tiler

    _BACKENDS: list[
        tuple[interface.Segments, type[interface.Tiler], interface.Tracing, interface.Steps, interface.Devices]
    ] = [
        (segments, tiler.Tiler, tracing, steps, devices),
        (jax_segments, jax_tiler.Tiler, jax_tracing, jax_steps, jax_devices),
    ]
