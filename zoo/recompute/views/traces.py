"""The trace of a subclassed model's code, as a graph of layer calls that the planner can cut."""

import bisect
import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from zoo.backend import autodiff, costs, keras_private, keras_training, segments, tracing
from zoo.recompute.engine import composite, row_tiles
from zoo.recompute.engine.composite import Composite, LayerPolicy
from zoo.recompute.engine.graph import Graph, Node, is_foreign
from zoo.recompute.engine.multi_pass import MultiPassModel
from zoo.recompute.layer import Recompute
from zoo.recompute.planning import cost_analysis, dry_run
from zoo.recompute.planning.estimate import Estimator
from zoo.recompute.step_spec.budget import Workload

CALL, TRAIN_STEP = "call", "train_step"

Key = tuple[tuple[str, ...], int]  # the names of the layers around a node, and how many nodes had those before it

_current = contextvars.ContextVar["Trace | None"]("trace", default=None)


@dataclasses.dataclass
class _LayerCall:
    """The operations of one call of a layer, or those between two such calls. It becomes a node."""

    key: Key
    scope: Any  # of the innermost layer call, or None
    start: int
    stop: int = 0
    ops: list[tracing.Op] = dataclasses.field(default_factory=list)
    shape: tuple[int, ...] | None = None  # of a composite layer's input
    is_open: bool = True


class Trace:
    """A context that notes each operation, and the layer whose call ran it. It holds no tensor.

    Args:
        policy_of: The policy for the call of a composite layer that has this key.
        own_layers: How many of the layer calls that are under way belong to the traced code. With -1, the next
            call does not either.
        is_step: Whether the code takes gradients itself, so that only its forward passes count.
    """

    def __init__(
        self, policy_of: Callable[[Key], LayerPolicy] = lambda _: False, own_layers: int = 0, is_step: bool = False
    ) -> None:
        self.graph, self._policy_of, self._is_step = tracing.current_graph(), policy_of, is_step
        self._depth = max(len(keras_private.layers_being_called()) - own_layers, 0)
        self._passes: list[list[_LayerCall]] = [] if is_step else [[]]
        self._is_forward, self._position = not is_step, segments.position()
        self._pending: list[tracing.Op] = []
        self.tiles: row_tiles.Tiles | None = None  # set afterwards, if attention and logits were to run in tiles
        self._counts = collections.Counter[tuple[str, ...]]()

    @contextlib.contextmanager
    def recording(self) -> Iterator["Trace"]:
        tokens = _current.set(self), composite.policy_source.set(self._begin_composite)
        try:
            with tracing.watch(self._observe):
                yield self
        finally:
            _current.reset(tokens[0])
            composite.policy_source.reset(tokens[1])

    @functools.cached_property
    def spans(self) -> dict[Key, tuple[int, int]]:
        """The positions of each node's operations, as `segments.position` counts them."""
        return {each.key: (each.start, each.stop) for calls in self._passes for each in calls}

    def passes(self, workload: Workload | None = None) -> list[tuple[list[Key], Estimator]]:
        """For each forward pass, the keys of its nodes and their costs."""
        return [([each.key for each in own], _estimator(own, workload, self.tiles)) for own in self._passes if own]

    def _observe(self, op: tracing.Op) -> None:
        is_own = tracing.current_graph() is self.graph  # the body of a loop or function is part of its operation
        if self._is_step and is_own and not self._in_forward_pass(op):
            self._position = segments.position()
            return
        self._pending.append(op)
        makes_activation = any(y.is_differentiable and y.shape.rank not in (0, 1) for y in op.outputs)
        if is_own and makes_activation and op.type not in (*costs.WEIGHT_OPS, "Const"):
            call = self._layer_call()
            call.ops += self._pending
            self._pending, self._position = [], segments.position()
            call.stop = self._position
            # The user's own code may hold many layers' worth of work, so it can be cut after each product.
            is_users = call.scope is None or (is_foreign(call.scope.caller) and call.shape is None)
            call.is_open = not (is_users and costs.multiplications(op))

    def _in_forward_pass(self, op: tracing.Op) -> bool:
        if autodiff.tape_is_open() and not self._is_forward:
            self._is_forward, self._pending = True, []
            self._passes.append([])
        elif op.is_gradient and not autodiff.tape_is_open():
            self._is_forward = False
        return self._is_forward

    def _layer_call(self) -> _LayerCall:
        """The one for the layer that is being called. A layer that recomputes itself is not opened."""
        scopes = keras_private.layers_being_called()[self._depth :]
        closed = (depth for depth, each in enumerate(scopes, 1) if isinstance(each.caller, Composite | Recompute))
        scopes = scopes[: next(closed, None)]
        scope, calls = scopes[-1] if scopes else None, self._passes[-1]
        if not (calls and calls[-1].scope is scope and calls[-1].is_open):
            path = tuple(each.name for each in scopes)
            calls.append(_LayerCall((path, self._counts[path]), scope, self._position, self._position))
            self._counts[path] += 1
        return calls[-1]

    def _begin_composite(self, layer: Composite, x: Any) -> LayerPolicy:
        if not self._passes or tracing.current_graph() is not self.graph:
            return self._policy_of(((), -1))
        call = self._layer_call()
        if call.scope is not None and vars(call.scope.caller) is vars(layer):
            call.shape = costs.nominal(x.shape, cost_analysis.NOMINAL_BATCH)
        return self._policy_of(call.key)


