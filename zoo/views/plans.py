"""Trace, plan and run, for each entry point of one model.

An *entry point* is a piece of the model's code that is planned as a whole. It is the model's `call`, or its
`train_step` if it has no `call`, or the `call` of one of its layers when other code calls that layer directly.
"""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from zoo.backend import devices, keras_private, keras_training, segments
from zoo.backend.interface import Segment
from zoo.engine import composite, dry_run, recorder, replay, row_tiles
from zoo.engine.errors import KeptLayerWarning, UnknownCostError
from zoo.engine.graph_runner import GraphRunner
from zoo.engine.multi_pass import MultiPassModel
from zoo.engine.recorder import Recorder
from zoo.engine.schedule import Schedule
from zoo.plan import planner, report, tiles
from zoo.plan.costs import Device, is_named
from zoo.plan.planner import Plan
from zoo.plan.policies import Memory, NothingFits
from zoo.plan.tiles import Tiling
from zoo.plan.trace import NOMINAL_BATCH, NOMINAL_SIZE, Key, Path, RowTiles, Trace
from zoo.step import samples
from zoo.step.budget import Budget, BudgetError, Workload
from zoo.step.policy import StoredPolicy
from zoo.step.workload import fixed_parts, memory_of
from zoo.views.steps import StepTiles

CALL, TRAIN_STEP = "call", "train_step"
_SMALL_CALL = "call on a single tile"


class _Traced(NamedTuple):
    """One run of an entry point."""

    passes: list[Trace]
    products: set[Key]


