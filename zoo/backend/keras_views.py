"""Views: other objects for a Keras model or layer, with the same weights under the same names.

A policy must not change the layer tree, because Keras keys weights files by class and nesting. So nothing is wrapped.
A view is of a subclass that has its original's name, and it takes its original's place in a view of the parent.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.saving import object_registration
from keras.src.utils import tracking

from zoo.backend.compatibility import require_keras


def view(layer: Any, cls: type | None = None, replace: Callable[[Any], Any] = lambda value: value) -> Any:
    """Another object for the same layer, optionally of a subclass: same sublayers, weights, losses and settings.

    Its attributes can be set, and it can be called and compiled, without a trace on the original. Each of its
    attributes starts as `replace` of the original's.
    """
    other: Any = object.__new__(cls or type(layer))
    state = vars(other)
    state.update({k: replace(copy.copy(v) if type(v) in (list, dict, set) else v) for k, v in vars(layer).items()})
    state.update(_losses=layer._losses, _loss_ids=layer._loss_ids, _inbound_nodes=[], _outbound_nodes=[])
    if isinstance(layer, keras.Model):
        state.update(train_function=None, test_function=None, predict_function=None)
    stores = {name: (test, state[f"_{name}"]) for name, (test, _) in layer._tracker.config.items()}
    tracker = state["_tracker"] = tracking.Tracker(stores, layer._tracker.exclusions)
    tracker.stored_ids = copy.deepcopy(layer._tracker.stored_ids)
    if layer._tracker.locked:
        tracker.lock(layer._tracker._lock_violation_msg)
    return other


def with_graph_runner(model: Any, run: Any, cls: type | None = None) -> Any:
    """A view of a Functional or Sequential model whose graph is run by `run`; None restores Keras's.

    Everything else about a call stays Keras's: input checks and casts, masks, and the call context. `run` gets the flat
    inputs and, in Keras 3.13, a function that wraps each layer to force the model's `training` on it. If `run`
    returns None, Keras runs the graph.
    """
    require_keras("_run_through_graph")
    other = view(model, cls)
    if isinstance(model, keras.Sequential):
        vars(other)["_functional"] = with_graph_runner(model._functional, run)
        return other

    def run_through_graph(inputs: Any, **options: Any) -> Any:
        flat = keras.tree.flatten(inputs)
        is_shape_inference = any(isinstance(x, keras.KerasTensor) for x in flat)
        outputs = None if is_shape_inference else run(flat, options.get("operation_fn"))
        return Functional._run_through_graph(model, inputs, **options) if outputs is None else outputs

    vars(other).pop("_run_through_graph", None)
    if run is not None:
        vars(other)["_run_through_graph"] = run_through_graph
    return other


def entry_of(model: Any) -> Any:
    """A view that does what calling `model` does before its first layer, on inputs of any size, and returns them."""
    require_keras("_manual_input_spec")
    entry = with_graph_runner(model, lambda inputs, _: inputs)
    vars(entry).update(_manual_input_spec=None, _input_spec=None)
    return entry


def alias(layer: keras.Layer, cls: type) -> Any:
    """The layer as an instance of a subclass. The two share all of their attributes, now and later."""
    other: Any = object.__new__(cls)
    object.__setattr__(other, "__dict__", vars(layer))
    return other


@dataclasses.dataclass(frozen=True)
class Origin:
    """Holds the layer that a view was made from, where Keras will not find it and save its weights twice."""

    layer: keras.Layer


class FrozenWithOriginal:
    """For a view with an origin: freezing either one freezes both, as it does the layers that they share."""

    _origin: "Origin"

    @property
    def _trainable(self) -> bool:
        return self._origin.layer._trainable

    @_trainable.setter
    def _trainable(self, value: bool) -> None:
        self._origin.layer._trainable = value


def copy_frozen(source: keras.Layer, target: keras.Layer) -> None:
    """Unlike setting `trainable`, this leaves the sublayers alone."""
    vars(target)["_trainable"] = source._trainable


def saved_as(registered: type, cls: type) -> type:
    """Have Keras save instances of `cls` under the name of `registered`, which stays the class that loads them."""
    object_registration.GLOBAL_CUSTOM_NAMES[cls] = keras.saving.get_registered_name(registered)
    return cls


@functools.cache
def with_mixin(mixin: type, base: type) -> type:
    """A subclass that keeps the name of `base`, by which a weights file knows a nested layer."""
    return type(base.__name__, (mixin, base), {"__module__": mixin.__module__, "__doc__": base.__doc__})


def with_children(layer: keras.Layer, cls: type, substitute: Callable[[keras.Layer], keras.Layer]) -> Any:
    """A view of `layer` that holds `substitute(child)` wherever the original holds a child, in lists and dicts too."""

    def replaced(value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return value if value is layer else substitute(value)
        if not isinstance(value, list | tuple | dict):
            return value
        old = list(value.values() if isinstance(value, dict) else value)
        new = [replaced(item) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, new, strict=True))
        return value._make(new) if hasattr(value, "_make") else tuple(new) if isinstance(value, tuple) else new

    return view(layer, cls, replaced)
