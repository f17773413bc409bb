"""The engine's only contact with Keras's private names."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.common.variables import initialize_all_variables
from keras.src.layers.layer import CallContext
from keras.src.models.functional import Functional
from keras.src.random.seed_generator import global_seed_generator
from keras.src.saving import object_registration
from keras.src.utils import tracking

from zoo.backend.compatibility import require_keras

__all__ = [
    "Functional",
    "get_keras_mask",
    "global_seed_generator",
    "in_symbolic_scope",
    "set_keras_mask",
]

_CALL, _AUTOCAST, _STATELESS = "current_call_ctx", "autocast_scope", "stateless_scope"


@contextlib.contextmanager
def _globals(values: dict[str, Any]) -> Iterator[None]:
    before = {name: global_state.get_global_attribute(name) for name in values}
    try:
        for name, value in values.items():
            global_state.set_global_attribute(name, value)
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


@dataclasses.dataclass(frozen=True)
class CallState:
    """What a layer inherits from its callers without an argument: `training` and its like, and the autocast dtype."""

    arguments: dict[str, Any]
    autocast: Any = None

    @classmethod
    def current(cls) -> "CallState":
        require_keras(_CALL, _AUTOCAST)
        call = global_state.get_global_attribute(_CALL)
        arguments = {name: value for name, value in vars(call).items() if name != "entry_layer"} if call else {}
        return cls(arguments, global_state.get_global_attribute(_AUTOCAST))

    def restored(self) -> contextlib.AbstractContextManager[None]:
        # With no entry layer, no layer takes itself for the outermost call and clears its losses.
        call = CallContext(entry_layer=None)
        vars(call).update(self.arguments)
        return _globals({_CALL: call, _AUTOCAST: self.autocast})


def current_scope() -> Any:
    require_keras(_STATELESS)
    return global_state.get_global_attribute(_STATELESS)


def stored_value(variable: keras.Variable) -> Any:
    """The backend's variable behind a Keras one, whatever scopes are open."""
    if variable._value is None:  # made inside a scope, as the global seed generator can be
        with _globals({_STATELESS: None}):
            initialize_all_variables()
    return variable._value


def stored_dtype(variable: keras.Variable) -> str:
    return variable._dtype


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all that it contains."""
    return layer._flatten_layers()


def built_in_remat_scope(layer: keras.Layer) -> str | None:
    """A sentence about the first of its layers that Keras runs through `tf.recompute_grad`, if there is one."""
    for each in sublayers(layer):
        if each._remat_mode and each._remat_mode.mode:
            return (
                f"{each.name!r} was built inside keras.RematScope, so tf.recompute_grad runs its Python twice. That "
                "draws dropout masks twice, and fails on keyword arguments in a graph. Build the model outside the "
                "scope, then use zoo.checkpoint."
            )
    return None


def batch_norms(layer: keras.Layer) -> list[keras.Layer]:
    return [each for each in sublayers(layer) if isinstance(each, keras.layers.BatchNormalization)]


def layers_being_called() -> list[Any]:
    """From the outermost, an object for each call of a layer that is under way. Its `caller` is the layer."""
    require_keras("name_scope_stack")
    scopes = global_state.get_global_attribute("name_scope_stack") or ()
    return [scope for scope in scopes if isinstance(scope.caller, keras.Layer)]


def own_trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Without those of its sublayers."""
    return [weight for weight in layer._trainable_variables if weight.trainable]


def has_call(model: keras.Layer) -> bool:
    """A VAE or a GAN may have only a `train_step`."""
    return type(model).call is not keras.Model.call


def built_for(model: keras.Model) -> Any:
    """Float inputs of the shapes that a subclassed model was first called with."""
    [shapes] = model._build_shapes_dict.values()
    return keras.tree.map_shape_structure(lambda shape: keras.KerasTensor((None, *shape[1:])), shapes)


class Attributes:
    """The attributes that some layers and their sublayers have now, if they are built."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        self.layers = list({id(inner): inner for layer in layers for inner in sublayers(layer) if inner.built}.values())
        self._values = [dict(vars(layer)) for layer in self.layers]

    def restore(self) -> None:
        for layer, values in zip(self.layers, self._values, strict=True):
            vars(layer).clear()
            vars(layer).update(values)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """A context in which the layers have these attributes again."""
        present = Attributes(self.layers)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def functional_of(layer: Any) -> Any:
    """The Functional model that does the work of a Functional or built Sequential one; otherwise None."""
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if isinstance(layer, Functional) else None


def nodes_in_order(model: Any) -> list[Any]:
    """A Functional model's layer calls, in the order in which Keras runs them."""
    by_depth = model._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def twin(layer: Any, cls: type | None = None, replace: Callable[[Any], Any] = lambda value: value) -> Any:
    """Another object for the same layer, optionally of a subclass: same sublayers, weights, losses and settings.

    Its attributes can be set, and it can be called and compiled, without a trace on the original. Each of its
    attributes starts as `replace` of the original's.
    """
    other: Any = object.__new__(cls or type(layer))
    state = vars(other)
    state.update({k: replace(copy.copy(v) if type(v) in (list, dict, set) else v) for k, v in vars(layer).items()})
    state.update(_losses=layer._losses, _loss_ids=layer._loss_ids, _inbound_nodes=[], _outbound_nodes=[])
    if isinstance(layer, keras.Model):
        state.update(train_function=None, test_function=None, predict_function=None)
    stores = {name: (test, state[f"_{name}"]) for name, (test, _) in layer._tracker.config.items()}
    tracker = state["_tracker"] = tracking.Tracker(stores, layer._tracker.exclusions)
    tracker.stored_ids = copy.deepcopy(layer._tracker.stored_ids)
    if layer._tracker.locked:
        tracker.lock(layer._tracker._lock_violation_msg)
    return other


