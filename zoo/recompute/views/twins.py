"""Stand-ins for a model and its layers: the same weights under the same names, called in another way.

A policy must not change the layer tree, because Keras keys weights files by class and nesting. So nothing is
wrapped. A stand-in is of a subclass with its original's name, and takes its original's place in a twin of the parent.
"""

from collections.abc import Callable
from typing import Any

import keras

from zoo.backend import keras_private

_classes: dict[tuple[type, type], type] = {}


def with_mixin(mixin: type, base: type) -> type:
    """A subclass that keeps the name of `base`, by which a weights file knows a nested layer."""
    if (mixin, base) not in _classes:
        members = {"__module__": mixin.__module__, "__doc__": base.__doc__}
        _classes[mixin, base] = type(base.__name__, (mixin, base), members)
    return _classes[mixin, base]


def with_children(layer: keras.Layer, cls: type, substitute: Callable[[keras.Layer], keras.Layer]) -> Any:
    """A twin of `layer` that holds `substitute(child)` wherever the original holds a child, in lists and dicts too."""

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

    return keras_private.twin(layer, cls, replaced)
