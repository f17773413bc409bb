"""A Functional model's layers, as far as tiles need them: how far each one looks, and which of them form a run."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction


@dataclasses.dataclass(frozen=True)
class ReceptiveField:
    """One layer along one axis, which scales lengths by `up / stride`.

    An input of length `n` gives `(n * up + growth) // stride` outputs. Output `j` depends on the positions from
    `j * stride - before` to `j * stride + after` of the input as it is after being scaled up.
    """

    stride: int = 1
    before: int = 0
    after: int = 0
    growth: int = 0
    up: int = 1
    mirror: int = 0  # how far inwards it reads at a true border, besides


@dataclasses.dataclass(frozen=True)
class Layer:
    """One call of a layer or of a bare operation, between numbered tensors."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    fields: Sequence[ReceptiveField] = ()  # for each axis
    obstacle: str | None = None  # why it cannot run on a part of an image, as a phrase about it
    is_norm: bool = False  # it may take moments over the positions of an image
    is_live: bool = False  # it does so in this call
    follows_training: bool = False  # whether it does depends on `training`
    sets_training: bool = False  # it is called with its own
    is_padding: bool = False


@dataclasses.dataclass(frozen=True)
class LayerGraph:
    """The layers are in the order in which they run. A node of the trace has its layer's index in its key."""

    layers: Sequence[Layer]
    inputs: Sequence[int]
    outputs: Sequence[int]
    shapes: Mapping[int, tuple[int, ...]]
    sizes: Mapping[int, float]  # in bytes
    is_open: bool = False  # whether the sides of the inputs only stand in for unknown ones
    until: int | None = None  # how many of the first layers the user wants in tiles

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        uses = {tensor: index for index, layer in enumerate(self.layers) for tensor in layer.inputs}
        return uses | dict.fromkeys(self.outputs, len(self.layers))


@dataclasses.dataclass(frozen=True)
class Extent:
    """A run along one axis. A *period* is the shortest shift that moves each of its tensors by whole positions."""

    periods: Mapping[int, int]  # each tensor's positions in a period
    before: int  # the periods that a window needs on each side of its tile
    after: int

    @property
    def finest(self) -> int:
        return max(self.periods.values())

    def periods_in(self, tile: int) -> int:
        return max(tile // self.finest, 1)


@dataclasses.dataclass(frozen=True)
class Run:
    """Consecutive layers that turn some images into one, and so can be computed tile by tile."""

    start: int
    layers: Sequence[Layer]
    inputs: tuple[int, ...]
    output: int
    extents: Sequence[Extent]  # along each axis
    tile: int  # in positions of its finest tensor

    @classmethod
    def of(cls, graph: LayerGraph, start: int, stop: int, tile: int) -> "Run | str":
        """`layers[start:stop]`, or why they cannot be tiled together."""
        layers = graph.layers[start:stop]
        if reason := why_whole(layers):
            return reason
        made = [t for layer in layers for t in layer.outputs]
        outputs = [t for t in made if graph.last_use.get(t, -1) >= stop]
        if len(outputs) != 1:
            return "other tensors are needed beside its output. Name the end of a block"
        extents = [_extent(layers, outputs[0], axis) for axis in range(len(layers[-1].fields))]
        if None in extents:
            return "it joins tensors of different scales"
        inputs = tuple(sorted({t for layer in layers for t in layer.inputs} - set(made)))
        return cls(start, layers, inputs, outputs[0], [extent for extent in extents if extent], tile)

    @property
    def stop(self) -> int:
        return self.start + len(self.layers)

    @property
    def overlap(self) -> int:
        return max((own.before + own.after) * own.finest for own in self.extents)

    def levels(self) -> list[int]:
        """For each layer, how many live norms lie after each other on the way to its inputs."""
        depth, levels = dict.fromkeys(self.inputs, 0), list[int]()
        for layer in self.layers:
            levels.append(max(depth[t] for t in layer.inputs))
            depth[layer.outputs[0]] = levels[-1] + layer.is_live
        return levels


def why_whole(layers: Sequence[Layer]) -> str | None:
    """The first reason for which these layers cannot run in tiles."""
    reasons = [f"{layer.name!r} {layer.obstacle}" for layer in layers if layer.obstacle]
    if any(layer.follows_training for layer in layers):  # we must know which norms are live before any layer runs
        own = "it is called with its own `training`, beside a batch norm that is not frozen"
        reasons += [f"{layer.name!r}: {own}" for layer in layers if layer.sets_training]
    return next(iter(reasons), None)


def _extent(layers: Sequence[Layer], output: int, axis: int) -> Extent | None:
    """None if two ways through the run scale a tensor differently, or if one leads nowhere."""
    rates = {output: Fraction(1)}  # positions for each of the output's
    for layer in reversed(layers):
        if layer.outputs[0] not in rates:
            return None
        rate = rates[layer.outputs[0]] * layer.fields[axis].stride / layer.fields[axis].up
        if any(rates.setdefault(t, rate) != rate for t in layer.inputs):
            return None
    period = math.lcm(*(rate.denominator for rate in rates.values()))
    periods = {t: int(rate * period) for t, rate in rates.items()}
    # In a window's result, how many positions are wrong at the start, and wrong or missing before its last period ends.
    wrong = dict.fromkeys(periods, (0, 0))
    for layer in layers:
        own = layer.fields[axis]
        first, last = (max(wrong[t][side] for t in layer.inputs) * own.up for side in (0, 1))
        first, last = first + own.before, last + own.after + 1 - own.stride
        wrong[layer.outputs[0]] = -(-first // own.stride), -(-last // own.stride)
    needed = [output, *(layer.inputs[0] for layer in layers if layer.is_norm)]
    before, after = (max(0, *(-(-wrong[t][side] // periods[t]) for t in needed)) for side in (0, 1))
    for layer in layers:
        if mirror := layer.fields[axis].mirror:  # even a tile of one period must be right for as far as a mirror reads
            least = sum(max(side, 0) for side in wrong[layer.inputs[0]]) + mirror + 1
            after = max(after, -(-least // periods[layer.inputs[0]]) - before - 1)
    return Extent(periods, before, after)
