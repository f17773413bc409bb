"""The zoo's builders by name."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

from zoo.step.policy import suggestion

_Builder = TypeVar("_Builder", bound=Callable[..., keras.Model])
_builders: dict[str, Callable[..., keras.Model]] = {}


def register(builder: _Builder) -> _Builder:
    _builders[builder.__name__] = builder
    return builder


def list_models() -> list[str]:
    """The names that `create` takes.

    >>> "densenet121" in list_models()
    True
    """
    return sorted(_builders)


def create(name: str, /, **options: Any) -> keras.Model:
    """Call the builder of this name.

    >>> create("densenet_cifar", depth=10, checkpoint=True).output_shape
    (None, 10)
    """
    if name not in _builders:
        hint = suggestion(str(name), _builders) or f" It has: {', '.join(list_models())}."
        raise ValueError(f"The zoo has no model {name!r}.{hint}")
    return _builders[name](**options)
