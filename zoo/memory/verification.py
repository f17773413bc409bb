"""`zoo.verify`: one training pass with recomputation and one without, compared."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, get_args

import keras
import numpy as np

from zoo.backend import (
    Tensor,
    autodiff,
    devices,
    keras_private,
    keras_training,
    programs,
    replay_count,
    state,
    structure,
    tensors,
)
from zoo.memory.difference import PRECISIONS, Arrays, Difference, Precision, difference
from zoo.recompute.engine import sweep
from zoo.recompute.planning import dry_run

Mode = Literal["eager", "graph", "xla"]
Results = dict[str, Arrays]

_KINDS = ("outputs", "weight_gradients", "input_gradients", "losses", "state")
_NUDGES = 3
_LARGEST_NUDGE = 16  # times the usual one


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """How a model's pass differs from the plain one. `state` compares the changes to variables, seeds included."""

    model: str
    mode: Mode
    outputs: Difference
    weight_gradients: Difference
    input_gradients: Difference
    losses: Difference
    state: Difference
    replayed_segments: int = 0  # by the zoo, in the model's pass
    note: str | None = None

    @property
    def ok(self) -> bool:
        return all(getattr(self, kind).ok for kind in _KINDS)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "equals the plain pass up to rounding" if self.ok else "FAILS against the plain pass"
        lines = (f"  {kind.replace('_', ' '):<17} {getattr(self, kind)}" for kind in _KINDS)
        notes = [f"  {self.note}"] if self.note else []
        return "\n".join([f"{self.model} {verdict} ({self.mode} mode)", *lines, f"  {self._replays()}", *notes])

    def _replays(self) -> str:
        if self.replayed_segments:
            return f"{'replayed':<17} {self.replayed_segments} segment{'s' * (self.replayed_segments > 1)}"
        return (
            "The zoo recomputed nothing, so there was no policy to verify. A model that is rebuilt from the layers of "
            "a checkpointed one has none: call zoo.checkpoint on it."
        )


def verify(
    model: keras.Layer,
    x: Any,
    *,
    reference: keras.Layer | None = None,
    mode: Mode | None = None,
    training: bool = True,
) -> Verification:
    """Check that recomputation changes no output, gradient, added loss or state. The model is left as it was.

    The plain pass is that of the same model with all recomputation off, `tf.recompute_grad` and `keras.remat` included.
    Both passes run without TensorFloat-32, whose rounding is as large as the faults that this looks for.

    Args:
        x: A batch of inputs. A small one will do, but the plain pass must fit in memory. A model that has a
            `train_step` and no `call` gets it as that step's data, and its optimizers' gradients are compared.
        reference: A model to compare with instead. It is run on `model`'s weights and seeds, paired in order.
        mode: "eager", "graph" or "xla"; by default, as `fit` would run the model.

    >>> from zoo import Recompute
    >>> block = keras.Sequential([keras.layers.Dense(16), keras.layers.Dropout(0.5)])
    >>> verify(keras.Sequential([keras.Input((8,)), Recompute(block)]), np.ones((4, 8))).ok
    True
    """
    models = [model] if reference is None else [model, reference]
    if not all(isinstance(each, keras.Layer) for each in models):
        raise TypeError(f"verify takes Keras models or layers, not {' and '.join(type(m).__name__ for m in models)}.")
    mode = mode or _mode_of(model)
    if mode not in get_args(Mode):
        raise ValueError(f'Unknown mode {mode!r}. Use "eager", "graph" or "xla".')
    x = keras.tree.map_structure(_as_tensor, x)
    precision = _precision(model)

    with keras_private.keeping_losses(*models), devices.full_float32(), state.Snapshot() as snapshot:
        for each in models:
            if not each.built and not _has_only_a_step(each):
                keras_private.symbolic_result(each, (x,), {})
        own = _named(model.variables)
        theirs = own if reference is None else _paired(own, model, reference)
        for variable in [*own.values(), *theirs.values(), keras_private.global_seed()]:
            snapshot.add(keras_private.stored_value(variable))
        values = {name: variable.numpy() for name, variable in own.items()}

        remat = keras_private.built_in_remat_scope(model)
        with replay_count.counting() as replayed:
            try:
                actual = _Pass(model, own, x, mode, training, snapshot).run(values)
            except ValueError as error:
                if remat:
                    raise ValueError(f"{model.name!r} cannot run in {mode} mode. {remat}") from error
                raise
        with contextlib.ExitStack() as switches:
            if reference is None:
                switches.enter_context(sweep.disabled())
                switches.enter_context(autodiff.recompute_grad_disabled())
            plain = _Pass(models[-1], theirs, x, mode, training, snapshot)
            expected = plain.run(values)
            nudged: list[Results] = []
            found = _differences(actual, expected, precision, nudged)
            while not all(each.ok for each in found.values()) and len(nudged) < _NUDGES:
                size = _nudge_size(found["outputs"].error, expected, nudged, precision)
                nudged.append(plain.run(_nudged(values, size, seed=len(nudged))))
                found = _differences(actual, expected, precision, nudged)
    return Verification(model=model.name, mode=mode, replayed_segments=len(replayed), note=remat, **found)


