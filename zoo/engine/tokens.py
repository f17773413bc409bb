"""A loop over tiles of tokens, for work that treats every token apart, as a language model's head and loss do.

Such tokens can be taken in any order. So those that are needed move to the front, and the loop stops after them.
"""

from collections.abc import Sequence

from keras import ops

from zoo.backend import Size, Tensor, replay_count, windows
from zoo.backend.interface import TokenLoop
from zoo.engine.grid import Axis
from zoo.engine.tiled import loop_from_zeros
from zoo.engine.weights import Weights


def run(loop: TokenLoop) -> list[Tensor]:
    """Its results, with zeros for the tokens that are not needed, and then its sums."""
    replay_count.add(Weights([], "logits"))
    groups, tokens = loop.groups, windows.sizes(next(iter(loop.inputs.values())))[0]
    length = tokens // groups
    inputs = {key: ops.reshape(x, [groups, length, windows.sizes(x)[1]]) for key, x in loop.inputs.items()}
    axis = Axis(length, windows.most(loop.rows // groups, 1))
    tile, count = axis.tile, axis.count
    needed = ops.ones([groups, length], "bool") if loop.needed is None else ops.reshape(loop.needed, [groups, length])
    numbers = ops.cast(needed, "int32")
    places, totals = ops.cumsum(numbers, 1) - 1, ops.sum(numbers, 1, keepdims=True)
    order, offsets = ops.argsort(ops.where(needed, places, length), 1), ops.arange(tile, dtype="int32")[None]

    def add_tile(index: Tensor, state: list[Tensor]) -> list[Tensor]:
        # The last tile is filled up with copies of a needed token, since another one may have no valid label.
        own = index * tile + offsets
        taken = windows.pick(order, ops.maximum(ops.minimum(own, totals - 1), 0))
        parts = {key: _flat(windows.pick(x, taken)) for key, x in inputs.items()}
        results, sums = loop.step(parts, ops.reshape(own < totals, [-1]))
        results = [ops.reshape(y, [groups, windows.sizes(own)[1], windows.sizes(y)[1]]) for y in results]
        return [
            *(windows.add(total, y, [index * tile]) for total, y in zip(state, results, strict=False)),
            *(total + ops.cast(y, total.dtype) for total, y in zip(state[len(results) :], sums, strict=True)),
        ]

    zeros: list[tuple[Sequence[Size], str]]
    zeros = [([groups, count * tile, width], "int32" if dtype == "bool" else dtype) for width, dtype in loop.results]
    # In 16 bits, a sum over hundreds of tiles would lose the later ones.
    zeros += [(shape, "float32" if dtype.endswith("float16") else dtype) for shape, dtype in loop.sums]
    count = count if loop.needed is None else -(-ops.max(totals) // windows.most(tile, 1))
    found = loop_from_zeros(count, add_tile, zeros, list(inputs.values()))
    for number, y in enumerate(found[: len(loop.results)]):
        found[number] = _flat(
            ops.where(needed[..., None], windows.pick(y, ops.maximum(places, 0)), ops.zeros((), y.dtype))
        )
    return [ops.cast(y, dtype) for y, (_, dtype) in zip(found, [*loop.results, *loop.sums], strict=True)]


def _flat(x: Tensor) -> Tensor:
    groups, length, width = windows.sizes(x)
    return ops.reshape(x, [groups * length, width])
