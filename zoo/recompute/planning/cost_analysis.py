"""What each node of a graph costs, from one trace that runs nothing.

The figures come from the operations that a layer really emits, so custom layers are costed like Keras's own.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from zoo.backend import costs, devices, keras_private, structure, tiler, tracing
from zoo.recompute.engine import row_tiles
from zoo.recompute.engine.composite import Composite, Cost, LayerPolicy, work
from zoo.recompute.engine.graph import Graph, Node, Values, is_foreign
from zoo.recompute.engine.row_tiles import Tiles
from zoo.recompute.planning import dry_run
from zoo.recompute.step_spec.budget import Workload

NOMINAL_BATCH = 32
TILED_ATTENTION, TILED_LOGITS, WHOLE_ATTENTION = "attention in tiles", "logits in tiles", "attention whole"
_KEPT_LOOP = "runs a loop that changes state or makes a choice"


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
    notes: tuple[str, ...] = ()  # on its attention and logits, where tiles are asked for
    in_loop: float = 0  # what its loops over tiles take for themselves
    pinned: float = 0  # their results, and others that no replay drops
    in_tiles: float = 0  # what its backward pass would need besides, without tiles
    repeated: float = 0  # the work of its tiles, which is not in `work`: it is repeated once under any plan


@dataclasses.dataclass
class GraphCosts:
    node_costs: list[NodeCost]
    sizes: dict[int, float]  # the bytes of each tensor
    saved: set[int]  # the tensors that some backward pass needs
    overhead: list[float]  # for each node, the bytes other than activations that are there during its backward pass
    shapes: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # of a Functional model's tensors

    @classmethod
    def of(
        cls, graph: Graph, node_costs: list[NodeCost], sizes: dict[int, float], workload: Workload | None
    ) -> "GraphCosts":
        if workload and any(TILED_LOGITS in own.notes for own in node_costs):  # their loops count as scratch space
            workload = dataclasses.replace(workload, loss_bytes=0)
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


class _Traced(NamedTuple):
    """The arguments of `of_operations` for one node."""

    ops: Sequence[tracing.Op]
    ends: Sequence[tracing.Symbol | None]


def analyse(graph: Graph, workload: Workload | None = None, in_tiles: bool = False) -> GraphCosts:
    """Cost a training call. Without a workload it is of a nominal size, and only activations are counted.

    With `in_tiles`, attention and logits run a few rows at a time where they can.
    """
    declared = keras.tree.flatten(workload.inputs) if workload else [graph.symbols[t] for t in graph.inputs]
    shapes = [costs.nominal(x.shape, NOMINAL_BATCH) for x in declared]
    batch_size = shapes[0][0] if shapes[0] else 1
    xla = uses_xla(workload)
    examined: list[NodeCost | _Traced] = []
    seen: dict[Any, tuple[NodeCost | _Traced, list[Any]]] = {}
    with dry_run.of(node.operation for node in graph.nodes), row_tiles.attention(in_tiles) as found:
        values = {t: tracing.placeholder(s, graph.symbols[t].dtype) for t, s in zip(graph.inputs, shapes, strict=True)}
        for node in graph.nodes:
            kind = _kind(node, values)
            if kind in seen:  # a deep network repeats a few layers many times, and tracing is slow
                values.update(zip(node.outputs, map(_like, seen[kind][1]), strict=True))
                examined.append(seen[kind][0])
                continue
            examined.append(_examine(node, values))
            for t in set(node.outputs) - values.keys():  # the node could not be traced
                symbol = graph.symbols[t]
                values[t] = tracing.placeholder(costs.nominal(symbol.shape, batch_size), symbol.dtype)
            made = [values[t] for t in node.outputs]
            if kind is not None and not any(keras_private.get_keras_mask(y) is not None or _is_square(y) for y in made):
                seen[kind] = examined[-1], made
        tiles = Tiles.of(found, [values[t] for t in graph.outputs] if tiles_logits(workload) else ())
    node_costs = [own if isinstance(own, NodeCost) else of_operations(*own, xla, tiles) for own in examined]
    sizes = {t: float(sum(map(costs.bytes_of, structure.split(value)[1]))) for t, value in values.items()}
    for t, value in values.items():
        if tiles and tracing.is_dense(value):
            sizes[t] = tiles.sizes.get(tracing.Symbol.of(value).number, sizes[t])
    known = {t: costs.nominal(x.shape) for t, x in values.items() if tracing.is_dense(x) and x.shape.rank is not None}
    return dataclasses.replace(GraphCosts.of(graph, node_costs, sizes, workload), shapes=known)


def tiles_logits(workload: Workload | None) -> bool:
    """Without a workload the loss is unknown, and we assume one of the usual ones."""
    return workload is None or workload.loss_is_rowwise


def uses_xla(workload: Workload | None) -> bool:
    """Without a workload we assume what Keras does by default, which is to compile on a GPU."""
    return workload.xla if workload else devices.targets_gpu()


def of_composite(layer: Composite, shape: tuple[int, ...]) -> NodeCost:
    forward, options = layer.costs(shape)
    return NodeCost(forward, heavy=True, options=options)


def of_operations(
    ops: Sequence[tracing.Op], ends: Sequence[tracing.Symbol | None], xla: bool, tiles: Tiles | None
) -> NodeCost:
    """`ends` are the node's inputs, then its outputs. One that is not a dense tensor is None."""
    usage = costs.usage(ops, xla, tiles.sizes if tiles else None)
    boundary = {usage.buffer(end): index for index, end in reversed(list(enumerate(ends))) if end}
    no_temporaries = {*boundary, *usage.overwritten, *(tiles.sizes if tiles else ())}
    logits = [end for end in ends if end and tiles and end.number in tiles.logits and usage.buffer(end) in usage.made]
    return NodeCost(
        work=work(usage.multiplications - usage.repeated, sum(usage.made.values()) - usage.rewritten),
        heavy=usage.multiplications > 0,
        inner=usage.kept(besides=boundary) + (0 if xla else usage.early),
        largest=max((size for buffer, size in usage.made.items() if buffer not in no_temporaries), default=0),
        scratch=usage.workspace if devices.targets_gpu() else 0 if xla else usage.scratch,
        in_loop=usage.in_loop,
        notes=_notes(ops, tiles) if tiles else (),
        pinned=usage.pinned,
        in_tiles=usage.in_tiles + sum(usage.made[usage.buffer(end)] for end in logits),
        repeated=work(usage.repeated, usage.rewritten),
        needs=tuple(boundary[buffer] for buffer in usage.saved if buffer in boundary),
        why_kept=_KEPT_LOOP if any(op.is_kept and "While" in op.type for op in ops) else None,
    )


def _notes(ops: Sequence[tracing.Op], tiles: Tiles) -> tuple[str, ...]:
    notes = [TILED_LOGITS for op in ops if op.outputs[0].number in tiles.logits]
    for y in (op.outputs[0] for op in ops if op.type == "Softmax" and op.outputs[0].number not in tiles.logits):
        notes += [TILED_ATTENTION] if y.number in tiles.sizes else [WHOLE_ATTENTION] * _is_square(y)
    return tuple(dict.fromkeys(notes))


def _is_square(x: Any) -> bool:
    """Whether it has the shape of self-attention's scores, with more rows than a tile."""
    shape = getattr(x, "shape", None)
    return bool(shape and len(shape) > 2 and shape[-2] == shape[-1] and (shape[-1] or math.inf) > tiler.ATTENTION_ROWS)


def _examine(node: Node, values: Values) -> NodeCost | _Traced:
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
    return _Traced(ops, [tracing.Symbol.of(x) if tracing.is_dense(x) else None for x in ends])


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
