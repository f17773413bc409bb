"""Which equations compute each position of an axis from that position of their inputs alone, and how on a tile."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zoo.backend.interface import Size, Tensor
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation

Axes = Sequence[int | None]  # one for each input, or None if it has no such axis. Those at the end may be left out

ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "pow", "integer_pow"),
    *("square", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "erf"),
    *("erfc", "erf_inv", "floor", "ceil", "round", "is_finite", "eq", "ne", "gt", "ge", "lt", "le", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "bitcast_convert_type", "reduce_precision", "copy", "stop_gradient"),
}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin"}


class Layout(NamedTuple):
    """Where a tensor has the matrix's rows. That axis holds `length` of them, for one example or head after another."""

    axis: int
    length: int
    offset: int = 0  # where the first row is, if the matrix was sliced later

    def around(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The shape with three axes whose middle one is the rows'."""
        return math.prod(shape[: self.axis + 1]) // self.length, self.length, math.prod(shape[self.axis + 1 :])

    def of_tile(self, shape: Sequence[int], count: Size) -> tuple[int, ...]:
        return tuple(size // self.length * count if axis == self.axis else size for axis, size in enumerate(shape))


def of_inputs(equation: Equation, layout: Layout) -> list[Layout | None] | None:
    """The layouts that give the results this one. None if the equation mixes the rows, or if we do not know."""
    name, params, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    source: Sequence[int] = equation.invars[0].aval.shape if equation.invars else ()
    if name == "reshape" and params["dimensions"] is None:
        inner = layout.around(shape)[2]
        found_at = [at for at in range(len(source)) if math.prod(source[at + 1 :]) == inner]
        found_at = [at for at in found_at if source[at] % layout.length == 0]
        return [layout._replace(axis=found_at[0])] if found_at else None
    if name == "slice" and source[layout.axis] != shape[layout.axis]:
        if shape[layout.axis] != layout.length or (params["strides"] and params["strides"][layout.axis] != 1):
            return None
        return [Layout(layout.axis, source[layout.axis], layout.offset + params["start_indices"][layout.axis])]
    rule = _elementwise if name in ELEMENTWISE else _reduction if name in REDUCTIONS else _RULES.get(name)
    if rule is None or (found := rule(equation, layout.axis)) is None:
        return None
    found = [*found, *[None] * (len(equation.invars) - len(found))]
    return [None if axis is None else layout._replace(axis=axis) for axis in found]


def on_tile(equation: Equation, layout: Layout, count: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """`count` rows of its results, from as many of its inputs'."""
    name, params, axis = equation.primitive.name, equation.params, layout.axis
    shape, changes = layout.of_tile(equation.outvars[0].aval.shape, count), dict[str, Any]()
    if name in ("broadcast_in_dim", "iota"):
        changes = {"shape": shape}
    elif name == "reshape":
        changes = {"new_sizes": shape}
    elif name == "dynamic_slice":
        changes = {"slice_sizes": shape}
    elif name == "slice":
        starts, limits = list(params["start_indices"]), list(params["limit_indices"])
        starts[axis], limits[axis] = 0, shape[axis]
        changes = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
    elif name == "gather":
        changes = {"slice_sizes": tuple(map(min, params["slice_sizes"], inputs[0].shape))}
    return equations.apply(equation, inputs, **changes)


def is_elementwise(equation: Equation) -> bool:
    return equation.primitive.name in ELEMENTWISE


def depth(product: Equation) -> int:
    """The number of terms in each of its sums."""
    return math.prod(product.invars[0].aval.shape[axis] for axis in product.params["dimension_numbers"][0][0])


def _elementwise(equation: Equation, axis: int) -> Axes | None:
    shape, shapes = equation.outvars[0].aval.shape, [x.aval.shape for x in equation.invars]
    if any(len(own) not in (0, len(shape)) for own in shapes):  # a bitcast to another width
        return None
    return [axis if own and own[axis] == shape[axis] else None for own in shapes]


def _without(equation: Equation, dropped: Sequence[int], number: int = 0) -> list[int]:
    return [axis for axis in range(equation.invars[number].aval.ndim) if axis not in dropped]


def _reduction(equation: Equation, axis: int) -> Axes:
    return [_without(equation, equation.params["axes"])[axis]]


def _along(parameter: str) -> Callable[[Equation, int], Axes | None]:
    """For an equation that mixes or changes only the axis that this parameter names."""
    return lambda equation, axis: None if equation.params[parameter] == axis else [axis] * len(equation.invars)


def _broadcast(equation: Equation, axis: int) -> Axes:
    targets, source = list(equation.params["broadcast_dimensions"]), equation.invars[0].aval.shape
    is_given = axis in targets and source[targets.index(axis)] == equation.params["shape"][axis]
    return [targets.index(axis) if is_given else None]


def product_axes(equation: Equation) -> list[Axes]:
    """For each axis of a product's result, those of its two operands."""
    summed, batch = equation.params["dimension_numbers"]
    left, right = (_without(equation, (*summed[side], *batch[side]), side) for side in (0, 1))
    return [*zip(*batch, strict=True), *((axis, None) for axis in left), *((None, axis) for axis in right)]


def _gather(equation: Equation, axis: int) -> Axes | None:
    numbers, table = equation.params["dimension_numbers"], equation.invars[0].aval.shape
    if axis in numbers.offset_dims:
        sliced = _without(equation, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        own = sliced[numbers.offset_dims.index(axis)]
        return (
            [own] if equation.params["slice_sizes"][own] == table[own] and own not in numbers.start_index_map else None
        )
    of_indices = axis - sum(each < axis for each in numbers.offset_dims)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    return [paired.get(of_indices), of_indices]


def _scatter(equation: Equation, axis: int) -> Axes | None:
    """The gradient of a gather within each row."""
    numbers = equation.params["dimension_numbers"]
    paired = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    return (
        [axis, paired[axis], _without(equation, numbers.update_window_dims, 2)[paired[axis]]]
        if axis in paired
        else None
    )


def _if_whole(equation: Equation, axis: int) -> Axes | None:
    return [axis] if equation.invars[0].aval.shape[axis] == equation.outvars[0].aval.shape[axis] else None


_RULES: dict[str, Callable[[Equation, int], Axes | None]] = {
    **dict.fromkeys(("cumsum", "cumlogsumexp", "cummax", "top_k", "split"), _along("axis")),
    **dict.fromkeys(("concatenate", "sort", "iota"), _along("dimension")),
    **dict.fromkeys(("slice", "dynamic_slice"), _if_whole),
    "broadcast_in_dim": _broadcast,
    "dot_general": lambda equation, axis: product_axes(equation)[axis],
    "gather": _gather,
    "pad": lambda equation, axis: None if any(equation.params["padding_config"][axis]) else [axis],
    "rev": lambda equation, axis: None if axis in equation.params["dimensions"] else [axis],
    "scatter-add": _scatter,
    "squeeze": lambda equation, axis: [_without(equation, equation.params["dimensions"])[axis]],
    "transpose": lambda equation, axis: [equation.params["permutation"][axis]],
}
