"""What each node of a graph costs, from one trace that runs nothing.

The figures come from the operations that a layer really emits, so custom layers are costed like Keras's own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from zoo.backend import costs, devices, keras_private, structure, tracing
from zoo.recompute.engine.composite import Composite, Cost, LayerPolicy, work
from zoo.recompute.engine.graph import Graph, Node, Values, is_foreign
from zoo.recompute.planning import dry_run
from zoo.recompute.step_spec.budget import Workload

NOMINAL_BATCH = 32


@dataclasses.dataclass(frozen=True)
class NodeCost:
    """One node, in bytes and in the unit of `work`."""

    work: float = 0
    heavy: bool = False  # it holds a convolution or a matrix product
    inner: float = 0  # what its backward pass needs besides its inputs and outputs
    largest: float = 0  # its largest intermediate tensor
    scratch: float = 0  # what its kernels take for themselves
    needs: tuple[int, ...] = ()  # what its backward pass needs, as positions in the list (*inputs, *outputs)
    why_kept: str | None = None  # why it cannot be recomputed, as a phrase about it
    options: dict[LayerPolicy, Cost] | None = None  # for a Composite


@dataclasses.dataclass
class GraphCosts:
    node_costs: list[NodeCost]
    sizes: dict[int, float]  # the bytes of each tensor
    saved: set[int]  # the tensors that some backward pass needs
    overhead: list[float]  # for each node, the bytes other than activations that are there during its backward pass

    @classmethod
    def of(
        cls, graph: Graph, node_costs: list[NodeCost], sizes: dict[int, float], workload: Workload | None
    ) -> "GraphCosts":
        fuses = devices.targets_gpu() and uses_xla(workload)
        if fuses:
            node_costs = [_fused(node, own, sizes) for node, own in zip(graph.nodes, node_costs, strict=True)]
        pairs = list(zip(graph.nodes, node_costs, strict=True))
        saved = {(*node.inputs, *node.outputs)[index] for node, own in pairs for index in own.needs}
        if fuses:  # a tensor between two cheap layers is computed again by the kernels that need it
            written = {*graph.outputs, *(t for node, own in pairs if own.heavy for t in node.inputs)}
            cheap = [node for node, own in pairs if not own.heavy and saved.issuperset(node.inputs)]
            saved -= {t for node in cheap for t in node.outputs} - written
        return cls(
            node_costs, sizes, saved, _overhead(graph, node_costs, workload) if workload else [0.0] * len(node_costs)
        )


def analyse(graph: Graph, workload: Workload | None = None) -> GraphCosts:
    """Cost a training call. Without a workload it is of a nominal size, and only activations are counted."""
    declared = keras.tree.flatten(workload.inputs) if workload else [graph.symbols[t] for t in graph.inputs]
    shapes = [costs.nominal(x.shape, NOMINAL_BATCH) for x in declared]
    batch_size = shapes[0][0] if shapes[0] else 1
    xla = uses_xla(workload)
    node_costs: list[NodeCost] = []
    seen: dict[Any, tuple[NodeCost, list[Any]]] = {}
    with dry_run.of(node.operation for node in graph.nodes):
        values = {t: tracing.placeholder(s, graph.symbols[t].dtype) for t, s in zip(graph.inputs, shapes, strict=True)}
        for node in graph.nodes:
            kind = _kind(node, values)
            if kind in seen:  # a deep network repeats a few layers many times, and tracing is slow
                values.update(zip(node.outputs, map(_like, seen[kind][1]), strict=True))
                node_costs.append(seen[kind][0])
                continue
            node_costs.append(_examine(node, values, xla))
            for t in set(node.outputs) - values.keys():  # the node could not be traced
                symbol = graph.symbols[t]
                values[t] = tracing.placeholder(costs.nominal(symbol.shape, batch_size), symbol.dtype)
            if kind is not None and not any(keras_private.get_keras_mask(values[t]) is not None for t in node.outputs):
                seen[kind] = node_costs[-1], [values[t] for t in node.outputs]
    sizes = {t: float(sum(map(costs.bytes_of, structure.split(value)[1]))) for t, value in values.items()}
    return GraphCosts.of(graph, node_costs, sizes, workload)


def uses_xla(workload: Workload | None) -> bool:
    """Without a workload we assume what Keras does by default, which is to compile on a GPU."""
    return workload.xla if workload else devices.targets_gpu()


def of_composite(layer: Composite, shape: tuple[int, ...]) -> NodeCost:
    forward, options = layer.costs(shape)
    return NodeCost(forward, heavy=True, options=options)


def of_operations(ops: Sequence[tracing.Op], ends: Sequence[tracing.Symbol | None], xla: bool) -> NodeCost:
    """`ends` are the node's inputs, then its outputs. One that is not a dense tensor is None."""
    usage = costs.usage(ops, xla)
    boundary = {usage.buffer(end): index for index, end in reversed(list(enumerate(ends))) if end}
    no_temporaries = boundary.keys() | usage.overwritten
    return NodeCost(
        work=work(usage.multiplications, sum(usage.made.values())),
        heavy=usage.multiplications > 0,
        inner=usage.kept(besides=boundary) + (0 if xla else usage.early),
        largest=max((size for buffer, size in usage.made.items() if buffer not in no_temporaries), default=0),
        scratch=usage.workspace if devices.targets_gpu() else 0 if xla else usage.scratch,
        needs=tuple(boundary[buffer] for buffer in usage.saved if buffer in boundary),
        why_kept="runs a loop that changes state" if any(op.is_kept_loop for op in ops) else None,
    )


