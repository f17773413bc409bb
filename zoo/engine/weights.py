"""Keras layers as a function of their weights' values, for a loop that runs them in both passes.

The forward loop notes the values that it reads. The backward loop runs on those, and on the layers' settings of that
time, although the weights may have been updated or frozen in between.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras

from zoo.backend import Tensor, autodiff, keras_private, tracing
from zoo.engine.errors import refusal


class Weights:
    """The variables that `layers` read inside `recording`, and the values that they had."""

    def __init__(self, layers: Sequence[keras.Layer], name: str) -> None:
        self.variables: list[keras.Variable] = []
        self.values: list[Tensor] = []
        self.name, self._call_state = name, keras_private.CallState.current()
        self._settings = keras_private.Attributes(layers)

    def recording(self) -> keras.StatelessScope:
        """A context whose reads are on the open tapes, while what is computed from them is not."""
        outer = keras_private.current_scope()

        def read(variable: keras.Variable) -> Tensor:
            value = outer.get_current_value(variable) if outer else None
            self.variables.append(variable)
            self.values.append(autodiff.read(keras_private.stored_value(variable) if value is None else value))
            return autodiff.detach(self.values[-1])

        return _ReadOnlyScope(read, self.name)

    @contextlib.contextmanager
    def replaced_by(self, values: Sequence[Tensor]) -> Iterator[None]:
        by_variable = dict(zip(map(id, self.variables), values, strict=True))
        scope = _ReadOnlyScope(lambda variable: by_variable[id(variable)], self.name)
        with self._call_state.restored(), self._settings.restored(), scope:
            yield


class _ReadOnlyScope(keras.StatelessScope):
    """Serves each variable from `read(variable)`, which runs once and outside any loop."""

    def __init__(self, read: Callable[[keras.Variable], Tensor], name: str) -> None:
        super().__init__(collect_losses=True)
        self._read, self._name, self._outside = read, name, tracing.here()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if id(variable) not in self.state_mapping:
            with self._outside():
                self.state_mapping[id(variable)] = self._read(variable)
        return autodiff.copy(self.state_mapping[id(variable)])

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        raise refusal(self._name, f"changes {update[0].path!r}, and would for every tile")

    def add_loss(self, loss: Tensor) -> None:
        raise refusal(self._name, "adds a loss, and would for every tile")
