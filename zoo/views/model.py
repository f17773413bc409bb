"""The results of `zoo.checkpoint` and `zoo.stream`: a model that runs a plan, on another model's layers."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from zoo.backend import keras_private, keras_views
from zoo.engine.errors import KeptLayerWarning, UnknownCostError
from zoo.engine.multi_pass import MultiPassModel
from zoo.plan import report
from zoo.plan.tiles import Tiling
from zoo.step.budget import Budget, BudgetError, Workload
from zoo.step.policy import Policy, StoredPolicy, check_policy, require_names
from zoo.step.workload import resolved
from zoo.views import entry_points
from zoo.views.plans import Plans
from zoo.views.slices import Slicer

_T = TypeVar("_T")


def with_policy(model: keras.Model, policy: Policy, warn: bool = True) -> keras.Model:
    """`zoo.checkpoint`, from shapes alone. It can `warn` of a policy that saves nothing."""
    result = _planned(model, check_policy(policy), _applied_to(model).tiling)
    if policy is not False and (remat := keras_private.built_in_remat_scope(model)):
        warnings.warn(remat, KeptLayerWarning, stacklevel=3)
    if policy is False or not warn or isinstance(policy, Budget) or isinstance(model, MultiPassModel):
        return result
    plan = _applied_to(result).plan
    if not plan.drops_anything:
        message = f"The policy {policy!r} finds nothing in {model.name!r} whose recomputation would save memory."
        warnings.warn(message, KeptLayerWarning, stacklevel=3)
    elif (plan.share_of_plain or 0) > 0.99:
        message = f"The policy {policy!r} does not lower the peak of {model.name!r}. zoo.profile says where it goes."
        warnings.warn(message, KeptLayerWarning, stacklevel=3)
    return result


def stream(model: keras.Model, tile: int = 512, until: str | None = None) -> keras.Model:
    """A model like `model`, with its policy, whose largest layers run tile by tile, forward and backward.

    Their full-size activations never exist. The outputs, gradients and statistics are those of the whole image or
    volume, also through batch, group and instance norm. Print the result's `plan` to see which layers were chosen.

    Args:
        tile: The side of a tile in pixels of the input, besides its overlap.
        until: Stream exactly this layer and those that it depends on, instead of those that set the peak.

    >>> from keras import layers
    >>> stem = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(4)]
    >>> plain = keras.Sequential([keras.Input((None, None, 3)), *stem, layers.GlobalAveragePooling2D()])
    >>> stream(plain, tile=32)(keras.ops.ones((1, 99, 70, 3))).shape
    TensorShape([1, 16])
    """
    result = _planned(model, _applied_to(model).policy, Tiling(tile, until))
    if not _applied_to(result).plan.has_runs:
        message = f"No tiles of {tile} would lower the peak of {model.name!r}, so its layers run whole."
        warnings.warn(message, KeptLayerWarning, stacklevel=2)
    return result


@dataclasses.dataclass(frozen=True)
class _Applied:
    policy: StoredPolicy = False
    tiling: Tiling | None = None
    summary: Callable[[], report.Report] = lambda: report.Report(())
    plans: Plans | None = None
    slicer: Slicer | None = None

    @property
    def plan(self) -> report.Report:
        return self.slicer.reported(self.summary()) if self.slicer else self.summary()


@keras.saving.register_keras_serializable("zoo")
class Checkpointed(keras_views.FrozenWithOriginal):
    """What a model's class gains from `checkpoint` and `stream`. It is saved as the plain model and their arguments."""

    _applied: _Applied

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A new model of this class, as `clone_model` makes, has no plan, and so is of the plain class."""
        return cls.__bases__[-1](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """`policy`, `tiling` and `plan`, unless the model has its own: an actor-critic may well have a `policy`."""
        return getattr(self._applied, name) if name in ("policy", "tiling", "plan") else super().__getattribute__(name)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        plain = super().train_step  # type: ignore[misc]
        return in_step(self, lambda: plain(*args, **kwargs), (args[-1:], kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        plain = super().test_step  # type: ignore[misc]
        return in_step(self, lambda: plain(*args, **kwargs), (args[-1:], kwargs), is_training=False)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        plain = super().predict_step  # type: ignore[misc]
        return in_slices(self, lambda: plain(*args, **kwargs), (args[-1:], kwargs))

    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *args: Any, **kwargs: Any) -> Any:
        plain = super().compute_loss  # type: ignore[misc]
        return on_logits(self, y_pred, lambda: plain(x, y, y_pred, *args, **kwargs))

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().compute_metrics  # type: ignore[misc]
        return on_logits(self, y_pred, lambda: plain(x, y, y_pred, *args, **kwargs))

    def get_config(self) -> dict[str, Any]:
        plain = keras.saving.serialize_keras_object(_plain(self))
        plain.pop("compile_config", None)  # Keras stores it beside this config
        policy: Any = self._applied.policy
        if isinstance(policy, Budget):
            policy = {"memory": policy.memory, "batch_size": policy.batch_size, "workload": {**vars(policy.workload)}}
            policy = keras.saving.serialize_keras_object(policy)
        return {"model": plain, "policy": policy, "tiling": self._applied.tiling and vars(self._applied.tiling)}

    def get_compile_config(self) -> dict[str, Any]:
        """With the loss scaling that `compile` added, which Keras would add again only under the same global policy."""
        config = super().get_compile_config()  # type: ignore[misc]
        optimizer = getattr(self, "optimizer", None)
        if "optimizer" in config and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            config = {**config, "optimizer": keras.saving.serialize_keras_object(optimizer)}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        policy, tiling = keras.saving.deserialize_keras_object(config["policy"]), config.get("tiling")
        if isinstance(policy, dict):
            if measured := policy["workload"].pop("measured", None):  # 0.1.0 stored a named policy, with its peak
                policy["workload"]["with_slices"] = measured[0]
            policy = Budget(**{**policy, "workload": Workload(**policy["workload"])})
        tiling = tiling and Tiling(**tiling)
        try:
            return _planned(model, check_policy(policy), tiling)
        except BudgetError as error:  # estimates depend on the device, and a file must open on any
            warnings.warn(f"{error} Using the smallest.", stacklevel=2)
            return _planned(model, dataclasses.replace(policy, memory=error.smallest), tiling)
        except UnknownCostError as error:
            warnings.warn(f'{error} Using "memory" instead.', stacklevel=2)
            return _planned(model, "memory" if isinstance(policy, Budget) else policy, tiling)


class _FixedSequence(Checkpointed):
    def add(self, *_: Any, **__: Any) -> None:
        raise TypeError("A checkpointed model's layers are fixed. Change the plain model, then checkpoint it again.")

    pop = add


class _WithPresets(Checkpointed):
    def save_to_preset(self, *args: Any, **kwargs: Any) -> None:
        """A KerasHub preset is for sharing, so it holds the plain model, which loads without zoo."""
        _plain(self).save_to_preset(*args, **kwargs)


def on_logits(model: keras.Model, outputs: Any, code: Callable[[], Any]) -> Any:
    """Run a loss or a metric on the model's outputs, which it uses in tiles if the model's plan says so."""
    plans = _applied_to(model).plans
    return code() if plans is None else plans.tiles.on_logits(outputs, code)


def in_step(model: keras.Model, code: Callable[[], Any], data: Any, is_training: bool = True) -> Any:
    """Run a whole step of the model on the batch `data`, with logits in tiles and in slices if the plan says so."""
    plans, slicer = _applied_to(model).plans, slicer_of(model)
    step = code if plans is None else functools.partial(plans.tiles.in_step, model, code, is_training)
    return slicer.run(step, data, is_reported=is_training) if slicer else step()


def plain_class(model: keras.Model) -> type:
    return type(_original(model))


def _applied_to(model: keras.Model) -> _Applied:
    return model._applied if isinstance(model, Checkpointed) else _Applied()


def policy_of(model: keras.Model) -> Policy:
    """False for a plain model, whose own `policy` attribute may be anything."""
    return _applied_to(model).policy


def in_slices(model: keras.Layer, code: Callable[[], _T], data: Any, forced: bool = False) -> _T:
    """`code()`, in slices of the batch `data` if the model's budget needs them. Nothing may differentiate it later.

    If they are `forced`, they are taken even where this batch would fit whole.
    """
    slicer = slicer_of(model)
    return slicer.run(code, data, forced=forced) if slicer else code()


def slicer_of(model: keras.Model) -> Slicer | None:
    return _applied_to(model).slicer


def plan_of(model: keras.Model) -> report.Report:
    return _applied_to(model).plan


def is_streamed(model: keras.Model) -> bool:
    return _applied_to(model).tiling is not None


def _planned(model: keras.Model, policy: StoredPolicy, tiling: Tiling | None) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a keras.Model, not {type(model).__name__}. For a layer, use zoo.Recompute.")
    plain = _plain(model)
    if policy is False and tiling is None:
        return plain
    has_graph = keras_private.functional_of(plain) is not None
    if isinstance(plain, MultiPassModel) and tiling is not None:
        return _with_streamed_networks(model, plain, policy, tiling)
    if not has_graph:
        _check_subclassed(plain, tiling)
    if isinstance(policy, Budget):
        policy = resolved(policy, plain)
    with_slices = policy.workload.with_slices if isinstance(policy, Budget) and policy.workload else None
    require_names(policy if isinstance(policy, tuple) else (), plain)
    require_names([tiling.until] if tiling and tiling.until is not None else (), plain)
    mixin: type = _FixedSequence if isinstance(plain, keras.Sequential) else Checkpointed
    mixin = _WithPresets if hasattr(plain, "save_to_preset") else mixin
    cls = keras_views.saved_as(Checkpointed, keras_views.with_mixin(mixin, plain.__class__))
    plans = Plans(plain, policy if with_slices is None else with_slices, tiling)
    result = entry_points.planned(plain, cls, plans)
    slicer = Slicer(policy, plain) if isinstance(policy, Budget) and with_slices is not None else None
    applied = _Applied(policy, tiling, plans.summary, plans, slicer)
    vars(result).update(_applied=applied, _origin=keras_views.Origin(_original(model)))
    plans.begin(result)
    if slicer and keras_private.has_call(plain):
        plans.summary()  # its dry run is no step of the user's
        vars(result)["call"] = slicer.warning_outside_steps(result.call)
    return result


def _with_streamed_networks(model: keras.Model, plain: keras.Model, policy: StoredPolicy, tiling: Tiling) -> Any:
    """Each network of a GAN gets the policy and the tiles for itself."""
    if not isinstance(policy, bool | str) or tiling.until is not None:
        raise ValueError(f"{model.name!r} has several networks, so stream it with a named policy and without `until`.")
    networks: dict[int, keras.Model] = {}

    def streamed(layer: keras.Layer) -> keras.Layer:
        if keras_private.functional_of(layer) and id(layer) not in networks:
            networks[id(layer)] = _planned(layer, policy, tiling)
        return networks.get(id(layer), layer)

    def summary() -> report.Report:
        rows = ((each.name, row) for each in networks.values() for row in each.plan.rows)
        named = tuple(dataclasses.replace(row, layers=f"{name}: {row.layers}") for name, row in rows)
        return report.Report(named, has_runs=any(each.plan.has_runs for each in networks.values()))

    cls = keras_views.saved_as(Checkpointed, keras_views.with_mixin(Checkpointed, plain.__class__))
    result = keras_views.with_children(plain, cls, streamed)
    vars(result).update(_applied=_Applied(policy, tiling, summary), _origin=keras_views.Origin(_original(model)))
    return result


def _check_subclassed(model: keras.Model, tiling: Tiling | None) -> None:
    # A model that only has a train_step, such as a GAN, is never built itself.
    if not (model.built or (model.layers and all(layer.built for layer in model.layers))):
        raise ValueError(f"{model.name!r} is not built. Call it on a batch first, or start it with keras.Input.")
    if tiling is not None:
        raise ValueError(f"{model.name!r} is subclassed, and has no graph of layers to stream. Stream its backbone.")


def _original(model: keras.Model) -> keras.Model:
    return model._origin.layer if isinstance(model, Checkpointed) else model


def _plain(model: Any) -> keras.Model:
    """A view of `model` without a policy."""
    if not isinstance(model, Checkpointed):
        return (
            keras_views.with_graph_runner(model, None)
            if keras_private.functional_of(model)
            else keras_views.view(model)
        )
    source = _original(model)
    if model._applied.plans is None:
        plain = keras_views.with_children(model, type(source), _original)
    else:
        plain = entry_points.unplanned(model, source)
    del vars(plain)["_applied"], vars(plain)["_origin"]
    keras_views.copy_frozen(source, plain)
    return plain
