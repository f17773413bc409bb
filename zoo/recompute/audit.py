"""Finding out, without running anything, what a piece of code does and whether a replay would repeat it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from zoo.backend import structure, tracing
from zoo.recompute import adapters, sweep
from zoo.recompute.pure import Scope


@dataclasses.dataclass(frozen=True)
class Audit:
    result: Any
    ops: list[tracing.Op]
    variables: list[keras.Variable]
    hazard: str | None  # a phrase about the code, such as "draws from tf.random"


def audit(fn: Callable[[], Any], owners: Sequence[Any]) -> Audit:
    """Trace `fn()` into the current scratch graph. `owners` are the layers and functions that it calls.

    Code that is not Keras's or ours is traced again. A replay runs its Python again, so whatever differs between two
    traces (NumPy's randomness, a counter) would differ in the replay. The layers' attributes are put back afterwards.
    """
    layers = [owner for owner in owners if isinstance(owner, keras.Layer)]
    parts = [*owners, *(inner for layer in layers for inner in adapters.sublayers(layer))]
    foreign = [part for part in parts if is_foreign(part)]
    attributes = [(vars(part), dict(vars(part))) for part in foreign if isinstance(part, keras.Layer) and part.built]
    try:
        # A first call may differ from all later ones: it builds layers, and captures tensors.
        previous = None
        for _ in range(3):
            found = _trace(fn, layers, [now for now, _ in attributes])
            if found.hazard or not foreign or (fingerprint := tracing.fingerprint(found.ops)) == previous:
                return found
            previous = fingerprint
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)
    hazard = "computes something else each time its Python runs (NumPy's or Python's randomness, or a counter)"
    return dataclasses.replace(found, hazard=hazard)


def hazard_of_call(fn: Callable[[Any], Any], arguments: Any, owners: Sequence[Any]) -> str | None:
    """Why `fn(arguments)` could not be replayed, if a trace on stand-ins for its tensors shows a reason."""
    skeleton, tensors = structure.split(arguments)
    try:
        with adapters.Ambience.current().restored(), tracing.scratch_graph():
            stand_ins = structure.join(skeleton, [tracing.placeholder(x.shape, x.dtype) for x in tensors])
            return audit(lambda: fn(stand_ins), owners).hazard
    except Exception:  # it runs only eagerly, or the real call is about to fail with a better message
        return None


def _trace(fn: Callable[[], Any], layers: list[keras.Layer], attributes: list[dict[str, Any]]) -> Audit:
    ops: list[tracing.Op] = []
    variables: list[keras.Variable] = []

    def read(variable: keras.Variable) -> Any:
        variables.append(variable)
        with watch.paused():
            return tracing.placeholder(variable.shape, adapters.stored_dtype(variable))

    with sweep.disabled(), tracing.Watch(ops.append) as watch, Scope(read) as scope:
        try:
            result = fn()
        except Exception:
            if scope.hazard is None:
                raise
            return Audit(None, ops, variables, scope.hazard)
    for loss in scope.losses:
        adapters.pop_loss_owner(loss, layers)
    hazards = [reason for op in ops if (reason := tracing.side_effect(op))]
    hazards += [
        f"stores a tensor in its attribute {name!r}, through which no gradient would flow"
        for attribute in attributes
        for name, value in attribute.items()
        if any(map(watch.is_new, keras.tree.flatten(value)))
    ]
    return Audit(result, ops, variables, hazards[0] if hazards else None)


def is_foreign(part: Any) -> bool:
    """Whether calling it runs code that is neither Keras's nor ours."""
    if isinstance(part, keras.layers.Lambda):
        return True
    code = [type(part) if isinstance(part, keras.Operation) else part, getattr(part, "activation", None)]
    return any(callable(c) and not str(getattr(c, "__module__", "")).startswith(("keras.", "zoo.")) for c in code)
