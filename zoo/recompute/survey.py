"""What each node of a graph costs, and whether it can be replayed, from one trace that runs nothing.

The figures come from the operations that a layer really emits, so custom layers are costed like Keras's own.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from zoo.backend import costs, structure, tracing
from zoo.recompute import adapters
from zoo.recompute.audit import audit
from zoo.recompute.composite import Composite, Cost, UnitPolicy, work
from zoo.recompute.graph import Graph, Node, Values

# Stands in for an unknown height, width or length. It can be halved often, as U-Nets need, and only proportions matter.
NOMINAL_SIZE = 256


@dataclasses.dataclass
class Facts:
    """One node, in bytes and in the unit of `work`."""

    work: float = 0
    heavy: bool = False  # it holds a convolution or a matrix product
    inner: float = 0  # what its backward pass needs besides its inputs and outputs
    largest: float = 0  # its largest intermediate tensor
    hazard: str | None = None
    options: dict[UnitPolicy, Cost] | None = None  # for a Composite


@dataclasses.dataclass
class Survey:
    facts: list[Facts]
    sizes: dict[int, float]  # the bytes of each tensor
    saved: set[int]  # the tensors that some backward pass needs


def survey(graph: Graph, shapes: Sequence[Sequence[int]] | None = None) -> Survey:
    """Cost a training call on inputs of these shapes; by default on one sample."""
    found = Survey([], {}, set())
    with tracing.scratch_graph(), adapters.Ambience({"training": True}).restored():
        shapes = shapes or [_nominal(graph.symbols[t].shape, 1) for t in graph.inputs]
        batch = shapes[0][0] if shapes[0] else 1
        values = {t: tracing.placeholder(s, graph.symbols[t].dtype) for t, s in zip(graph.inputs, shapes, strict=True)}
        for node in graph.nodes:
            facts = _examine(node, values, found.saved)
            for t in node.outputs:
                if t not in values:  # the node could not be traced
                    values[t] = tracing.placeholder(_nominal(graph.symbols[t].shape, batch), graph.symbols[t].dtype)
            found.facts.append(facts)
    for t, value in values.items():
        found.sizes[t] = sum(map(_bytes, structure.split(value)[1]))
    return found


def _examine(node: Node, values: Values, saved: set[int]) -> Facts:
    """Trace one node: add its outputs to `values`, and the tensors that its gradient needs to `saved`."""
    if isinstance(node.operation, Composite):
        shape = _nominal(values[node.inputs[0]].shape, 1)
        output_shape = node.operation.compute_output_shape(shape)
        values[node.outputs[0]] = tracing.placeholder(output_shape, node.operation.compute_dtype)
        forward, options = node.operation.costs(shape)
        return Facts(forward, heavy=True, options=options)
    try:
        traced = audit(lambda: node.run(values), [node.operation])
    except Exception:  # it runs only eagerly, or not at the nominal size: the real run is still watched
        saved.update(node.inputs)
        return Facts()
    values.update(traced.result or {})

    usage = costs.usage(traced.ops, _bytes)
    boundary = {usage.buffer(values[t]): t for t in (*node.outputs, *node.inputs) if t in values}
    saved.update(boundary[buffer] for buffer in usage.saved if buffer in boundary)
    inner = {buffer: size for buffer, size in usage.made.items() if buffer not in boundary}
    return Facts(
        work=work(usage.multiplications, sum(usage.made.values())),
        heavy=usage.multiplications > 0,
        inner=usage.hidden + sum(size for buffer, size in inner.items() if buffer in usage.saved),
        largest=max(inner.values(), default=0),
        hazard=traced.hazard,
    )


def _nominal(shape: Sequence[int | None], batch: int) -> tuple[int, ...]:
    return tuple((NOMINAL_SIZE if axis else batch) if size is None else size for axis, size in enumerate(shape))


def _bytes(tensor: Any) -> float:
    if tensor.shape.rank is None or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return 0
    return math.prod(_nominal(tensor.shape, 1)) * tensor.dtype.size
