"""`zoo.Recompute`: one layer or function, recomputed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from zoo.backend import keras_private
from zoo.engine import replay


@keras.saving.register_keras_serializable("zoo")
class Recompute(keras.Layer):
    """Calls a layer or function, keeps only its inputs, and computes its activations again in the backward pass.

    Every argument is passed on. Its Python runs once, so outputs, gradients, state, masks and added losses are those of
    the plain call. To checkpoint a whole model, use `checkpoint`.

    >>> block = keras.Sequential([keras.layers.Dense(64), keras.layers.Dropout(0.1), keras.layers.Dense(8)])
    >>> Recompute(block)(keras.ops.ones((2, 8)), training=True).shape
    TensorShape([2, 8])
    """

    def __init__(self, layer: keras.Layer | Callable[..., Any], **kwargs: Any) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(f"Recompute takes a Keras layer or a function, not {layer!r}.")
        if isinstance(layer, keras.Layer):
            kwargs.setdefault("dtype", layer.dtype_policy)
        # Casting here would round the inputs of a float32 layer inside a mixed-precision model.
        super().__init__(autocast=False, **kwargs)
        keras_private.pass_arguments_untouched(self)
        self.layer = layer
        self.supports_masking = True

    def build(self, *_: Any) -> None:
        """The wrapped layer is built by its first call, which knows all of the arguments."""
        if not isinstance(self.layer, keras.Layer):
            # Layers that the function closes over would otherwise be in no model, and never train.
            self.used = [used for used in _layers_in(self.layer) if self not in keras_private.sublayers(used)]

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if not isinstance(self.layer, keras.Layer):  # a layer does both of these itself
            args, kwargs = tuple(map(_with_tensors, args)), {name: _with_tensors(x) for name, x in kwargs.items()}
            if training is not None and _takes(self.layer, "training"):
                kwargs["training"] = training
        return replay.replayed(lambda: self.layer(*args, **kwargs))

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.layer, keras.Layer):
            return keras_private.symbolic_result(self.layer, args, kwargs)
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if isinstance(self.layer, keras.Layer):
            return self.layer.compute_output_shape(input_shape)
        result = self.compute_output_spec(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
        return keras.tree.map_structure(lambda x: x.shape, result)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The outputs already carry whatever masks the wrapped layer gave them."""

    def fit(self, *_: Any, **__: Any) -> None:
        raise TypeError("Recompute is a layer and cannot be trained by itself. Use zoo.checkpoint(model) instead.")

    compile = fit

    def get_config(self) -> dict[str, Any]:
        if getattr(self, "used", None):
            raise ValueError(
                f"{self.name!r} wraps a function that closes over layers, which cannot be saved with a model. "
                "Put them in a Keras layer and wrap that, or save the weights only."
            )
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recompute":
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})


def _with_tensors(argument: Any) -> Any:
    """The argument with tensors in place of NumPy's arrays. One that has none stays the same object."""

    def converted(leaf: Any) -> Any:
        return keras.ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

    has_arrays = any(isinstance(leaf, np.ndarray) for leaf in keras.tree.flatten(argument))
    return keras.tree.map_structure(converted, argument) if has_arrays else argument


def _takes(fn: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except ValueError:  # a builtin without a signature
        return False


def _layers_in(fn: Any) -> list[keras.Layer]:
    """The layers that a function names, directly or in lists and dicts."""
    found: list[Any] = [getattr(fn, "__self__", None)]
    if isinstance(fn, functools.partial):
        found += [fn.func, fn.args, fn.keywords, _layers_in(fn.func)]
    elif inspect.isfunction(fn):
        names = inspect.getclosurevars(fn)
        found += [*names.nonlocals.values(), *names.globals.values(), fn.__defaults__]
    layers = []
    while found:
        item = found.pop(0)
        if isinstance(item, list | tuple | dict):
            found[:0] = item.values() if isinstance(item, dict) else item
        elif isinstance(item, keras.Layer):
            layers.append(item)
    return layers
