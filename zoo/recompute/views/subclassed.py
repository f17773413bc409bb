"""Checkpointing a subclassed model, which has no graph of layers: the trace of its code is cut instead.

An *entry point* is a piece of the model's code that is planned as a whole. It is the model's `call`, or its
`train_step` if it has no `call`, or the `call` of one of its layers when other code calls that layer directly.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from zoo.backend import autodiff, keras_private, keras_views, segments
from zoo.recompute.engine import row_tiles, sweep
from zoo.recompute.engine.composite import LayerPolicy
from zoo.recompute.engine.graph import is_foreign
from zoo.recompute.engine.multi_pass import MultiPassModel, Pass
from zoo.recompute.engine.plan import CompositeSegment, Replay, Segment
from zoo.recompute.planning import cuts, planner, report
from zoo.recompute.planning.cost_analysis import NOMINAL_BATCH
from zoo.recompute.planning.policy import Policy
from zoo.recompute.step_spec import samples
from zoo.recompute.step_spec.workload import StepMemory
from zoo.recompute.views import traces
from zoo.recompute.views.traces import CALL, TRAIN_STEP, Key, Trace

_REPLACED = (CALL, TRAIN_STEP, "passes")


@dataclasses.dataclass
class _EntryPoint:
    """Its plan names layer calls, so that it also fits a trace of the same code at another size."""

    nodes: list[Key] = dataclasses.field(default_factory=list)  # of the trace that the plan was made from
    replays: list[tuple[Key, Key, segments.Options]] = dataclasses.field(default_factory=list)  # with first and last
    policies: dict[Key, LayerPolicy] = dataclasses.field(default_factory=dict)  # of the composite layers
    is_budgeted: bool = False
    kept: set[int] = dataclasses.field(default_factory=set)  # see `segments.cut_later`

    def adopt(self, keys: Sequence[Key], plan: Sequence[Segment]) -> None:
        for segment in plan:
            if isinstance(segment, CompositeSegment):
                self.policies[keys[segment.start]] = segment.policy
            elif isinstance(segment, Replay):
                self.replays.append((keys[segment.start], keys[segment.stop - 1], segment.options))
                self.adopt(keys, segment.inside)


class Plans:
    """The plans for the entry points of one model.

    A budget is planned once, from a dry run. Under another policy, a plan is made again if a call runs other layers.
    """

    def __init__(self, plain: keras.Model, policy: Policy, memory: StepMemory | None) -> None:
        self._plain, self._policy = plain, policy
        self._entry_points: dict[str, _EntryPoint] = collections.defaultdict(_EntryPoint)
        self._report: report.Plan | None = None
        if isinstance(policy, tuple):
            cuts.require_names(policy, _names(plain))
        self.in_tiles = policy == "memory"  # whether attention and logits are
        if memory is not None:
            work = memory.workload
            self._report, self.in_tiles = planner.with_tiles_if_needed(
                lambda in_tiles: self._plan(traces.of_model(plain, work.inputs, in_tiles, work), memory), policy
            )
            self._policy = bool(self._report.extra_passes)  # for an entry point that the step did not show

    def summary(self) -> report.Plan:
        # The shapes that a model was built for say nothing of their types, so the dry run may fail in any way.
        with contextlib.suppress(Exception):
            if self._report is None and (
                isinstance(self._plain, MultiPassModel) or keras_private.has_call(self._plain)
            ):
                inputs = samples.declared_inputs(self._plain) or keras_private.built_for(self._plain)
                self._report = self._plan(traces.of_model(self._plain, inputs, self.in_tiles))
        return self._report or report.Plan((report.Row(self._plain.name, "planned when it is first called"),))

    def wrap(self, name: str, code: Callable[..., Any], own_layers: int = 0) -> Callable[..., Any]:
        """`code` as the entry point of this name."""

        @functools.wraps(code)
        def planned(*args: Any, **kwargs: Any) -> Any:
            # An eager step takes its gradients before it ends, which is too late to cut it. Its layers are cut instead.
            is_step = name == TRAIN_STEP
            if traces.is_recording():
                return code(*args, **kwargs)
            if not (sweep.is_enabled() and autodiff.is_tracing() if is_step else sweep.is_wanted()):
                with row_tiles.attention(self.in_tiles):  # without a gradient, tiles still save memory
                    return code(*args, **kwargs)
            entry = self._entry_points[name]
            with segments.cut_later(entry.kept) as cut, row_tiles.attention(self.in_tiles) as found:
                with Trace(functools.partial(self._policy_of, entry), own_layers, is_step).recording() as trace:
                    result = code(*args, **kwargs)
                spans = trace.spans
                if not entry.is_budgeted and list(spans) != entry.nodes:
                    trace.tiles = row_tiles.Tiles.of(found, result if name == CALL else ())
                    plan = self._plan({name: trace})
                    self._report = plan if name in (CALL, TRAIN_STEP) else self._report
                known = [replay for replay in entry.replays if {*replay[:2]} <= spans.keys()]
                cut([(spans[first][0], spans[last][1], options) for first, last, options in known])
            return result

        return planned

    def _policy_of(self, entry: _EntryPoint, key: Key) -> LayerPolicy:
        if entry.is_budgeted:
            return entry.policies.get(key, bool(self._policy))
        return self._policy if isinstance(self._policy, bool | str) else True

    def _plan(self, found: dict[str, Trace], memory: StepMemory | None = None) -> report.Plan:
        workload = memory.workload if memory else None
        passes = [(name, *each) for name, trace in found.items() for each in trace.passes(workload)]
        estimators = [estimator for _, _, estimator in passes]
        plans = planner.plan(estimators, self._policy, memory)
        for name, trace in found.items():
            entry = self._entry_points[name]
            entry.nodes, entry.replays, entry.is_budgeted = list(trace.spans), [], memory is not None
        for (name, keys, _), plan in zip(passes, plans, strict=True):
            self._entry_points[name].adopt(keys, plan)
        return report.of(estimators, plans, NOMINAL_BATCH, memory)


def planned(plain: keras.Model, cls: type, plans: Plans) -> Any:
    """A view of `plain`, of the class `cls`, whose entry points run their plans."""
    model = keras_views.with_children(plain, cls, functools.cache(functools.partial(_view_of, plans)))
    if isinstance(model, MultiPassModel):
        passes = model.passes

        def planned_passes(*args: Any, **kwargs: Any) -> list[Pass]:
            found = enumerate(passes(*args, **kwargs))
            return [dataclasses.replace(each, fn=plans.wrap(traces.pass_name(i), each.fn)) for i, each in found]

        model.__dict__["passes"] = planned_passes
    name = CALL if keras_private.has_call(plain) else TRAIN_STEP
    vars(model)[name] = plans.wrap(name, getattr(model, name))
    return model


def unplanned(model: keras.Model, source: keras.Model) -> Any:
    """The inverse of `planned`: a view of `model` that runs as `source` does."""
    plain = keras_views.with_children(
        model, type(source), lambda layer: getattr(type(layer), "_viewed_layer", lambda: layer)()
    )
    for name in _REPLACED:
        vars(plain).pop(name, None)
        if name in vars(source):
            vars(plain)[name] = vars(source)[name]
    return plain


def _view_of(plans: Plans, layer: keras.Layer) -> keras.Layer:
    """The layer, as an entry point. One of Keras's simple layers has nothing inside to cut."""
    if not (keras_private.children(layer) or is_foreign(layer)):
        return layer
    base: Any = type(layer)
    members = {"call": plans.wrap(layer.name, base.call, own_layers=1), "_viewed_layer": lambda: layer}
    return keras_views.alias(layer, type(base.__name__, (base,), {**members, "__module__": base.__module__}))


def _names(layer: keras.Layer) -> set[str]:
    """Each sublayer's name, alone and after those of the layers around it."""
    names: set[str] = set()
    for child in keras_private.children(layer):
        inner = _names(child)
        names |= {child.name, *inner, *(f"{child.name}/{name}" for name in inner)}
    return names
