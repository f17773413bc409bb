"""Following logits through a whole step, its gradient included, for as long as the equations treat each token apart."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.rows import axes
from zoo.backend.jax.rows.axes import Layout


class Tokens(NamedTuple):
    """Where a tensor has the tokens: along some axes, in which each token has a flat position, or -1 if it has none."""

    axes: tuple[int, ...]
    places: bytes  # so that it can be compared and hashed

    @classmethod
    def of(cls, axes: Sequence[int], positions: np.ndarray) -> "Tokens":
        return cls(tuple(axes), positions.astype("int32").tobytes())

    @property
    def positions(self) -> np.ndarray:
        return np.frombuffer(self.places, "int32")

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.positions, np.arange(len(self.positions)))

    def sizes(self, x: core.Var) -> list[int]:
        return [x.aval.shape[axis] for axis in self.axes]

    def of_one(self, x: core.Var) -> tuple[int, ...]:
        """The shape of one token's part."""
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.aval.shape))

    def width(self, x: core.Var) -> int:
        return math.prod(self.of_one(x))

    def flat(self, x: Tensor) -> Tensor:
        """With a row for each position."""
        front = jnp.moveaxis(x, self.axes, range(len(self.axes)))
        return front.reshape(math.prod(front.shape[: len(self.axes)]), -1)

    def by_token(self, x: Tensor) -> Tensor:
        """With a row for each token. One that the tensor lacks gets some other one's."""
        return self.flat(x) if self.is_in_order else self.flat(x)[np.maximum(self.positions, 0)]

    def whole(self, rows: Tensor, like: core.Var) -> Tensor:
        """The inverse of `by_token`."""
        if not self.is_in_order:
            rows = rows[np.argsort(self.positions)[np.sum(self.positions < 0) :]]
        rest = [size for axis, size in enumerate(like.aval.shape) if axis not in self.axes]
        return jnp.moveaxis(rows.reshape(*self.sizes(like), *rest), range(len(self.axes)), self.axes)


Use = tuple[Any, Tokens | None]


def of_product(product: Equation) -> Tokens:
    *rows, _ = product.outvars[0].aval.shape
    return Tokens.of([axis for axis, size in enumerate(rows) if size > 1], np.arange(math.prod(rows)))


def of_inputs(equation: Equation, tokens: Tokens) -> list[Tokens | None] | None:
    """Where its inputs have the tokens if its results have them there. None if it mixes them, or if we do not know."""
    name, y, x = equation.primitive.name, equation.outvars[0], equation.invars[0] if equation.invars else None
    if name == "reshape":
        found = _reshaped(y, tokens, x) if equation.params["dimensions"] is None else None
        return found and [found]
    if name == "slice":  # a leaf has all the rows that the slice takes
        starts, strides = equation.params["start_indices"], equation.params["strides"] or [1] * y.aval.ndim
        at = zip(tokens.axes, np.unravel_index(np.maximum(tokens.positions, 0), tokens.sizes(y)), strict=True)
        found = np.ravel_multi_index([starts[axis] + strides[axis] * own for axis, own in at], tokens.sizes(x))
        return [Tokens.of(tokens.axes, np.where(tokens.positions < 0, -1, found))]
    sources = [axes.of_inputs(equation, Layout(axis, y.aval.shape[axis])) for axis in tokens.axes]
    if None in sources or not sources:
        return None
    return [_along(tokens, y, [each and each.axis for each in own]) for own in zip(*sources, strict=True)]


def of_result(equation: Equation, known: dict[core.Var, Tokens], seen: Collection[Any]) -> Tokens | None:
    """Where its results have the tokens of its `known` inputs. `seen` has the sizes and places of earlier tensors."""
    name, x = equation.primitive.name, next(x for x in equations.variables(equation.invars) if x in known)
    if not equation.outvars or equation.effects or not hasattr(y := equation.outvars[0].aval, "shape"):
        return None
    tokens, config = known[x], equation.params.get("padding_config")
    if name == "reshape":
        return _reshaped(x, tokens, equation.outvars[0]) if equation.params["dimensions"] is None else None
    if name == "slice":
        starts, limits, strides = (equation.params[key] for key in ("start_indices", "limit_indices", "strides"))
        return _sliced(
            tokens, tokens.sizes(x), [slice(starts[a], limits[a], strides and strides[a]) for a in tokens.axes]
        )
    if name == "pad" and any(any(config[axis]) for axis in tokens.axes):  # the gradient of a slice that we have seen
        sizes = tuple(y.shape[axis] for axis in tokens.axes)
        cuts = [
            slice(low, size - high, 1 + gap)
            for size, (low, high, gap) in zip(sizes, (config[a] for a in tokens.axes), strict=True)
        ]
        wider = (
            Tokens(tokens.axes, places)
            for own, places in seen
            if own == sizes and min(min(config[a]) for a in tokens.axes) >= 0
        )
        return next((each for each in wider if _sliced(each, sizes, cuts) == tokens), None)
    number = next(number for number, each in enumerate(equation.invars) if each is x)
    if 0 in y.shape:
        return None
    sources = (axes.of_inputs(equation, Layout(axis, size)) for axis, size in enumerate(y.shape))
    targets = {source.axis: axis for axis, own in enumerate(sources) if own and (source := own[number])}
    if not targets.keys() >= set(tokens.axes):
        return None
    found = Tokens(tuple(targets[axis] for axis in tokens.axes), tokens.places)
    pairs = zip(equation.invars, of_inputs(equation, found) or [None] * len(equation.invars), strict=True)
    return found if all(own == known[x] for x, own in pairs if isinstance(x, core.Var) and x in known) else None


