"""The ways to run each equation of a finished step on slices. To the rules for rows, this adds gradients and sums."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from zoo.backend.interface import Tensor
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.rows import axes, threefry
from zoo.backend.jax.rows.axes import Layout
from zoo.plan.slices.step import Combine, Split, reshaped

ELEMENTWISE = {
    *(*axes.ELEMENTWISE, "name", "atan2", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    *("cbrt", "lgamma", "digamma", "nextafter", "real", "imag", "conj", "complex", "eq_to", "le_to", "lt_to"),
}
_SUMS = {"reduce_sum": Combine.SUM, "reduce_or": Combine.ANY, "reduce_and": Combine.ALL}
_Makers = Mapping[core.Var, Equation]
_Axes = tuple[Sequence[int | None], int | None]  # of the first inputs, and of all outputs


def of(equation: Equation, size: int, makers: _Makers) -> list[Split]:
    """For a batch of this size."""
    name, outputs = equation.primitive.name, equation.outvars
    if equation.effects or any(jnp.issubdtype(y.aval.dtype, jax.dtypes.extended) for y in outputs):
        return []
    if name.startswith("dot_product_attention"):  # cuDNN's. A bias that the examples share would need its own sum
        first = [[0 if x.aval.shape[:1] == (size,) else None for x in own] for own in (equation.invars, outputs)]
        is_known = all(axis == 0 or not y.aval.size for axis, y in zip(first[1], outputs, strict=True))
        return [Split(tuple(first[0]), tuple(first[1]))] * is_known
    rule = _window if name.startswith(("reduce_window_", "select_and_")) else _RULES.get(name)
    found = [*(rule(equation, makers) if rule else ()), *_of_rows(equation, size)]
    missing = [None] * len(equation.invars)
    return [
        Split((*inputs, *missing[len(inputs) :]), (axis,) * len(outputs), _SUMS.get(name, Combine.SUM))
        for inputs, axis in found
    ]


def on_slice(
    equation: Equation, split: Split, inputs: Sequence[Tensor], size: int, first: Tensor, count: int
) -> list[Tensor]:
    if (axis := split.outputs[0]) is None or equation.primitive.name.startswith("dot_product_attention"):
        return equations.apply(equation, inputs)
    layout, shape = Layout(axis, size), equation.outvars[0].aval.shape
    if equation.primitive.name == "random_bits":
        keys, inner = jax.random.key_data(inputs[0]), math.prod(shape[axis:]) // size
        width, rows = equation.params["bit_width"], first + jnp.arange(count)
        found = jax.vmap(lambda key: threefry.bits(key, width, rows, inner))(keys.reshape(-1, keys.shape[-1]))
        return [found.reshape(layout.of_tile(shape, count))]
    return axes.on_tile(equation, layout, count, inputs)


def is_zero(x: Any, makers: _Makers) -> bool:
    if isinstance(x, core.Literal):
        return not np.any(x.val)
    is_spread = x in makers and makers[x].primitive.name in ("broadcast_in_dim", "convert_element_type")
    return is_spread and is_zero(makers[x].invars[0], makers)


def _of_rows(equation: Equation, size: int) -> Iterator[_Axes]:
    name, shape = equation.primitive.name, equation.outvars[0].aval.shape
    for axis in (axis for axis, own in enumerate(shape) if own and own % size == 0):
        if name in ELEMENTWISE:
            shapes = [x.aval.shape for x in equation.invars]
            if all(len(own) in (0, len(shape)) for own in shapes):
                yield [axis if own and own[axis] == shape[axis] else None for own in shapes], axis
            continue
        found = None if name == "reshape" else axes.of_inputs(equation, Layout(axis, shape[axis]))
        if found is not None and all(each is None or each[1:] == (shape[axis], 0) for each in found):
            yield [each and each.axis for each in found], axis


def _reshape(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    if equation.params["dimensions"] is None:
        yield from (([a], b) for a, b in reshaped(equation.invars[0].aval.shape, equation.outvars[0].aval.shape))


def _reduction(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    if equation.primitive.name == "reduce_sum" or equation.outvars[0].aval.dtype == bool:
        yield from (([axis], None) for axis in equation.params["axes"])


def _product(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    yield from ((pair, None) for pair in zip(*equation.params["dimension_numbers"][0], strict=True))


def _convolution(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    """For a kernel's gradient, the examples pass for channels."""
    left, right, result = equation.params["dimension_numbers"]
    if equation.params["batch_group_count"] == 1:
        yield [left[0]], result[0]
    if equation.params["feature_group_count"] == 1:
        yield [left[1], right[1]], None


def _window(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    params = equation.params
    for axis, padding in enumerate(params["padding"]):
        names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        if not any(padding) and all(params[name][axis] == 1 for name in names if name in params):
            yield [axis] * len(equation.invars), axis


def _scatter(equation: Equation, makers: _Makers) -> Iterator[_Axes]:
    """The gradient of a gather."""
    numbers, (table, _, updates) = equation.params["dimension_numbers"], equation.invars
    places = (axis for axis in range(updates.aval.ndim) if axis not in numbers.update_window_dims)
    for of_indices, axis in enumerate(places):
        if of_indices not in numbers.scatter_indices_batching_dims and is_zero(table, makers):
            yield [None, of_indices, axis], None
    skipped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip((a for a in range(table.aval.ndim) if a not in skipped), numbers.update_window_dims, strict=True)
    for own, axis in windows:
        if table.aval.shape[own] == updates.aval.shape[axis] and own not in numbers.scatter_dims_to_operand_dims:
            yield [own, None, axis], own


def _update(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    pairs = zip(equation.invars[0].aval.shape, equation.invars[1].aval.shape, strict=True)
    yield from (([axis, axis], axis) for axis, (whole, part) in enumerate(pairs) if whole == part)


def _noise(equation: Equation, _: _Makers) -> Iterator[_Axes]:
    """Each key draws a tensor of its own."""
    keys = equation.invars[0].aval
    if equation.params["shape"] and threefry.can_start_anywhere(keys.update(shape=()), equation.params["bit_width"]):
        yield [], keys.ndim


_RULES: dict[str, Callable[[Equation, _Makers], Iterator[_Axes]]] = {
    **dict.fromkeys(_SUMS, _reduction),
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "dynamic_update_slice": _update,
    "random_bits": _noise,
    "reshape": _reshape,
    "scatter-add": _scatter,
}