class Plans:
    """The plans are made from a dry run. Under a named policy, a real run that differs from it is planned anew."""

    def __init__(self, plain: keras.Model, policy: StoredPolicy, tiling: Tiling | None) -> None:
        self._policy, self._tiling, self._model = policy, tiling, plain
        self._workload = policy.workload if isinstance(policy, Budget) else None
        self._default = policy if isinstance(policy, bool | str) else True
        self._schedules: dict[str, Schedule] = collections.defaultdict(self._new_schedule)
        self._report: report.Report | None = None
        self._plans: list[Plan] = []
        self._fixed: Sequence[str] = ()  # the entry points that keep the plan of the dry run
        takes_all = policy == "memory" or isinstance(policy, Budget)
        self.tiles = StepTiles(attention=takes_all, logits=takes_all or policy is True)
        first = keras.tree.flatten(self._workload.inputs)[0] if self._workload else None
        may_tile = tiling or (first is not None and tiles.tile_for_budget(first.shape))
        has_graph = keras_private.functional_of(plain) is not None
        self._may_tile = has_graph and bool(may_tile)
        self.graph = GraphRunner(plain, self._may_tile, tiling.until if tiling else None) if has_graph else None

    def begin(self, view: keras.Model) -> None:
        """Plan for the view whose entry points we have wrapped."""
        self._model = view
        if self._workload:
            self._plan(self._dry_run(self._workload.inputs, self._workload))
        elif self._may_tile:
            self._plan(self._dry_run(samples.known_inputs(view)))
        elif self.graph:
            self.summary()

    def summary(self) -> report.Report:
        action = "planned when it is first called"
        if self._report is None and (inputs := samples.known_inputs(self._model)) is not None:
            try:
                self._plan(self._dry_run(inputs))
            except UnknownCostError as error:  # such as a layer that runs only eagerly, or only on integers
                action = f"{action}, since {error.reason}"
        self._report = self._report or report.Report((report.Row(self._model.name, action),))
        return self.tiles.amended(self._report)

    def working(self, workload: Workload) -> float:
        """The peak of a backward pass in this step."""
        self.summary()
        traces = [trace for each in self._dry_run(workload.inputs, workload).values() for trace in each.passes]
        device, plans = Device(devices.targets_gpu(), devices.compiles(workload.xla)), self._plans
        if [plan.keys for plan in plans] != [[node.key for node in trace.nodes] for trace in traces]:
            plans = planner.plan(traces, self._default, device, self._tiling)
        return max(plan.working(each, device, workload.loss_bytes) for plan, each in zip(plans, traces, strict=True))

    def wrap(self, name: str, code: Callable[..., Any], layer: keras.Layer | None = None) -> Callable[..., Any]:
        """`code`, of this layer or else of the model, as the entry point of this name."""

        @functools.wraps(code)
        def planned(*args: Any, **kwargs: Any) -> Any:
            entry = _SMALL_CALL if name == CALL and self._is_one_tile((args, kwargs)) else name
            run, schedule = functools.partial(code, *args, **kwargs), self._schedules[entry]
            if (outer := recorder.current()) and (outer.root is self._model or not schedule.runs):
                return run()
            with row_tiles.finding(self.tiles.attention, self.tiles.logits) as found:
                # Where a step cannot be cut as a whole, the layers that it calls are.
                if replay.is_enabled() and segments.can_cut_a_step() if name == TRAIN_STEP else replay.is_wanted():
                    own = Recorder(layer or self._model, schedule, is_step=name == TRAIN_STEP)
                    return own.run(run, functools.partial(self._cut, entry, own, found))
                in_tiles = replay.is_enabled() and "memory" in (schedule.default, *schedule.policies.values())
                with composite.following(lambda *_: in_tiles and "memory"):  # these save memory without a gradient too
                    return run()

        @functools.wraps(code)
        def with_logits(*args: Any, **kwargs: Any) -> Any:
            result, outer = planned(*args, **kwargs), recorder.current()
            if self.tiles.logits and (outer is None or outer.is_step):
                row_tiles.add_logits(result)
            return result

        return with_logits if name == CALL or isinstance(layer, keras.Model) else planned

    def run_graph(self, inputs: list[Any], wrap: Callable[[Any], Any] | None) -> Any:
        """See `keras_views.with_graph_runner`."""
        own = found if (found := recorder.current()) and found.root is self._model else None
        runs = () if self._is_one_tile(inputs) else self._schedules[CALL].runs
        is_ours = own or (runs and replay.is_enabled())
        return self.graph.run(inputs, runs, wrap, own) if self.graph and is_ours else None

    def _is_one_tile(self, inputs: Any) -> bool:
        """Tiles would then only take the place of the policy's segments, and need more memory than those."""
        tile = self._tiling.tile if self._tiling and not self._tiling.until else 0
        return bool(tile and self.graph and self.graph.largest_side(inputs) <= tile)

    def _cut(self, name: str, own: Recorder, found: Any, result: Any) -> list[Segment]:
        spans, is_fixed = own.spans(), name in self._fixed
        if not (is_fixed or self._schedules[name].fits(products := own.products(), spans)):
            rows = found and found.found(keras.tree.flatten(result) if name in (CALL, _SMALL_CALL) else ())
            self._plan({name: _traced(own, rows, products)}, is_dry=False)
        own.divide_loops(self._schedules[name])
        if found:
            found.finds_logits = self.tiles.logits
        return self._schedules[name].segments(spans)

    def _new_schedule(self) -> Schedule:
        return Schedule(self._default, self._policy if isinstance(self._policy, tuple) else ())

    def _dry_run(self, inputs: Any, workload: Workload | None = None) -> dict[str, _Traced]:
        model, recorders = self._model, dict[str, Recorder]()
        if not (keras_private.has_call(model) or segments.CUTS_STEPS):
            raise ValueError(
                f"{model.name!r} has only a train_step, which on this backend cannot be costed as a whole. "
                "Give it a named policy, or give each of its networks a budget."
            )

        def recorded(name: str, code: Callable[..., Any], data: Any) -> Any:
            recorders[name] = Recorder(model, self._new_schedule(), name == TRAIN_STEP, is_dry=True)
            return recorders[name].run(lambda: code(data))

        def step(data: Any) -> RowTiles | None:
            outputs = None
            with row_tiles.finding(self.tiles.attention, self.tiles.logits, is_dry=True) as found:
                if isinstance(model, MultiPassModel):
                    values = model.named(data)
                    for index, each in enumerate(model.passes()):
                        values.update(recorded(pass_name(index), each.fn, values))
                elif keras_private.has_call(model):
                    outputs = recorded(CALL, model, data)
                else:
                    with keras_training.intercepting_updates(model):
                        recorded(TRAIN_STEP, model.train_step, data)
                # Without a workload the loss is unknown, and we assume one of the usual ones.
                logits = keras.tree.flatten(outputs) if not workload or workload.loss_is_rowwise else ()
                return found.found(logits) if found else None

        try:
            rows = dry_run.of(model, step, inputs)
        except Exception as error:  # a user's code may fail in any way
            if not recorders:
                raise
            raise UnknownCostError([*recorders.values()][-1].latest_layer, error) from error
        if workload and self.graph and self.graph.failures:
            raise self.graph.failures[0]
        if self.graph:
            _require_calls(self._new_schedule().names, recorders[CALL].called())
        layers = self.graph.described(is_open=not workload) if self.graph and self._may_tile else None
        return {name: _traced(each, rows, each.products(), layers) for name, each in recorders.items()}

    def _plan(self, traced: dict[str, _Traced], is_dry: bool = True) -> None:
        budget = self._policy if is_dry and isinstance(self._policy, Budget) else None
        names, traces = self._new_schedule().names, [trace for each in traced.values() for trace in each.passes]
        memory = memory_of(budget, self._model) if budget else None
        device = Device(devices.targets_gpu(), devices.compiles(self._workload.xla if self._workload else None))
        try:
            plans = planner.plan(traces, memory or tuple(names) or self._default, device, self._tiling)
        except NothingFits as refusal:
            assert budget
            why = "no slices were taken" if budget.batch_size > 1 else None
            raise BudgetError(budget, refusal.smallest, fixed_parts(budget, self._model), why) from None
        failures = self.graph.failures if self.graph and is_dry else ()
        if is_dry or traced.keys() & {CALL, TRAIN_STEP}:
            self._plans, self._report = plans, self._reported(plans, memory, failures)
        if budget:
            self.tiles.attention = self.tiles.logits = any(plan.rows_in_tiles for plan in plans)
            self._default = any(map(report.drops_anything, plans))  # for an entry point that the step did not show
        if self._policy is True and CALL in traced:
            self.tiles.logits = any(plan.rows_in_tiles for plan in plans)
        if is_dry and (budget or self._may_tile):
            self._fixed = list(traced)
        remaining = iter(plans)
        for name, each in traced.items():
            self._schedules[name] = schedule = self._new_schedule()
            schedule.products = None if failures else each.products
            for _ in each.passes:
                schedule.add(next(remaining))
        if self._policy is not False:
            _warn_of_kept(plans)

    def _reported(
        self, plans: Sequence[Plan], memory: Memory | None, failures: Sequence[UnknownCostError]
    ) -> report.Report:
        if isinstance(self._policy, Budget):
            return report.of(plans, self._policy.batch_size, memory=memory)
        shapes = [x.shape for x in keras.tree.flatten(samples.declared_inputs(self._model)) if x is not None]
        open_size = NOMINAL_SIZE if any(None in shape[1:] for shape in shapes) else None
        found = report.of(plans, (shapes[0][0] if shapes and shapes[0] else None) or NOMINAL_BATCH, open_size)
        unknown = [report.Row(error.layer, f"its cost is unknown, since {error.reason}") for error in failures]
        unsure = dataclasses.replace(found, rows=(*found.rows, *unknown), share_of_plain=None, drops_anything=True)
        return unsure if failures else found


def pass_name(index: int) -> str:
    return f"pass {index + 1}"


def _traced(own: Recorder, rows: RowTiles | None, products: set[Key], layers: Any = None) -> _Traced:
    return _Traced([dataclasses.replace(trace, rows=rows, layers=layers) for trace in own.traces()], products)


def _require_calls(names: Sequence[str], called: set[Path]) -> None:
    for name in names:
        if not any(is_named(path, name) for path in called):
            raise ValueError(
                f"No segment can end at {name!r}: it is an input, is inside a loop or zoo.Recompute, or is not called "
                "as a layer. Name another one."
            )


def _warn_of_kept(plans: Sequence[Plan]) -> None:
    steps = ((plan.chain, *each) for plan in plans for each in enumerate(plan.chain.steps))
    if kept := [(chain, at, step.why_kept) for chain, at, step in steps if step.why_kept and not step.through_time]:
        chain, at, why = kept[0]
        more = f" The same goes for {len(kept) - 1} more, which the model's `plan` names." if kept[1:] else ""
        message = f"{report.name_of(chain, at, at + 1)!r} is kept, not recomputed: it {why}.{more}"
        warnings.warn(message, KeptLayerWarning, stacklevel=2)
