"""Recognising logits: among a model's outputs, and in a whole step."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from jax.extend import core

from zoo.backend import row_sizes
from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.rows import axes
from zoo.backend.jax.rows.axes import Layout
from zoo.backend.jax.rows.matrix import Code
from zoo.backend.jax.rows.subgraph import Subgraph

MARK = "zoo_logits"  # the name that a step has for those that a model returned


@dataclasses.dataclass(frozen=True)
class Head:
    """The equations that make logits, from the product on."""

    logits: core.Var
    equations: Sequence[Equation]
    leaves: Sequence[core.Var]
    depth: int
    is_quantised: bool  # its product has a gradient of its own

    def making(self, logits: core.Var) -> list[Equation]:
        """Its equations, with another variable for their result."""
        return [
            each.replace(outvars=[logits if y is self.logits else y for y in each.outvars]) for each in self.equations
        ]


def is_large(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape[-1] >= row_sizes.LEAST_VOCABULARY and math.prod(shape) > row_sizes.LOGITS_IN_TILE


def head_of(code: Code, y: core.Var) -> Head | None:
    """If it is the result of a projection onto a large vocabulary."""
    shape: Sequence[int] = getattr(y.aval, "shape", ())
    if not is_large(shape) or y not in code.makers:
        return None
    layout, columns = Layout(len(shape) - 2, shape[-2]), shape[-1]
    large = Subgraph(y, layout, code.makers, lambda x, own: code.is_large(x, own, columns))
    wrapped = {x: found for x in large.leaves if x in code.makers and (found := _product_inside(code.makers[x]))}
    products = {x: code.makers[x] for x in large.inside if code.makers[x].primitive.name == "dot_general"} | wrapped
    depth = max(map(axes.depth, products.values()), default=columns)
    if columns <= 2 * depth or y in code.kept - wrapped.keys():
        return None
    later = set(products)  # with each row's statistics, if the model ends in a softmax
    for equation in code.equations[min(map(code.positions.__getitem__, products)) :]:
        later.update(() if later.isdisjoint(equations.variables(equation.invars)) else equation.outvars)
    found = Subgraph(y, layout, code.makers, lambda x, _: x not in code.kept and (x in large.inside or x in later))
    made = [code.equations[at] for at in sorted({code.positions[x] for x in (*found.inside, *wrapped)})]
    leaves = equations.inputs_of(made)
    return Head(y, made, leaves, depth, bool(wrapped)) if later.isdisjoint(leaves) else None


def marked(every: Iterable[Equation]) -> list[core.Var]:
    return [each.invars[0] for each in every if each.primitive.name == "name" and each.params["name"] == MARK]


def normalised(every: Iterable[Equation]) -> list[core.Var]:
    """The tensors of whose rows a step takes the maximum, as a softmax and a cross-entropy do."""
    maxima = (each for each in every if each.primitive.name == "reduce_max")
    return [x for each in maxima if each.params["axes"] == ((x := each.invars[0]).aval.ndim - 1,)]


def products_of(every: Sequence[Equation], logits: Iterable[core.Var]) -> set[core.Var]:
    """The projections onto a large vocabulary from which these tensors come."""
    makers = {y: equation for equation in every for y in equation.outvars}
    waiting, found, seen = equations.variables(logits), set[core.Var](), set[core.Var]()
    while waiting:
        if (y := waiting.pop()) in seen or y not in makers or not is_large(getattr(y.aval, "shape", ())):
            continue
        seen.add(y)
        if (maker := makers[y]).primitive.name == "dot_general":
            has_kernel = maker.invars[1].aval.ndim == 2 and not maker.params["dimension_numbers"][1][0]
            is_last = axes.product_axes(maker)[-1][0] is None and y.aval.size > y.aval.shape[-1]
            found |= {y} if has_kernel and is_last and y.aval.shape[-1] > 2 * axes.depth(maker) else set()
        elif maker.primitive.name != "abs":  # whose maximum scales a quantised layer's input
            waiting += equations.variables(maker.invars)
    return found


def _product_inside(equation: Equation) -> Equation | None:
    """That of a layer which Keras has quantised."""
    if equation.primitive.name != "custom_vjp_call":
        return None
    products = [
        each for each in equations.flattened(equation.params["call_jaxpr"])[0] if each.primitive.name == "dot_general"
    ]
    return products[0] if len(products) == 1 and is_large(equation.outvars[0].aval.shape) else None
