"""The values of Keras's variables: inside a trace, and saved to be put back."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np

from zoo.backend import keras_private
from zoo.backend.interface import Tensor


def variable_of(variable: keras.Variable) -> Any:
    """What holds its value. JAX has no variables of its own."""
    return variable


def values_of(variables: Iterable[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def assign(variables: Iterable[keras.Variable], values: Iterable[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def scope(variables: Iterable[keras.Variable], values: Iterable[Tensor]) -> keras.StatelessScope:
    """A context in which these variables have these values, and the others those that they have now."""
    new, outer = keras.StatelessScope(collect_losses=True, initialize_variables=False), keras_private.current_scope()
    new.state_mapping.update(outer.state_mapping if outer else {})
    new.state_mapping.update(zip(map(id, variables), values, strict=True))
    return new


class Snapshot:
    """The values of variables, kept on the host. As a context, it puts them back at the end."""

    def __init__(self, variables: Iterable[keras.Variable] = ()) -> None:
        self._saved: dict[int, tuple[keras.Variable, np.ndarray]] = {}
        for variable in variables:
            self.add(variable)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __iter__(self) -> Iterator[tuple[keras.Variable, np.ndarray]]:
        return iter(list(self._saved.values()))

    def add(self, variable: keras.Variable) -> None:
        if id(variable) not in self._saved:
            self._saved[id(variable)] = variable, np.array(keras_private.stored_value(variable))

    def restore(self) -> None:
        for variable, value in self:
            variable.assign(value)

    def adding_all_used(self) -> contextlib.AbstractContextManager[Any]:
        """Record which variables the code changes while it runs, because `layer.variables` omits some."""

        def noted(variable: keras.Variable, value: Tensor) -> Any:
            if keras_private.current_scope() is None:
                self.add(variable)
            return plain(variable, value)

        plain = keras.Variable.assign
        return mock.patch.object(keras.Variable, "assign", noted)
