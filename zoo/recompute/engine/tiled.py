"""One step, piece by piece, in both passes (Pinckaers et al. 2019, arXiv:1911.04432, for convolutions).

The output is cut into tiles. Each is computed from a window of the input that holds all that it depends on, and the
rest of that window's result is dropped. The gradient is linear in the incoming one, so it is the sum over the tiles
of each tile's share pulled back through its window. The input's gradients overlap, and add.

Three choices make any size exact, with one trace for all tiles:

- A window starts at a multiple of the stride, so that its result lies on the grid of the whole output.
- Its length equals the input's modulo the stride, so that every layer pads and rounds as it does on the whole.
- At a border it slides inwards rather than being padded, so that the layers' own padding falls on the true border.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from keras import ops

from zoo.backend import Gradients, Size, Tensor, autodiff, order, replay_count, segments, windows
from zoo.recompute.engine import sweep
from zoo.recompute.engine.errors import NotReplayableError
from zoo.recompute.engine.sweep import Step, Tensors
from zoo.recompute.engine.weights import Weights

KEY = "window"  # of the input that is cut, and of the step's one output
ORIGIN = "origin"  # of the window's start in the whole input, along each axis


@dataclasses.dataclass(frozen=True)
class Axis:
    """Output `j` depends on the inputs from `j * stride - before` to `j * stride + after`."""

    inputs: Size
    outputs: Size
    size: Size  # of a tile, in inputs
    stride: int = 1
    before: int = 0
    after: int = 0

    @functools.cached_property
    def count(self) -> Size:
        return -(-self.outputs // windows.most(self.size // self.stride, 1))

    @functools.cached_property
    def tile(self) -> Size:
        """In outputs. Tiles are as even as their number allows, since a short last one would cost a whole window."""
        return -(-self.outputs // self.count)

    @functools.cached_property
    def window(self) -> Size:
        needed = (self._lead + self.tile - 1) * self.stride + max(self.after, 0) + 1
        return windows.least(needed + (self.inputs - needed) % self.stride, self.inputs)

    def start(self, index: Tensor) -> Tensor:
        """Where this tile's window starts, in outputs."""
        return ops.clip(index * self.tile - self._lead, 0, (self.inputs - self.window) // self.stride)

    @property
    def _lead(self) -> int:
        return math.ceil(self.before / self.stride)


def tiled(
    step: Step,
    weights: Weights,
    x: Tensor,
    axes: Sequence[Axis],
    rest: Sequence[int],
    dtype: str,
    shared: Tensors | None = None,
    batch: Size | None = None,
) -> Tensor:
    """`step` on `x`, tile by tile along the axes after the batch's. Its output ends in the sizes `rest`.

    The output starts with the size `batch`, if that is not the first size of `x`.
    Every tile also gets the whole of the `shared` tensors, whose gradients are summed as the weights' are.
    The step may read the `weights`. It may not change state or add losses, which it would do once for each tile.
    """
    shared = shared or {}
    count, lengths = math.prod(axis.count for axis in axes), [axis.window for axis in axes]

    def locate(index: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The window's start in the input and in the output, and the tile's start in the window's result."""
        numbers: list[Tensor] = []
        for axis in reversed(axes):
            index, numbers = index // axis.count, [index % axis.count, *numbers]
        starts = [axis.start(number) for axis, number in zip(axes, numbers, strict=True)]
        firsts = [number * axis.tile - start for axis, number, start in zip(axes, numbers, starts, strict=True)]
        return [start * axis.stride for axis, start in zip(axes, starts, strict=True)], starts, firsts

    def forward(image: Tensor, inputs: Tensors) -> Tensor:
        def add_tile(index: Tensor, state: list[Tensor]) -> list[Tensor]:
            origin, starts, firsts = locate(index)
            result = step({**inputs, KEY: windows.take(image, origin, lengths), ORIGIN: origin})[KEY]
            return [windows.add(state[0], windows.only(result, firsts, [axis.tile for axis in axes]), starts)]

        shape = [windows.sizes(image)[0] if batch is None else batch, *(axis.outputs for axis in axes), *rest]
        zeros = ops.zeros(shape, windows.type_for_adding(dtype))
        return ops.cast(windows.loop(count, add_tile, order.firmly_after([zeros], [image]))[0], dtype)

    with weights.recording():  # on detached tensors, so that no tape keeps the tiles
        output = forward(autodiff.detach(x), {key: autodiff.detach(value) for key, value in shared.items()})
    if autodiff.has_tangents(*map(autodiff.copy, (x, *weights.values, *shared.values()))):
        raise NotReplayableError(
            f"Cannot recompute {weights.name!r} in tiles under forward-mode differentiation. "
            'Use a GradientTape, or a model that is not streamed and a policy other than "memory".'
        )
    if not autodiff.is_differentiable(output) or not (autodiff.is_tracing() or sweep.is_wanted()):
        return output
    # A graph prunes a gradient that nobody uses. Eagerly, the image's would be computed for nothing.
    wants_input = autodiff.is_differentiable(x) and (autodiff.is_tracing() or autodiff.is_watched(x))
    whole, names, first_shared = [*weights.values, *shared.values()], list(shared), len(weights.values)
    learns = [*(variable.trainable for variable in weights.variables), *[True] * len(shared)]
    summed = [i for i, value in enumerate(whole) if learns[i] and autodiff.is_differentiable(value)]
    kept = segments.saved(x, *whole)

    def backward(upstream: Tensor) -> Gradients:
        replay_count.add(weights)
        image, *reads = order.barrier(kept(), [upstream])
        given = ops.convert_to_tensor(upstream)

        def add_tile(index: Tensor, sums: list[Tensor]) -> list[Tensor]:
            origin, starts, firsts = locate(index)
            window, values = windows.take(image, origin, lengths), [autodiff.copy(value) for value in reads]
            extents = [axis.outputs - (axis.inputs - axis.window) // axis.stride for axis in axes]
            share = windows.only(windows.take(given, starts, extents), firsts, [axis.tile for axis in axes])
            sources = [*(values[i] for i in summed), *[window] * wants_input]
            inputs = {**dict(zip(names, values[first_shared:], strict=True)), KEY: window, ORIGIN: origin}
            with weights.replaced_by(values[:first_shared]):
                gradients = autodiff.vjp(lambda: [step(inputs)[KEY]], sources, [share])
            new = [total if g is None else total + g for total, g in zip(sums[: len(summed)], gradients, strict=False)]
            return [*new, windows.add(sums[-1], gradients[-1], origin)] if wants_input else new

        zeros = [ops.zeros_like(reads[i]) for i in summed]
        zeros += [ops.zeros_like(image, windows.type_for_adding(image.dtype))] if wants_input else []
        sums = windows.loop(count, add_tile, order.firmly_after(zeros, [given]))
        return [*sums[:-1], ops.cast(sums[-1], image.dtype)] if wants_input else list(sums)

    sources = [*(whole[i] for i in summed), *[x] * wants_input]
    return autodiff.attach(output, sources, backward) if sources else output
