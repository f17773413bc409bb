"""The private parts of Keras's layers: the state of a call, the layer tree, and the graph of a model."""

import contextlib
import dataclasses
import inspect
import random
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

from zoo.backend.compatibility import require_keras

__all__ = ["Functional", "get_keras_mask", "in_symbolic_scope"]

_CALL, _AUTOCAST, _STATELESS = "current_call_ctx", "autocast_scope", "stateless_scope"
_SCOPES = "name_scope_stack"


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
    for each in sublayers(layer) if keras.backend.backend() == "tensorflow" else ():
        if each._remat_mode and each._remat_mode.mode:
            return (
                f"{each.name!r} was built inside keras.RematScope, so tf.recompute_grad runs its Python twice. That "
                "draws dropout masks twice, and fails on keyword arguments in a graph. Build the model outside the "
                "scope, then use zoo.checkpoint."
            )
    return None


def batch_norms(layer: keras.Layer) -> list[keras.Layer]:
    """The batch norm layers in a layer or a model, at any depth."""
    return [each for each in sublayers(layer) if isinstance(each, keras.layers.BatchNormalization)]


@contextlib.contextmanager
def observing_calls(enter: Callable[[keras.Layer | None], None], leave: Callable[[], None]) -> Iterator[None]:
    """A context that tells of each scope that Keras opens and closes. It opens one around each call of a layer."""
    require_keras(_SCOPES)
    with _globals({_SCOPES: _Scopes(global_state.get_global_attribute(_SCOPES) or (), enter, leave)}):
        yield


class _Scopes(list[Any]):
    def __init__(
        self, scopes: Iterable[Any], enter: Callable[[keras.Layer | None], None], leave: Callable[[], None]
    ) -> None:
        super().__init__(scopes)
        self._enter, self._leave = enter, leave

    def append(self, scope: Any) -> None:
        super().append(scope)
        self._enter(scope.caller if isinstance(scope.caller, keras.Layer) else None)

    def pop(self, *_: Any) -> Any:
        self._leave()
        return super().pop()


def logits_behind(x: Any) -> Any:
    """The input of the sigmoid or the softmax that made this tensor, or None. Cross-entropies use it in its place."""
    return getattr(x, "_keras_logits", None)


def has_call(model: keras.Layer) -> bool:
    """A VAE or a GAN may have only a `train_step`."""
    return type(model).call is not keras.Model.call


def loss_of_step(model: keras.Model, x: Any, y: Any, outputs: Any, sample_weight: Any, training: bool) -> Any:
    """As `train_step` asks for it: a `compute_loss` of the user's need not take `training`."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=training)


def built_for(model: keras.Model) -> Any:
    """Float inputs of the shapes that a subclassed model was first called with; None unless it had one argument."""
    if len(given := list((model._build_shapes_dict or {}).values())) != 1:
        return None
    return keras.tree.map_shape_structure(lambda shape: shape and keras.KerasTensor((None, *shape[1:])), given[0])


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


def children(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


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

    def unlinked(x: Any, with_mask: bool = True) -> Any:
        if not (_is_symbolic(x) or keras.ops.is_tensor(x)):
            return x
        fresh = keras.KerasTensor(x.shape, x.dtype, sparse=getattr(x, "sparse", False))
        set_keras_mask(fresh, unlinked(get_keras_mask(x)) if with_mask else None)
        return fresh

    calls = len(layer._inbound_nodes)
    result = layer(*keras.tree.map_structure(unlinked, args), **keras.tree.map_structure(unlinked, kwargs))
    del layer._inbound_nodes[calls:]
    # Keras 3.13 would make a mask an input of the next layer's node. The real masks travel on the real tensors anyway.
    return keras.tree.map_structure(lambda x: unlinked(x, with_mask=False), result)


@contextlib.contextmanager
def keeping_losses(*models: keras.Layer) -> Iterator[None]:
    """Put back the losses that the layers added in their last call, which the next call replaces."""
    before = [(layer, list(layer._losses)) for model in models for layer in model._flatten_layers()]
    try:
        yield
    finally:
        for layer, losses in before:
            layer._losses[:] = losses


def follow_losses(layer: keras.Layer, replaced: dict[int, Any]) -> None:
    """In a stateless scope a layer knows its losses by their ids. These tensors have replaced those of the keys."""
    own = layer._loss_ids & replaced.keys()
    layer._loss_ids.difference_update(own)
    layer._loss_ids.update(id(replaced[key]) for key in own)


def global_seed() -> keras.Variable:
    """The state behind unseeded `keras.random` calls. Keras would make it mid-trace, and so trace twice."""
    before = random.getstate()  # its first value is drawn from here, as are the seeds of layers yet to be made
    try:
        return global_seed_generator().state
    finally:
        random.setstate(before)