def _examine(node: Node, values: Values, xla: bool) -> NodeCost:
    """Trace one node, and add its outputs to `values`."""
    if isinstance(node.operation, Composite):
        shape = costs.nominal(values[node.inputs[0]].shape)
        output_shape = node.operation.compute_output_shape(shape)
        values[node.outputs[0]] = tracing.placeholder(output_shape, node.operation.compute_dtype)
        return of_composite(node.operation, shape)
    ops: list[tracing.Op] = []
    try:
        with tracing.watch(ops.append):
            values.update(node.run(values))
    except Exception:  # it runs only eagerly, or not at the nominal size. Its cost is unknown, but it still works
        return NodeCost(needs=tuple(range(len(node.inputs))))
    ends = [values.get(t) for t in (*node.inputs, *node.outputs)]
    return of_operations(ops, [tracing.Symbol.of(x) if tracing.is_dense(x) else None for x in ends], xla)


def _fused(node: Node, cost: NodeCost, sizes: dict[int, float]) -> NodeCost:
    """XLA's GPU compiler makes a cheap layer into kernels that read its inputs and write no intermediate tensor."""
    if cost.heavy:
        return cost
    if cost.inner < sum(sizes[t] for t in node.inputs) / 2:  # a dropout mask, which is kept
        return dataclasses.replace(cost, largest=0)
    return dataclasses.replace(cost, inner=0, largest=0, needs=(*cost.needs, *range(len(node.inputs))))


def _overhead(graph: Graph, node_costs: Sequence[NodeCost], workload: Workload) -> list[float]:
    """The weight gradients of this node and the later ones, its scratch space and, for the last node, the loss."""
    overhead: list[float] = []
    gradients, counted = 0.0, set()
    for node, own in zip(reversed(graph.nodes), reversed(node_costs), strict=True):
        for weight in node.weights:
            gradients += 0 if id(weight) in counted else costs.bytes_of(weight)
            counted.add(id(weight))
        overhead.append(gradients + max(own.scratch, 0 if overhead else workload.loss_bytes))
    return overhead[::-1]


def _kind(node: Node, values: Values) -> tuple[Any, ...] | None:
    """A key that is equal for calls that are sure to emit the same operations, or None if we cannot tell."""
    layer, inputs = node.operation, [values[t] for t in node.inputs]
    if not isinstance(layer, keras.Layer) or isinstance(layer, Composite) or keras_private.children(layer):
        return None
    if is_foreign(layer) or node.call.arguments.kwargs.keys() - {"mask"} or len(set(node.inputs)) < len(inputs):
        return None
    if not all(map(tracing.is_dense, inputs)) or any(keras_private.get_keras_mask(x) is not None for x in inputs):
        return None
    try:
        config = {key: value for key, value in layer.get_config().items() if key != "name"}
    except (NotImplementedError, TypeError, ValueError):
        return None
    training = keras_private.CallState.current().arguments.get("training")
    return type(layer), repr(config), training, tuple((str(x.shape), x.dtype) for x in inputs)


def _like(tensor: Any) -> Any:
    return tracing.placeholder(tensor.shape, tensor.dtype)