def with_graph_runner(model: Any, run: Any, cls: type | None = None) -> Any:
    """A twin of a Functional or Sequential model whose graph is run by `run(flat_inputs)`; None restores Keras's.

    Everything else about a call stays Keras's: input checks and casts, masks, and the call context.
    """
    require_keras("_run_through_graph")
    other = twin(model, cls)
    if isinstance(model, keras.Sequential):
        vars(other)["_functional"] = with_graph_runner(model._functional, run)
        return other

    def run_through_graph(inputs: Any, **symbolic: Any) -> Any:
        outputs = None if symbolic else run(keras.tree.flatten(inputs))
        if outputs is None:  # shape inference, or `run` leaves the call to Keras
            return Functional._run_through_graph(model, inputs, **symbolic)
        return outputs

    vars(other).pop("_run_through_graph", None)
    if run is not None:
        vars(other)["_run_through_graph"] = run_through_graph
    return other


def entry_of(model: Any) -> Any:
    """A twin that does what calling `model` does before its first layer, on inputs of any size, and returns them."""
    require_keras("_manual_input_spec")
    entry = with_graph_runner(model, list)
    vars(entry).update(_manual_input_spec=None, _input_spec=None)
    return entry


def alias(layer: keras.Layer, cls: type) -> Any:
    """The layer as an instance of a subclass. The two share all of their attributes, now and later."""
    other: Any = object.__new__(cls)
    object.__setattr__(other, "__dict__", vars(layer))
    return other


def children(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


class FrozenWithOriginal:
    """For a twin with an origin: freezing either one freezes both, as it does the layers that they share."""

    _origin: "Origin"

    @property
    def _trainable(self) -> bool:
        return self._origin.layer._trainable

    @_trainable.setter
    def _trainable(self, value: bool) -> None:
        self._origin.layer._trainable = value


def copy_frozen(source: keras.Layer, target: keras.Layer) -> None:
    """Unlike setting `trainable`, this leaves the sublayers alone."""
    vars(target)["_trainable"] = source._trainable


def skip_own_allreduce(optimizer: keras.Optimizer) -> None:
    """Under tf.distribute Keras sums the gradients itself, but only after it has clipped and checked them."""
    require_keras("_all_reduce_sum_gradients")
    vars(optimizer)["_all_reduce_sum_gradients"] = list


def synchronize(norm: keras.layers.BatchNormalization, joined: Callable[[Any, Any, Any], Any]) -> None:
    """Have a batch norm use `joined(inputs, mean, variance)` in place of its own batch's moments."""

    def moments(inputs: Any, mask: Any) -> Any:
        if mask is not None:
            raise ValueError(f"{norm.name!r} gets a mask, and cannot be synchronised.")
        return joined(inputs, *keras.ops.moments(inputs, norm._reduction_axes))

    require_keras("_moments")
    vars(norm).update(synchronized=True, _moments=moments)


def saved_as(registered: type, cls: type) -> type:
    """Have Keras save instances of `cls` under the name of `registered`, which stays the class that loads them."""
    object_registration.GLOBAL_CUSTOM_NAMES[cls] = keras.saving.get_registered_name(registered)
    return cls


@dataclasses.dataclass(frozen=True)
class Origin:
    """Holds the layer that a twin was made from, where Keras will not find it and save its weights twice."""

    layer: keras.Layer


class _AnyArguments(inspect.Signature):
    """Binds every call as `(inputs, training)`, with all of its tensors as the inputs."""

    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        tensors = [x for x in keras.tree.flatten((args, kwargs)) if keras.ops.is_tensor(x) or _is_symbolic(x)]
        return super().bind(tensors, **{name: kwargs[name] for name in kwargs.keys() & {"training"}})


def pass_arguments_untouched(wrapper: keras.Layer) -> None:
    """Leave the checking of arguments to what `wrapper` wraps: Keras refuses `**kwargs` that mix tensors and flags."""
    require_keras("_call_signature", "_convert_input_args", "_allow_non_tensor_positional_args")
    wrapper._convert_input_args = False  # converting copies each dict and list, so the callee would fill a copy
    wrapper._allow_non_tensor_positional_args = True
    wrapper._call_signature = _AnyArguments.from_callable(lambda inputs, training=None: None)


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, keras.KerasTensor)


def symbolic_result(layer: keras.Layer, args: Any, kwargs: Any) -> Any:
    """Build `layer` for these arguments and give its result as KerasTensors, without tying it into any graph."""

    def unlinked(x: Any) -> Any:
        if not (_is_symbolic(x) or keras.ops.is_tensor(x)):
            return x
        fresh = keras.KerasTensor(x.shape, x.dtype, sparse=getattr(x, "sparse", False))
        set_keras_mask(fresh, unlinked(get_keras_mask(x)))
        return fresh

    calls = len(layer._inbound_nodes)
    result = layer(*keras.tree.map_structure(unlinked, args), **keras.tree.map_structure(unlinked, kwargs))
    del layer._inbound_nodes[calls:]
    return keras.tree.map_structure(unlinked, result)
