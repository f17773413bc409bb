"""Saving the values of variables, and putting them back."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from zoo.backend import keras_private
from zoo.backend.tf.probing import probe


def variable_of(variable: keras.Variable) -> Any:
    """What holds its value."""
    return keras_private.stored_value(variable)


class Snapshot:
    """The values of `tf.Variable`s, kept on the host. As a context, it puts them back at the end."""

    def __init__(self, variables: Iterable[tf.Variable] = ()) -> None:
        self._saved: dict[int, tuple[tf.Variable, np.ndarray]] = {}
        self._reading = False
        for variable in variables:
            self.add(variable)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __iter__(self) -> Iterator[tuple[tf.Variable, np.ndarray]]:
        return iter(list(self._saved.values()))

    def add(self, variable: tf.Variable) -> None:
        """Note the variable's present value, unless an earlier one is known."""
        if id(variable) in self._saved or self._reading:
            return
        self._reading = True
        try:
            with tf.init_scope():
                self._saved[id(variable)] = variable, np.asarray(variable.numpy())
        finally:
            self._reading = False

    def restore(self) -> None:
        for variable, value in self:
            variable.assign(value)

    def adding_all_used(self) -> contextlib.AbstractContextManager[None]:
        """Record which variables the code uses while it runs, because `layer.variables` omits some."""
        _require_handles_to_show()
        return self._watching_handles()

    @contextlib.contextmanager
    def _watching_handles(self) -> Iterator[None]:
        def handle(variable: Any) -> Any:  # every read and write asks for it
            if type(variable).__name__ != "_UnreadVariable":  # what `assign` returns: a view of another
                self.add(variable)
            return original.fget(variable)

        original = BaseResourceVariable.handle
        with mock.patch.object(BaseResourceVariable, "handle", property(handle)):
            yield


@probe("measuring a model would change the variables that no layer tracks")
def _require_handles_to_show() -> bool:
    variable = tf.Variable(0.0)
    with Snapshot() as snapshot, snapshot._watching_handles():
        variable.assign_add(1.0)
    return variable.numpy() == 0
