"""A plan is plain data: a tree of segments that says what happens to each node of a graph."""

import dataclasses
from collections.abc import Sequence

from zoo import backend
from zoo.recompute.engine import sweep
from zoo.recompute.engine.composite import LayerPolicy
from zoo.recompute.engine.graph import Graph, Values


@dataclasses.dataclass(frozen=True)
class Keep:
    """Run `nodes[start:stop]` plainly."""

    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class CompositeSegment:
    """Let a composite layer recompute itself."""

    start: int
    policy: LayerPolicy

    @property
    def stop(self) -> int:
        return self.start + 1


@dataclasses.dataclass(frozen=True)
class Replay:
    """Keep only what enters these segments, and run them again in the backward pass.

    With `keeps_products`, each segment inside is a replay, and what it makes from a convolution or a matrix product is
    kept too. That leaves such tensors as a residual block's sum, which are cheap to compute again from those.

    With `is_tail`, it is no replay itself. It holds the model's last segments, which are kept instead of replayed when
    a traced backward pass follows them directly.
    """

    inside: tuple["Segment", ...]
    keeps_products: bool = False
    is_tail: bool = False

    @property
    def options(self) -> backend.segments.Options:
        return backend.segments.Options(has_tiles(self.inside), self.keeps_products, self.is_tail)

    @property
    def start(self) -> int:
        return self.inside[0].start

    @property
    def stop(self) -> int:
        return self.inside[-1].stop


Segment = Keep | CompositeSegment | Replay


def has_tiles(segments: Sequence[Segment]) -> bool:
    return any(
        has_tiles(s.inside) if isinstance(s, Replay) else s == CompositeSegment(s.start, "memory") for s in segments
    )


def as_kept(segments: Sequence[Segment]) -> list[Segment]:
    """What a tail's segments amount to when they are kept. Replays inside them remain."""
    kept: list[Segment] = []
    for each in segments:
        is_composite = isinstance(each, CompositeSegment)
        kept += (
            each.inside if isinstance(each, Replay) else [CompositeSegment(each.start, False) if is_composite else each]
        )
    return kept


def run(graph: Graph, segments: Sequence[Segment], values: Values) -> Values:
    """Run consecutive segments on `values`, which is used up. Returns the tensors that later nodes need."""
    for segment in segments:
        if isinstance(segment, Replay):
            with sweep.recomputed(segment.options):
                run(graph, segment.inside, values)
            continue
        options = {"policy": segment.policy} if isinstance(segment, CompositeSegment) else {}
        for index in range(segment.start, segment.stop):
            values.update(graph.nodes[index].run(values, **options))
            _drop_dead(graph, values, index + 1)
    return values


def _drop_dead(graph: Graph, values: Values, position: int) -> None:
    """Forget the tensors that no later node needs. In eager mode the dictionary would keep them all alive."""
    for tensor in [t for t in values if graph.last_use.get(t, -1) < position]:
        del values[tensor]