class _Pass:
    """A forward and backward pass, which always starts from the snapshot."""

    def __init__(
        self,
        model: keras.Layer,
        variables: dict[str, keras.Variable],
        x: Any,
        mode: Mode,
        training: bool,
        snapshot: state.Snapshot,
    ) -> None:
        self._model, self._variables, self._snapshot = model, variables, snapshot
        skeleton, self._inputs = structure.split(x)
        trainable = set(map(id, model.trainable_weights))
        weights = {name: keras_private.stored_value(v) for name, v in variables.items() if id(v) in trainable}

        def compute(*inputs: Tensor) -> dict[str, dict[str, Tensor | None]]:
            x = structure.join(skeleton, inputs)
            watched = {name: each for name, each in _by_path("input", x).items() if autodiff.is_differentiable(each)}

            def forward() -> tuple[Tensor, dict[str, Any]]:
                outputs, losses = model(x, training=training), model.losses
                results = {"outputs": _by_path("output", outputs), "losses": _by_path("loss", losses)}
                return tensors.arbitrary_loss(outputs, losses), results

            sources = {"weight_gradients": weights, "input_gradients": watched}
            gradients, results = autodiff.gradients_of(forward, keras.tree.flatten(sources))
            return {**keras.tree.pack_sequence_as(sources, gradients), **results}

        def take_step(*inputs: Tensor) -> dict[str, dict[str, Tensor | None]]:
            with keras_training.intercepting_updates(model) as updates:
                logs = model.train_step(structure.join(skeleton, inputs))
            names = {id(variable): name for name, variable in variables.items()}
            gradients = {f"{names.get(id(w), w.name)} (update {i})": g for i, (g, w) in enumerate(updates)}
            outputs = _by_path("result", logs)
            return {"weight_gradients": gradients, "input_gradients": {}, "outputs": outputs, "losses": {}}

        self._compute = take_step if _has_only_a_step(model) else compute
        if mode != "eager":
            with snapshot.adding_all_used(), dry_run.python_undone([model]):
                self._compute = programs.trace(self._compute, self._inputs, xla=mode == "xla")

    def run(self, values: dict[str, np.ndarray]) -> Results:
        self._snapshot.restore()
        for name, variable in self._variables.items():
            variable.assign(values[name])
        with self._snapshot.adding_all_used(), dry_run.python_undone([self._model]):
            results = self._compute(*self._inputs)
        arrays = {kind: {name: _as_array(x) for name, x in group.items()} for kind, group in results.items()}
        return {**arrays, "state": self._changes(values)}

    def _changes(self, values: dict[str, np.ndarray]) -> Arrays:
        """A moving average moves little in one step, so a second update shows only in the change."""
        names = {id(keras_private.stored_value(variable)): name for name, variable in self._variables.items()}
        changes = {}
        for index, (variable, saved) in enumerate(self._snapshot):
            name = names.get(id(variable), f"{variable.name.removesuffix(':0')} (untracked, {index})")
            before, after = np.asarray(values.get(name, saved)), np.asarray(variable.numpy())
            if not np.array_equal(before, after):
                changes[name] = after - before if variable.dtype.is_numeric else after
        return changes