def of_sum(equation: Equation, known: dict[core.Var, Tokens]) -> list[Tokens] | None:
    """Where its inputs have the tokens, if it adds something up over all of them, as a kernel's gradient does."""
    number = next(number for number, x in enumerate(equation.invars) if isinstance(x, core.Var) and x in known)
    tokens = known[equation.invars[number]]
    if equation.primitive.name == "reduce_sum":
        return [tokens] if set(tokens.axes) <= set(equation.params["axes"]) else None
    summed = equation.params["dimension_numbers"][0] if equation.primitive.name == "dot_general" else ((), ())
    if not set(tokens.axes) <= set(summed[number]):
        return None
    return [Tokens(tuple(own[summed[number].index(axis)] for axis in tokens.axes), tokens.places) for own in summed]


def on_tile(
    equation: Equation, tokens: Tokens, uses: Sequence[Use], given: Sequence[Tensor], count: int
) -> list[Tensor]:
    """Its results for `count` tokens. Those, and the inputs that have tokens, have a first axis for them."""
    name, params, changes = equation.primitive.name, equation.params, dict[str, Any]()
    shape = tokens.of_one(equation.outvars[0])

    def except_tokens(key: str, value: Any) -> dict[str, Any]:
        own = params[key]
        return {key: own and tuple(value if axis in tokens.axes else each for axis, each in enumerate(own))}

    if name in ("broadcast_in_dim", "iota", "reshape", "dynamic_slice"):
        changes = {{"reshape": "new_sizes", "dynamic_slice": "slice_sizes"}.get(name, "shape"): shape}
    elif name == "slice":
        changes = except_tokens("start_indices", 0) | except_tokens("limit_indices", 1)
    elif name == "pad":
        changes = except_tokens("padding_config", (0, 0, 0))
    elif name == "gather":
        changes = {"slice_sizes": tuple(map(min, params["slice_sizes"], given[0].shape[uses[0][1] is not None :]))}
    changes |= {key: None for key in ("sharding", "out_sharding") if key in params}
    mapped = [None if own is None else 0 for _, own in uses]
    return jax.vmap(functools.partial(equations.bind, equation, **changes), (mapped,), axis_size=count)(list(given))


def summed(equation: Equation, given: Sequence[Tensor], counts: Tensor) -> Tensor:
    """A tile's share of a sum over the tokens. Only those that `counts` marks are in it."""
    given, at = list(given), min(range(len(given)), key=lambda number: given[number].size)
    given[at] = masked(counts, given[at], 0)
    if equation.primitive.name == "reduce_sum":
        return lax.reduce_sum(given[0], (0, *(axis + 1 for axis in equation.params["axes"])))
    contracted, batch = (
        [tuple(axis + 1 for axis in own) for own in each] for each in equation.params["dimension_numbers"]
    )
    return equations.apply(equation, given, dimension_numbers=(tuple((0, *own) for own in contracted), tuple(batch)))[0]


def masked(keeps: Tensor, rows: Tensor, other: Any) -> Tensor:
    return jnp.where(jnp.expand_dims(keeps, range(1, rows.ndim)), rows, jnp.asarray(other, rows.dtype))


def _along(tokens: Tokens, y: core.Var, sources: Sequence[int | None]) -> Tokens | None:
    """For an input that has these axes in place of the tokens' own. It is broadcast along those that it lacks."""
    if None not in sources:
        return Tokens(tuple(axis or 0 for axis in sources), tokens.places)
    kept = {at: axis for at, axis in enumerate(sources) if axis is not None}
    if not kept:
        return None
    sizes = tokens.sizes(y)
    at = np.unravel_index(np.maximum(tokens.positions, 0), sizes)
    return Tokens.of(list(kept.values()), np.ravel_multi_index([at[i] for i in kept], [sizes[i] for i in kept]))


def _sliced(tokens: Tokens, sizes: Sequence[int], cuts: Sequence[slice]) -> Tokens:
    taken = np.arange(math.prod(sizes)).reshape(sizes)[tuple(cuts)].ravel()
    new = np.full(math.prod(sizes) + 1, -1)  # the last one is for the tokens that had no position before
    new[taken] = np.arange(len(taken))
    return Tokens.of(tokens.axes, new[tokens.positions])


def _reshaped(x: core.Var, tokens: Tokens, other: Any) -> Tokens | None:
    """The tokens keep their positions if their axes lie side by side, and become some axes of `other`."""
    shape, first, last = x.aval.shape, tokens.axes[0], tokens.axes[-1]
    count = math.prod(tokens.sizes(x))
    if list(tokens.axes) != sorted(tokens.axes) or math.prod(shape[first : last + 1]) != count or count < 2:
        return None
    own = list(_axes_between(other.aval.shape, math.prod(shape[:first]), math.prod(shape[: last + 1])))
    return Tokens(tuple(own), tokens.places) if math.prod(other.aval.shape[axis] for axis in own) == count else None


def _axes_between(shape: Sequence[int], before: int, through: int) -> Iterator[int]:
    """The long axes that have at least `before` values in front of them, and with themselves at most `through`."""
    for axis, size in enumerate(shape):
        if size > 1 and before <= math.prod(shape[:axis]) <= through // size:
            yield axis
