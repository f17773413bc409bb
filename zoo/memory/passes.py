"""One forward and backward pass of a model, which can be run again and again from the same state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import keras
import numpy as np

from zoo.backend import Tensor, autodiff, keras_private, keras_training, programs, state, steps, structure, tensors
from zoo.engine import dry_run, replay
from zoo.memory.difference import Arrays
from zoo.views.model import in_slices

Mode = Literal["eager", "graph", "xla"]
Values = dict[str, np.ndarray]  # of the variables, by name
Results = dict[str, Arrays]  # by kind

KINDS = ("outputs", "weight_gradients", "input_gradients", "losses", "state")


@dataclasses.dataclass(frozen=True)
class OwnLoss:
    """What `fit` would differentiate."""

    function: Any  # from `keras_training.compiled_loss`
    targets: Any
    sample_weight: Any
    scale: float  # of the gradients, which would vanish in float16 without one


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pass:
    """It differentiates a projection of the model's outputs and added losses, or else its own `loss`."""

    model: keras.Layer
    variables: dict[str, keras.Variable]
    x: Any
    mode: Mode
    training: bool
    snapshot: state.Snapshot
    recomputes: bool = True
    loss: OwnLoss | None = None
    _nesting: list[Any] = dataclasses.field(default_factory=list, init=False)  # of the outputs, once they are known

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        return structure.split(self.x)[1]

    @functools.cached_property
    def program(self) -> Any:
        """The pass as a traced function, also in eager mode."""
        with self._running_python():
            return programs.trace(self._compute, self.inputs, self.mode == "xla", [*self.variables.values()])

    def run(self, values: Values, program: Callable[..., Any] | None = None, inputs: Sequence[Any] = ()) -> Results:
        """From the snapshot and these values. A `program` or `inputs` take the place of the pass's own."""
        program = program or (self._compute if self.mode == "eager" else self.program)
        self.snapshot.restore()
        for name, variable in self.variables.items():
            variable.assign(values[name])
        with self._running_python():
            results = program(*(inputs or self.inputs))
        arrays = {
            kind: {name: None if x is None else np.asarray(x) for name, x in group.items()}
            for kind, group in results.items()
        }
        return {**{kind: {} for kind in KINDS}, **arrays, "state": self._changes(values)}

    def symbolic_outputs(self, results: Results) -> Any:
        """In the shapes of a real run, some of whose sizes Keras could not infer."""
        arrays = (
            results["outputs"].get(_name("output", path)) for path, _ in keras.tree.flatten_with_path(self._nesting[0])
        )
        symbols = [None if y is None else keras.KerasTensor(y.shape, tensors.dtype_of(y)) for y in arrays]
        return keras.tree.pack_sequence_as(self._nesting[0], symbols)

    @contextlib.contextmanager
    def _running_python(self) -> Iterator[None]:
        with self.snapshot.adding_all_used(), dry_run.python_undone([self.model]), contextlib.ExitStack() as switches:
            if not self.recomputes:
                switches.enter_context(replay.disabled())
                switches.enter_context(autodiff.recompute_grad_disabled())
            yield

    def _compute(self, *inputs: Tensor) -> dict[str, dict[str, Tensor | None]]:
        x = structure.join(structure.split(self.x)[0], inputs)

        def computed() -> dict[str, dict[str, Tensor | None]]:
            results = self._step(x) if has_only_a_step(self.model) else self._call(x)
            return keras.tree.map_structure(lambda y: None if y is None else tensors.dense(y), results)

        return in_slices(self.model, computed, x, forced=True)

    def _call(self, x: Any) -> dict[str, Any]:
        model, loss = self.model, self.loss
        trainable = set(map(id, model.trainable_weights))
        weights = {name: variable for name, variable in self.variables.items() if id(variable) in trainable}
        watched = {name: each for name, each in _by_path("input", x).items() if autodiff.is_differentiable(each)}
        skeleton, given = structure.split(x)

        def forward(*varied: Tensor) -> tuple[Tensor, dict[str, Any]]:
            replaced = dict(zip(map(id, watched.values()), varied, strict=True))
            x = structure.join(skeleton, [replaced.get(id(each), each) for each in given])
            outputs = model(x, training=self.training)
            if loss is None:
                losses, self._nesting[:] = model.losses, [keras.tree.map_structure(lambda _: 0, outputs)]
                results = {"outputs": _by_path("output", outputs), "losses": _by_path("loss", losses)}
                return tensors.arbitrary_loss(outputs, losses), results
            # Nothing else reads the outputs, so that logits are in tiles here if they are in `fit`.
            with keras_training.compiled_with(model, getattr(model, "optimizer", None), loss.function, None):
                value = keras_private.loss_of_step(model, x, loss.targets, outputs, loss.sample_weight, self.training)
            return value * loss.scale, {"losses": {"the total": value}}

        gradients, results = autodiff.gradients_of(forward, [*weights.values()], [*watched.values()])
        of_inputs = dict(zip(watched, gradients[len(weights) :], strict=True))
        return {
            "weight_gradients": dict(zip(weights, gradients, strict=False)),
            "input_gradients": of_inputs,
            **results,
        }

    def _step(self, data: Any) -> dict[str, Any]:
        with keras_training.intercepting_updates(self.model) as updates:
            logs = steps.take(self.model, data)
        names = {id(variable): name for name, variable in self.variables.items()}
        gradients = {f"{names.get(id(w), w.name)} (update {i})": g for i, (g, w) in enumerate(updates)}
        return {"weight_gradients": gradients, "outputs": _by_path("result", logs)}

    def _changes(self, values: Values) -> Arrays:
        """A moving average moves little in one step, so a second update shows only in the change."""
        names = {id(state.variable_of(variable)): name for name, variable in self.variables.items()}
        changes = {}
        for index, (variable, saved) in enumerate(self.snapshot):
            name = names.get(id(variable), f"{variable.name.removesuffix(':0')} (untracked, {index})")
            before, after = np.asarray(values.get(name, saved)), np.asarray(variable.numpy())
            if not np.array_equal(before, after):
                changes[name] = after if after.dtype.kind in "bOSU" else after - before
        return changes


def of_kind(kind: str, *results: Results) -> list[Arrays]:
    """That kind of each. A variable that only some of the passes changed has changed by zero in the others."""
    changed = (pair for each in results for pair in each[kind].items()) if kind == "state" else ()
    zeros = {name: np.zeros_like(change) for name, change in changed}
    return [{**zeros, **each[kind]} for each in results]


def has_only_a_step(model: keras.Layer) -> bool:
    return isinstance(model, keras.Model) and not keras_private.has_call(model)


def _by_path(kind: str, nested: Any) -> dict[str, Tensor]:
    """The tensors of a structure, under names such as "output['logits']"."""
    named = {}
    for path, leaf in keras.tree.flatten_with_path(nested):
        for index, tensor in enumerate(structure.split(leaf)[1]):  # a ragged tensor has several parts
            named[_name(kind, path) + (f" (part {index})" if index else "")] = tensor
    return named


def _name(kind: str, path: Sequence[Any]) -> str:
    return kind + "".join(f"[{key!r}]" for key in path)
