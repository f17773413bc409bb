"""`zoo.verify`: one training pass with recomputation and one without, compared."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, get_args

import keras
import numpy as np

from zoo.backend import devices, keras_private, keras_training, replay_count, state, structure, tensors
from zoo.memory import rounding
from zoo.memory.difference import Difference
from zoo.memory.passes import KINDS, Mode, OwnLoss, Pass, Results, Values, has_only_a_step
from zoo.step import samples
from zoo.views.model import plain_class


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
        return all(getattr(self, kind).ok for kind in KINDS)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        failed = [each for kind in KINDS if not (each := getattr(self, kind)).ok]
        verdict = "equals the plain pass up to rounding"
        if failed:
            verdict = (
                f"{'FAILS' if any(each.is_judged for each in failed) else 'CANNOT BE JUDGED'} against the plain pass"
            )
        lines = (f"  {kind.replace('_', ' '):<17} {getattr(self, kind)}" for kind in KINDS)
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
    targets: Any = None,
) -> Verification:
    """Check that recomputation changes no output, gradient, loss or state. The model is left as it was.

    It takes one training pass as the model is, and one with all recomputation off. It cannot turn that off inside a
    `tf.function` that was traced earlier. It compares no metrics.

    The result is `ok` if all is well, and counts the `replayed_segments`. Its `outputs`, `weight_gradients`,
    `input_gradients`, `losses` and `state` each have their own `ok`, a relative L2 `error`, and their `worst` tensor.

    Args:
        x: A batch of inputs, or a dataset whose first batch is taken. A model that has a `train_step` and no `call`
            gets it as that step's data. Of any other model, a `train_step` of its own is not run.
        reference: A model to compare with instead. It is run on `model`'s weights and seeds, paired in order.
        mode: "eager", "graph" or "xla"; by default, as `fit` would run the model.
        targets: For the loss of a compiled model, which is compared too. By default they are the dataset's, or made up.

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
    if (has_loss := _has_loss(model)) and not isinstance(models[-1], keras.Model):
        raise TypeError(f"{model.name!r} is compared through its loss, so its reference must be a keras.Model.")
    x, targets, sample_weight = _batch(model, x, targets)

    with keras_private.keeping_losses(*models), devices.full_float32(), state.Snapshot() as snapshot:
        for each in models:
            if not each.built and not has_only_a_step(each):
                keras_private.symbolic_result(each, (x,), {})
        ours = _named(model.variables)
        theirs = ours if reference is None else _paired(ours, model, reference)
        for variable in [*ours.values(), *theirs.values(), keras_private.global_seed()]:
            snapshot.add(state.variable_of(variable))
        values = {name: np.asarray(variable.numpy()) for name, variable in ours.items()}
        own = Pass(model=model, variables=ours, x=x, mode=mode, training=training, snapshot=snapshot)
        plain = dataclasses.replace(own, model=models[-1], variables=theirs, recomputes=reference is not None)
        remat = keras_private.built_in_remat_scope(model)
        try:
            found, actual, replayed = _compared(own, plain, values)
        except ValueError as error:
            if remat:
                raise ValueError(f"{model.name!r} cannot run in {mode} mode. {remat}") from error
            raise
        if has_loss:
            try:
                loss = _own_loss(model, own.symbolic_outputs(actual), targets, sample_weight)
                own, plain = (dataclasses.replace(each, loss=loss) for each in (own, plain))
                through_loss, _, with_loss = _compared(own, plain, values)
            except Exception as error:  # a user's loss may fail in any way
                if targets is None:
                    error.add_note(f"verify had no targets for the loss of {model.name!r}. Give targets=.")
                raise
            found, replayed = (
                {kind: _worse(found[kind], through_loss[kind]) for kind in KINDS},
                max(replayed, with_loss),
            )
    return Verification(model=model.name, mode=mode, replayed_segments=replayed, note=remat, **found)


def _compared(own: Pass, plain: Pass, values: Values) -> tuple[dict[str, Difference], Results, int]:
    """The differences, the results of `own`, and how many segments it replayed."""
    with replay_count.counting() as replayed:
        actual = own.run(values)
    return rounding.judged(own, plain, values, actual), actual, len(replayed)


def _batch(model: keras.Layer, x: Any, targets: Any) -> tuple[Any, Any, Any]:
    """The inputs, the targets and the sample weights, as tensors."""
    sample_weight = None
    if tensors.is_dataset(x) or isinstance(x, keras.utils.PyDataset):
        x = next(iter(x), None)
        if x is None:
            raise ValueError("The dataset is empty, so there is nothing to verify.")
        if not has_only_a_step(model):
            x, its_targets, sample_weight = keras.utils.unpack_x_y_sample_weight(x)
            targets = its_targets if targets is None else targets
    x, targets, sample_weight = keras.tree.map_structure(_as_tensor, (x, targets, sample_weight))
    for name, given in ({"x": x} if targets is None else {"x": x, "targets": targets}).items():
        if not structure.split(given)[1]:
            raise TypeError(
                f"{name}= takes arrays or tensors, and this {type(given).__name__} has none. "
                "Give a list of numbers or texts to np.array first."
            )
    if all(0 in each.shape for each in structure.split(x)[1]):
        raise ValueError("The batch is empty, so there is nothing to verify.")
    return x, targets, sample_weight


def _as_tensor(x: Any) -> Any:
    return tensors.dense(x) if isinstance(x, np.ndarray) else x


def _has_loss(model: keras.Layer) -> bool:
    """Whether it is compiled with one, or computes one itself."""
    if not getattr(model, "compiled", False) or has_only_a_step(model):
        return False
    plain: type[keras.Model] = plain_class(model)
    return model.loss is not None or plain.compute_loss is not keras.Model.compute_loss


def _own_loss(model: keras.Model, outputs: Any, targets: Any, sample_weight: Any) -> OwnLoss:
    function = keras_training.compiled_loss(model)  # a new one, since building it ties it to these targets
    shapes = [y.shape for y in keras.tree.flatten(outputs) if y is not None and y.shape]
    if targets is None and function is not None:
        targets = keras.tree.map_structure(_as_tensor, samples.targets_for(outputs, function))
    # The loss is usually a mean over rows, and the gradient of the outputs then gets a length of about one.
    rows = max((math.prod(shape[:-1]) for shape in shapes), default=1)
    return OwnLoss(function, targets, sample_weight, math.sqrt(rows))


def _worse(projected: Difference, through_loss: Difference) -> Difference:
    def rank(each: Difference) -> tuple[bool, bool, float]:
        return not each.ok, each.is_judged, each.error

    if not through_loss.ok:
        through_loss = dataclasses.replace(through_loss, problem=f"{through_loss.problem} (with the model's own loss)")
    return max(projected, through_loss, key=rank)


def _mode_of(model: keras.Layer) -> Mode:
    if getattr(model, "run_eagerly", False):
        return "eager"
    return "xla" if devices.compiles(getattr(model, "jit_compile", False)) else "graph"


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
