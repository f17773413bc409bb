"""A plan is a tree of segments, which says what happens to each step of a chain."""

import dataclasses
from collections.abc import Iterator, Sequence

from zoo.plan.trace import LayerPolicy


@dataclasses.dataclass(frozen=True)
class Keep:
    """Run `steps[start:stop]` plainly."""

    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class _OneStep:
    start: int

    @property
    def stop(self) -> int:
        return self.start + 1


@dataclasses.dataclass(frozen=True)
class Delegated(_OneStep):
    """Let a composite layer recompute itself."""

    policy: LayerPolicy


@dataclasses.dataclass(frozen=True)
class Tiled(_OneStep):
    """Compute a run of layers tile by tile, in both passes."""


@dataclasses.dataclass(frozen=True)
class ThroughTime(_OneStep):
    """Keep a loop's state only now and then, and replay the steps between. See `loops.py`."""


@dataclasses.dataclass(frozen=True)
class Group:
    inside: tuple["Segment", ...]

    @property
    def start(self) -> int:
        return self.inside[0].start

    @property
    def stop(self) -> int:
        return self.inside[-1].stop


class Replay(Group):
    """Keep only what enters these segments, and run them again in the backward pass."""


class CheapReplay(Group):
    """Each segment inside is a replay, and what it makes from a convolution or a matrix product is kept.

    That leaves such tensors as a residual block's sum, which are cheap to compute again from those.
    """


class Tail(Group):
    """A model's last segments, which are kept instead of replayed when a traced backward pass follows them directly."""

    def as_kept(self) -> list["Segment"]:
        """What they amount to then. Replays inside them remain."""
        kept: list[Segment] = []
        for each in self.inside:
            own = Delegated(each.start, False) if isinstance(each, Delegated) else each
            kept += each.inside if isinstance(each, Group) else [own]
        return kept


Segment = Keep | Delegated | Tiled | ThroughTime | Group


def walk(segments: Sequence[Segment]) -> Iterator[Segment]:
    """Each segment, before those inside it."""
    for segment in segments:
        yield segment
        yield from walk(segment.inside if isinstance(segment, Group) else ())


def joined(segments: Sequence[Segment]) -> list[Segment]:
    """The same plan with neighbouring kept segments as one."""
    result: list[Segment] = []
    for segment in segments:
        if isinstance(segment, Keep) and result and isinstance(result[-1], Keep):
            segment = Keep(result.pop().start, segment.stop)
        result.append(segment)
    return result
