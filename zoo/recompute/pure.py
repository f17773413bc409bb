"""Stateful Keras code as a pure function, which can be run twice.

A layer reads and writes variables (weights, moving statistics, seeds) and adds losses. Inside a `Scope` all of that
is intercepted: reads are served from tensors, and writes and losses are only noted. The first run finds out which
variables matter, since `layer.variables` misses the global seed and generators that no layer tracks. Its writes are
committed once. A replay gets the values that the first run read, so it draws the same dropout masks and sees the same
statistics, and its writes are dropped.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras

from zoo.backend import autodiff, order, tracing
from zoo.backend.autodiff import Tensor
from zoo.recompute import adapters

Tensors = dict[Any, Tensor]  # by any hashable name


class NotReplayableError(ValueError):
    """Running this code a second time would not give the same result."""


def refusal(name: str, reason: str) -> NotReplayableError:
    return NotReplayableError(
        f"Cannot recompute {name!r} exactly: it {reason}. Change that, or leave it outside the recomputed part."
    )


class Scope(keras.StatelessScope):
    """Serves each variable from `read(variable)`, and notes writes and losses instead of applying them."""

    def __init__(self, read: Callable[[keras.Variable], Tensor]) -> None:
        super().__init__(collect_losses=True)
        self.writes: dict[int, tuple[keras.Variable, Tensor]] = {}
        self.hazard: str | None = None
        self._read = read
        self._graph = tracing.current_graph()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if not tracing.in_control_flow_of(self._graph):
            # The function would keep today's values as constants, also for later calls outside any scope.
            self._refuse(f"uses the weight {variable.name!r} inside a tf.function of its own")
        if id(variable) not in self.state_mapping:
            with self._graph.as_default() if self._graph is not tracing.current_graph() else contextlib.nullcontext():
                self.state_mapping[id(variable)] = self._read(variable)
        return self.state_mapping[id(variable)]

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update
        if tracing.current_graph() is not self._graph:
            self._refuse(f"assigns to {variable.path!r} inside a cond, a loop or a tf.function")
        value = autodiff.detach(value.value if isinstance(value, keras.Variable) else value)
        self.writes[id(variable)] = (variable, value)
        if variable.trainable and autodiff.is_differentiable(value):
            # As with a real assignment, later reads send their gradient to the variable, not into the value.
            old = self.get_current_value(variable)
            value = value + (old - autodiff.detach(old))
        self.state_mapping[id(variable)] = value

    def _refuse(self, reason: str) -> None:
        self.hazard = reason  # Keras rewrites the message on its way out of each layer
        raise refusal(adapters.current_path(), reason)


class _FirstRun(Scope):
    """Marks the run of a step on which no gradient is taken."""


def in_first_run() -> bool:
    return isinstance(adapters.current_scope(), _FirstRun)


@dataclasses.dataclass(frozen=True)
class Step:
    """A function from named tensors to named tensors that may call `layers`."""

    fn: Callable[[Tensors], Tensors]
    layers: Sequence[keras.Layer]
    name: str
    firm: bool = False  # whether its replay needs a firm barrier: see `order.barrier`

    def run(self, inputs: Tensors) -> tuple[Tensors, "Record"]:
        """Run it out of every tape's sight, and commit its writes."""
        outer, ambience = adapters.current_scope(), adapters.Ambience.current()
        reads: list[tuple[keras.Variable, Tensor]] = []
        hazards: list[NotReplayableError] = []

        def read(variable: keras.Variable) -> Tensor:
            # A seed must wait for the inputs, or a graph draws every dropout mask of the model at once.
            early = [] if keras.backend.is_float_dtype(adapters.stored_dtype(variable)) else list(inputs.values())
            with watch.paused(), order.not_before(early):
                value = outer.get_current_value(variable) if outer else None
                value = autodiff.read(adapters.stored_value(variable) if value is None else value)
                reads.append((variable, value))
                return order.firmly_after([autodiff.detach(value)], list(detached.values()) if self.firm else [])[0]

        def observe(op: tracing.Op) -> None:
            if reason := tracing.side_effect(op):
                hazards.append(refusal(adapters.current_path() or self.name, reason))

        with tracing.Watch(observe) as watch, _FirstRun(read) as scope:
            with watch.paused():
                detached = {key: autodiff.detach(x) for key, x in inputs.items()}
            outputs = self.fn(detached)
        if hazards:
            raise hazards[0]
        for variable, value in scope.writes.values():
            variable.assign(value)
        losses = [(adapters.pop_loss_owner(loss, list(self.layers)), loss) for loss in scope.losses]
        trainable = [i for i, (variable, x) in enumerate(reads) if variable.trainable and autodiff.is_differentiable(x)]
        return outputs, Record(self, ambience, reads, trainable, list(watch.captured.values()), list(outputs), losses)


@dataclasses.dataclass
class Record:
    """All that a replay needs besides the step's inputs."""

    step: Step
    ambience: adapters.Ambience
    reads: list[tuple[keras.Variable, Tensor]]
    trainable: list[int]  # which of the reads get a gradient
    captured: list[Tensor]  # tensors that the step reached through a closure
    output_keys: list[Hashable]
    losses: list[tuple[keras.Layer | None, Tensor]]

    def replay(self, inputs: Tensors, values: Sequence[Tensor]) -> list[Tensor]:
        """Run the step again, with `values` in place of what it read. Returns its outputs, then its losses."""
        by_variable = {id(variable): value for (variable, _), value in zip(self.reads, values, strict=True)}

        def read(variable: keras.Variable) -> Tensor:
            if id(variable) not in by_variable:
                raise refusal(self.step.name, f"read {variable.path!r} only when it was run again")
            return by_variable[id(variable)]

        with self.ambience.restored(), Scope(read) as scope:
            outputs = self.step.fn(inputs)
        for loss in scope.losses:
            adapters.pop_loss_owner(loss, list(self.step.layers))
        if list(outputs) != self.output_keys or len(scope.losses) != len(self.losses):
            raise refusal(self.step.name, "returned other outputs or losses when it was run again")
        return [*outputs.values(), *scope.losses]
