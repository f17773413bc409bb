"""The equations of a step that make or use logits, and the loops into which they fall."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax.extend import core

from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation
from zoo.backend.jax.rows import tokens
from zoo.backend.jax.rows.tokens import Tokens, Use

_IN_TWO_STEPS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
# What a gradient goes through on its way from the loss back to each token.
_SPREADING = {"broadcast_in_dim", "mul", "neg", "select_n", "convert_element_type", "reshape"}


@dataclasses.dataclass(eq=False)
class End:
    """An equation that makes something small of a matrix: a row for each token, or else a sum over them."""

    equation: Equation
    tokens: Tokens | None
    uses: Sequence[Use]
    steps: dict[Use, tuple[Equation, Sequence[Use]]]  # that a tile repeats before it, in order
    leaves: dict[Use, None]
    stage: int  # how many loops must run one after the other before its own
    late: Use | None = None  # if it is a multiple of this leaf, for which a loop takes ones

    @property
    def results(self) -> Sequence[core.Var]:
        return self.equation.outvars


class Region:
    """Starts from the `products` that make logits. A *matrix* has about as many values for each token as those."""

    def __init__(self, every: Sequence[Equation], products: Collection[core.Var]) -> None:
        self.equations: list[Equation] = []
        self.makers: dict[core.Var, Equation] = {}
        self.products, self.tokens = products, dict[core.Var, Tokens]()
        self.stages: dict[core.Var, int] = {}
        self._sums: dict[core.Var, list[Tokens]] = {}
        self._seen: dict[tuple[tuple[int, ...], bytes], None] = {}
        self._narrow = min(y.aval.shape[-1] for y in products) / 2
        self._latest = 0
        for equation in every:
            for each in self._divided(equation):
                self._follow(each)

    def is_matrix(self, x: Any, own: Tokens | None = None) -> bool:
        own = own or (self.tokens.get(x) if isinstance(x, core.Var) else None)
        return own is not None and own.width(x) > self._narrow

    def end_of(self, y: core.Var) -> End | None:
        """None if a loop does not make this tensor."""
        equation, own = self.makers[y], self.tokens.get(y)
        if self.is_matrix(y) or not (own or y in self._sums) or not any(map(self.is_matrix, equation.invars)):
            return None
        return self.leading_to(y)

    def leading_to(self, y: core.Var) -> End:
        equation, own = self.makers[y], self.tokens.get(y)
        uses = self._uses(equation, own) if own else list(zip(equation.invars, self._sums[y], strict=True))
        end = End(equation, own, uses or (), {}, {}, self.stages[y] - (own is None))
        for use in end.uses:
            self._add(use, end)
        return end

    def origins(self, x: core.Var) -> set[core.Var]:
        """The products from which a matrix comes."""
        found, waiting = {x}, [x]
        while waiting:
            if (y := waiting.pop()) not in self.products:
                new = {x for x in equations.variables(self.makers[y].invars) if x in self.tokens} - found
                found, waiting = found | new, [*waiting, *new]
        return found.intersection(self.products)

    def _add(self, use: Use, end: End) -> None:
        x, own = use
        if not isinstance(x, core.Var) or use in end.steps or use in end.leaves:
            return
        uses = self._uses(self.makers[x], own) if own and self._is_repeated(x, own, end) else None
        for each in uses or ():
            self._add(each, end)
        if uses is None:
            end.leaves[use] = None
        else:
            end.steps[use] = self.makers[x], uses

    def _is_repeated(self, x: core.Var, own: Tokens, end: End) -> bool:
        """So is what is as large as a matrix, such as one-hot labels. A product's operand is not."""
        if x not in self.makers or self.makers[x].effects:
            return False
        name = self.makers[x].primitive.name
        if x in self.tokens:
            return own == self.tokens[x] and not any(x in self.makers[y].invars[:1] for y in self.products)
        if self.is_matrix(x, own):
            return name != "dot_general"
        return own.width(x) == 1 and ((0 < end.stage <= self.stages[x] and name in _SPREADING) or self._sums_matrix(x))

    def _sums_matrix(self, x: core.Var, depth: int = 4) -> bool:
        """As a softmax's gradient adds up that of its result, which one-hot labels make without any logits."""
        if x not in self.makers or not depth:
            return False
        name, inputs = self.makers[x].primitive.name, equations.variables(self.makers[x].invars)
        if name == "reduce_sum" and inputs[0].aval.size > self._narrow * x.aval.size:
            return True
        return name in {*_SPREADING, "reduce_sum"} and any(self._sums_matrix(each, depth - 1) for each in inputs)

    def _uses(self, equation: Equation, own: Tokens) -> list[Use] | None:
        x = equation.invars[0] if equation.invars else None
        is_known = equation.primitive.name in ("slice", "pad", "reshape") and equation.outvars[0] in self.tokens
        found = [self.tokens[x], None] if is_known else tokens.of_inputs(equation, own)
        return None if found is None else list(zip(equation.invars, found, strict=False))

    def _divided(self, equation: Equation) -> Iterator[Equation]:
        """A reduction of a matrix's columns and of some tokens is done within each token first."""
        if equation.primitive.name in _IN_TWO_STEPS and self.is_matrix(x := equation.invars[0]):
            within = tuple(axis for axis in equation.params["axes"] if axis not in self.tokens[x].axes)
            across = [axis for axis in equation.params["axes"] if axis not in within]
            if across and math.prod(x.aval.shape[axis] for axis in within) > self._narrow:
                y = equations.like(x.aval, [size for axis, size in enumerate(x.aval.shape) if axis not in within])
                yield equation.replace(params={**equation.params, "axes": within}, outvars=[y])
                rest = tuple(axis - sum(each < axis for each in within) for axis in across)
                equation = equation.replace(params={**equation.params, "axes": rest}, invars=[y])
        yield equation

    def _follow(self, equation: Equation) -> None:
        self.equations.append(equation)
        inputs, found = equations.variables(equation.invars), None
        is_product = any(y in self.products for y in equation.outvars)
        if is_product:
            found = tokens.of_product(equation)
        elif any(x in self.tokens for x in inputs):
            found = tokens.of_result(equation, self.tokens, self._seen)
            if found is None and any(map(self.is_matrix, inputs)) and (uses := tokens.of_sum(equation, self.tokens)):
                self._sums[equation.outvars[0]] = uses
        leaves = is_product or found is None
        stage = max((self.stages.get(x, 0) + (leaves and x in self.tokens) for x in inputs), default=0)
        stage = max(stage, self._latest + 1) if equation.effects and self.tokens else stage  # these keep their order
        self._latest = max(self._latest, stage)
        for y in equation.outvars:
            self.makers[y], self.stages[y] = equation, stage
            if found is not None:
                self.tokens[y], self._seen[tuple(found.sizes(y)), found.places] = found, None
