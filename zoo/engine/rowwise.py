"""A layer on sequences, each of whose output rows depends on one input row and on a context that all rows share.

Attention is such a layer: its context is the keys and values. So the rows can be computed a few at a time, with a
plain softmax over whole rows, and the length × length matrix never exists (Rabe and Staats 2021, arXiv:2112.05682).

The layer describes itself once, as a context and a list of stages. Each policy is a way to run those:

    False      one after the other
    "speed"    one replay for each stage, which ends with a matrix product that the replay does not need
    True       one replay of them all
    "memory"   the same, with the stages tiled. Its replay needs no output, so a graph still repeats them only once
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from zoo.backend import Size, windows
from zoo.engine import row_tiles
from zoo.engine.composite import Composite
from zoo.engine.grid import Axis, Grid
from zoo.engine.replay import Tensors, one_by_one
from zoo.engine.tiled import KEY, ORIGIN, tiled
from zoo.engine.weights import Weights
from zoo.plan.trace import Cost, LayerPolicy

# The most rows in a tile. Attention's dropout masks are drawn tile by tile under every policy, so they depend on it.
ROWS = 64
_TILE_PENALTY = 1.1  # small products are slower, and each tile adds to the weights' gradients

# It takes and returns the rows, (batch, rows, width), under `KEY`, beside the context and whatever it passes on.
# In a tile there is also `ORIGIN`, which holds the position of the first row.
Stage = Callable[[Tensors], Tensors]


def row_axis(length: Size) -> Axis:
    return Axis(length, ROWS)


@dataclasses.dataclass(frozen=True)
class RowCost:
    """Bytes and work for one row, from which the cost of each policy follows."""

    context: float = 0
    kept: float = 0  # by a plain pass, besides the context
    products: float = 0  # the inputs of the stages, which "speed" keeps
    passing: float = 0  # gradients and temporaries at the peak of the backward pass
    heavy: float = 0  # the work of the matrix products
    cheap: float = 0

    def __add__(self, other: "RowCost") -> "RowCost":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return RowCost(**{**sums, "passing": max(self.passing, other.passing)})


class RowWise(Composite):
    """Maps (batch, length, width) to the same shape. A mask of (batch, length) marks the positions that count."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_spec = keras.InputSpec(ndim=3)
        self.supports_masking = True

    def context(self, x: Any, mask: Any, training: bool | None) -> Tensors:
        """What is worked out from the whole sequence, once. Anything that changes state belongs here."""
        return {}

    def stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    def row_cost(self, length: int, width: int) -> RowCost:
        raise NotImplementedError

    def call(self, x: Any, mask: Any = None, training: bool | None = None, policy: LayerPolicy | None = None) -> Any:
        if mask is not None and len(mask.shape) != 2:
            raise ValueError(f"{self.name!r} takes a mask of shape (batch, length), not {tuple(mask.shape)}.")
        return self.under_policy(functools.partial(self._run, x, mask, training), x, policy)

    def _run(self, x: Any, mask: Any, training: bool | None, policy: LayerPolicy) -> Any:
        def prepare(inputs: Tensors) -> Tensors:
            return {KEY: inputs[KEY], **self.context(inputs[KEY], inputs.get("mask"), training)}

        def rows(carry: Tensors) -> Tensors:
            return {KEY: functools.reduce(lambda carry, stage: stage(carry), self.stages(), carry)[KEY]}

        def whole(inputs: Tensors) -> Tensors:
            return rows(prepare(inputs))

        def in_tiles(inputs: Tensors) -> Tensors:
            shared = prepare(inputs)
            x = shared.pop(KEY)
            shape, weights = windows.sizes(x), Weights([self], self.name)
            return {KEY: tiled(rows, weights, {KEY: x}, Grid([row_axis(shape[1])]), shape, self.compute_dtype, shared)}

        inputs = {KEY: x} if mask is None else {KEY: x, "mask": ops.cast(mask, "bool")}
        if policy == "memory" and (x.shape[1] or ROWS + 1) <= ROWS:  # one tile would only add copies
            policy = True
        parts = [prepare, *self.stages()] if policy == "speed" else [in_tiles if policy == "memory" else whole]
        with row_tiles.paused():
            return (one_by_one(parts, inputs, has_noise=True) if policy else whole(inputs))[KEY]

    def costs(self, shape: tuple[int, ...]) -> tuple[float, dict[LayerPolicy, Cost]]:
        batch, length, width = shape
        row, count, in_tile = self.row_cost(length, width), batch * length, batch * row_axis(length).tile
        output, context = count * width * self.value_bytes, count * row.context
        plain, products = output + context + count * row.kept, output + context + count * row.products
        forward = count * (row.heavy + row.cheap)
        # The context has a gradient, and a tile's share of it to be added. So has the input.
        tiles = 3 * context + 4 * output + in_tile * (row.kept + row.passing)
        whole = Cost(output, plain + count * row.passing, forward)
        return forward, {
            False: Cost(plain, plain + count * row.passing, 0),
            "speed": Cost(products, plain + count * row.passing, count * row.cheap),
            True: whole,
            "memory": Cost(output, tiles, forward * _TILE_PENALTY) if length > ROWS else whole,
        }

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape


def own_rows(whole: Any, carry: Tensors) -> Any:
    """The part of (batch, length, ...) that belongs to the rows in `carry`."""
    return windows.take(whole, [carry[ORIGIN][0]], [windows.sizes(carry[KEY])[1]]) if ORIGIN in carry else whole