def _differences(
    actual: Results, expected: Results, precision: Precision, nudged: list[Results]
) -> dict[str, Difference]:
    """A variable that only one pass changed has changed by zero in the other."""
    changes = {**actual["state"], **expected["state"]}
    zeros = {name: np.zeros_like(change) for name, change in changes.items()}
    actual, expected, *nudged = ({**each, "state": {**zeros, **each["state"]}} for each in (actual, expected, *nudged))
    return {kind: difference(actual[kind], expected[kind], precision, [n[kind] for n in nudged]) for kind in _KINDS}


def _has_only_a_step(model: keras.Layer) -> bool:
    return isinstance(model, keras.Model) and not keras_private.has_call(model)


def _mode_of(model: keras.Layer) -> Mode:
    if getattr(model, "run_eagerly", False):
        return "eager"
    return "xla" if getattr(model, "jit_compile", False) else "graph"


def _precision(model: keras.Layer) -> Precision:
    """That of the coarsest type in which any layer computes."""
    dtypes = {
        layer.compute_dtype
        for layer in keras_private.sublayers(model)
        if not isinstance(layer, keras.layers.InputLayer)
    }
    return max((PRECISIONS.get(dtype, PRECISIONS["float32"]) for dtype in dtypes), key=lambda p: p.nudge)


def _named(variables: Iterable[keras.Variable]) -> dict[str, keras.Variable]:
    named: dict[str, keras.Variable] = {}
    for index, variable in enumerate(variables):
        named[f"{variable.path} ({index})" if variable.path in named else variable.path] = variable
    return named


def _paired(own: dict[str, keras.Variable], model: keras.Layer, reference: keras.Layer) -> dict[str, keras.Variable]:
    """The reference's variables under the names of the model's. Those that the two share pair with themselves."""

    def unshared(layer: keras.Layer, other: keras.Layer) -> list[keras.Variable]:
        shared, weights = set(map(id, other.variables)), set(map(id, layer.weights))
        variables = (variable for variable in layer.variables if id(variable) not in shared)
        return sorted(variables, key=lambda variable: (not variable.trainable, id(variable) not in weights))

    ours, theirs = unshared(model, reference), unshared(reference, model)
    if [tuple(v.shape) for v in ours] != [tuple(v.shape) for v in theirs]:
        raise ValueError(
            f"The reference {reference.name!r} must have the variables of {model.name!r}: "
            "as many, of the same shapes, in the same order, and equally trainable."
        )
    partners = {id(a): b for a, b in zip(ours, theirs, strict=True)}
    return {name: partners.get(id(variable), variable) for name, variable in own.items()}


def _nudge_size(output_error: float, expected: Results, nudged: list[Results], precision: Precision) -> float:
    """After the first, a nudge moves the outputs further than the model's own rounding did, if that was slight.

    Tiles add up a norm's statistics in another order. In a large image, that tips a few ReLUs and poolings that were
    on the edge, and each of them changes the gradients far more than the outputs. The nudges must tip some too.
    """
    if not nudged or output_error > precision.tolerance:
        return precision.nudge
    moved = difference(nudged[0]["outputs"], expected["outputs"], precision).error
    return precision.nudge * min(max(3 * output_error / moved, 1), _LARGEST_NUDGE) if moved else precision.nudge


def _nudged(values: dict[str, np.ndarray], size: float, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)

    def nudged(value: np.ndarray) -> np.ndarray:
        return (value * (1 + size * random.uniform(-1, 1, value.shape))).astype(value.dtype)

    return {name: nudged(value) if "float" in value.dtype.name else value for name, value in values.items()}


def _by_path(kind: str, nested: Any) -> dict[str, Tensor]:
    """The tensors of a structure, under names such as "output['logits']"."""
    named = {}
    for path, leaf in keras.tree.flatten_with_path(nested):
        for index, tensor in enumerate(structure.split(leaf)[1]):  # a ragged tensor has several parts
            named[kind + "".join(f"[{key!r}]" for key in path) + (f" (part {index})" if index else "")] = tensor
    return named


def _as_tensor(x: Any) -> Any:
    return tensors.dense(x) if isinstance(x, np.ndarray) else x


def _as_array(x: Tensor | None) -> np.ndarray | None:
    return None if x is None else np.asarray(tensors.dense(x).numpy())