def is_recording() -> bool:
    """Whether the operations that run now are part of a trace that will be cut as a whole."""
    trace = _current.get()
    return trace is not None and trace.graph is tracing.current_graph()


def pass_name(index: int) -> str:
    return f"pass {index + 1}"


def of_model(
    model: keras.Model, inputs: Any, in_tiles: bool = False, workload: Workload | None = None
) -> dict[str, Trace]:
    """A dry run of each part of a plain model's training step, by name. `inputs` are KerasTensors."""
    traces: dict[str, Trace] = {}
    outputs: Any = ()
    with dry_run.of([model]), row_tiles.attention(in_tiles) as found:
        data = keras.tree.map_structure(
            lambda x: tracing.placeholder(costs.nominal(x.shape, cost_analysis.NOMINAL_BATCH), x.dtype), inputs
        )
        if isinstance(model, MultiPassModel):
            values = model.named(data)
            for index, each in enumerate(model.passes()):
                with Trace().recording() as traces[pass_name(index)]:
                    values.update(each.fn(values))
        elif keras_private.has_call(model):
            with Trace(own_layers=-1).recording() as traces[CALL]:
                outputs = model(data)
        else:
            with keras_training.intercepting_updates(model), Trace(is_step=True).recording() as traces[TRAIN_STEP]:
                model.train_step(data)
        tiles = row_tiles.Tiles.of(found, outputs if cost_analysis.tiles_logits(workload) else ())
    for trace in traces.values():
        trace.tiles = tiles
    return traces


def _estimator(calls: list[_LayerCall], workload: Workload | None, tiles: row_tiles.Tiles | None) -> Estimator:
    """The calls as a graph with its costs.

    Tensors are numbered as they are made, so a tensor's number tells which call made it. That also works for the
    results of a `tf.function`, whose operations we do not see.
    """
    ends = [max((y.number for op in each.ops for y in op.outputs), default=0) for each in calls]
    weights = {y.number for each in calls for op in each.ops if op.type == "ReadVariableOp" for y in op.outputs}
    first = min((y.number for each in calls for op in each.ops for y in op.outputs), default=0)
    inputs: list[dict[int, tracing.Symbol]] = [{} for _ in calls]
    outputs: list[dict[int, tracing.Symbol]] = [{} for _ in calls]
    for index, call in enumerate(calls):
        for x in (x for op in call.ops for x in op.inputs if x.number not in weights):
            maker = bisect.bisect_left(ends, x.number) if x.number >= first else -1
            if maker < index and x.shape.rank not in (0, 1):
                inputs[index][x.number] = x
                if maker >= 0:
                    outputs[maker][x.number] = x
    results = {y.number: y for op in calls[-1].ops[-1:] for y in op.outputs[:1]}
    outputs[-1] = results
    nodes, node_costs = [], []
    for call, used, made in zip(calls, inputs, outputs, strict=True):
        layer = call.scope and call.scope.caller
        nodes.append(Node(call.key[0] or (CALL,), layer, None, tuple(used), tuple(made), weights=_weights(layer)))
        if call.shape is None:
            ops = [_at_nominal_batch(op) for op in call.ops]
            node_costs.append(
                cost_analysis.of_operations(
                    ops, [*used.values(), *made.values()], cost_analysis.uses_xla(workload), tiles
                )
            )
        else:
            node_costs.append(cost_analysis.of_composite(layer, call.shape))
    sizes = {number: float(costs.bytes_of(_sized(x))) for own in (*inputs, *outputs) for number, x in own.items()}
    sizes |= tiles.sizes if tiles else {}
    graph = Graph(tuple(nodes), (), tuple(results))
    return Estimator(graph, cost_analysis.GraphCosts.of(graph, node_costs, sizes, workload))


def _weights(layer: keras.Layer | None) -> tuple[keras.Variable, ...]:
    if isinstance(layer, Composite | Recompute):
        return tuple(layer.trainable_weights)
    return tuple(keras_private.own_trainable_weights(layer)) if layer else ()


def _at_nominal_batch(op: tracing.Op) -> tracing.Op:
    return dataclasses.replace(op, inputs=list(map(_sized, op.inputs)), outputs=list(map(_sized, op.outputs)))


def _sized(x: tracing.Symbol) -> tracing.Symbol:
    """An unknown batch must not count as 1, or the weights would seem larger than the activations."""
    return x if x.shape.rank is None else x.with_shape(costs.nominal(x.shape, cost_analysis.NOMINAL_BATCH))
