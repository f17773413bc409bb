"""Evaluating traced equations, with `jax.checkpoint` around those of each segment."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax
from jax.extend import core

from zoo.backend import replay_count
from zoo.backend.interface import How, Tensor
from zoo.backend.jax import choices, equations, order
from zoo.backend.jax.equations import Equation, Values

KEPT = "zoo_kept"
_is_named_kept = jax.checkpoint_policies.save_only_these_names(KEPT)


@dataclasses.dataclass(eq=False)
class Segment:
    """`equations[start:stop]`. Each of its `slices` is an input that an output holds, from a channel on."""

    start: int
    stop: int = 0
    how: How = How.REPLAY
    slices: dict[core.Var, tuple[core.Var, int]] = dataclasses.field(default_factory=dict)
    inside: list["Segment"] = dataclasses.field(default_factory=list)


class Evaluator:
    """The equations at the positions in `kept` are never repeated."""

    def __init__(self, every: Sequence[Equation], results: Sequence[Any], kept: Collection[int]) -> None:
        self._equations, self._results, self._kept = every, results, kept
        self._last_use = {x: at for at, each in enumerate(every) for x in equations.variables(each.invars)}
        self._last_use |= dict.fromkeys(equations.variables(results), len(every))

    def run(self, segments: Sequence[Segment], values: Values) -> list[Tensor]:
        """The results, from the `values` of the constants. A segment that straddles another one's end is left out."""
        whole = Segment(0, len(self._equations))
        around = [whole]
        for segment in sorted(self._divided(segments), key=lambda each: (each.start, -each.stop)):
            while segment.start >= around[-1].stop:
                around.pop()
            if segment.stop <= around[-1].stop:
                around[-1].inside.append(segment)
                around.append(segment)
        self._plainly(whole, values)
        return [jnp.asarray(equations.read(values, y)) for y in self._results]

    def _divided(self, segments: Sequence[Segment]) -> list[Segment]:
        """A callback stands outside all segments. So does a loop with a choice, which its gradient would make again."""
        is_outside = {at: self._equations[at].effects or any(_bodies(self._equations[at])) for at in self._kept}
        effects, found = list(filter(is_outside.get, is_outside)), list[Segment]()
        for segment in (each for each in segments if each.how is not How.TAIL and each.start < each.stop):
            stops = sorted(at for at in effects if segment.start <= at < segment.stop)
            spans = zip([segment.start, *(at + 1 for at in stops)], [*stops, segment.stop], strict=True)
            found += [Segment(*span, segment.how) for span in spans if span[0] < span[1]] if stops else [segment]
        return found

    def _plainly(self, outer: Segment, values: Values) -> None:
        position = outer.start
        for has_slices, group in itertools.groupby(outer.inside, lambda each: bool(each.slices)):
            for chain in _adjoining(list(group)) if has_slices else ([each] for each in group):
                self._apply(position, chain[0].start, values)
                position, (inputs, outputs) = chain[-1].stop, self._ends(chain[0].start, chain[-1].stop)
                run = self._sliced(chain) if has_slices else _checkpointed(self._function(chain[0]), chain[0])
                values.update(zip(outputs, run(*(values[x] for x in inputs)), strict=True))
                self._drop(inputs, position, values)
        self._apply(position, outer.stop, values)

    def _apply(self, start: int, stop: int, values: Values) -> None:
        for at, equation in enumerate(self._equations[start:stop], start):
            results = equations.apply(equation, [equations.read(values, x) for x in equation.invars])
            results = [ad_checkpoint.checkpoint_name(y, KEPT) for y in results] if at in self._kept else results
            values.update(zip(equation.outvars, results, strict=True))
            self._drop(equations.variables(equation.invars), at + 1, values)

    def _drop(self, used: Sequence[core.Var], position: int, values: Values) -> None:
        """Without `jax.jit`, the dictionary would keep every tensor alive."""
        for x in used:
            if self._last_use[x] < position:
                del values[x]

    def _ends(self, start: int, stop: int) -> tuple[list[core.Var], list[core.Var]]:
        own = self._equations[start:stop]
        return equations.inputs_of(own), [y for each in own for y in each.outvars if self._last_use.get(y, 0) >= stop]

    def _function(self, segment: Segment) -> Callable[..., list[Tensor]]:
        inputs, outputs = self._ends(segment.start, segment.stop)

        def run(*given: Tensor) -> list[Tensor]:
            values = dict(zip(inputs, given, strict=True))
            self._plainly(segment, values)
            return [values[y] for y in outputs]

        return run

    def _sliced(self, chain: Sequence[Segment]) -> Callable[..., list[Tensor]]:
        """Segments whose inputs are slices of their outputs, so that the backward pass needs only the last outputs."""
        inputs, outputs = self._ends(chain[0].start, chain[-1].stop)
        steps = [(each, self._function(each), *self._ends(each.start, each.stop)) for each in chain]
        places: dict[core.Var, tuple[core.Var, int]] = {}  # of each input of a step, in a tensor that is kept
        for segment, _, used, made in reversed(steps):
            for x in (x for x in used if x not in places):
                whole, first = segment.slices.get(x, (x, 0))
                whole, first = (whole, first) if whole in made or whole in used else (x, 0)
                root, offset = places.get(whole, (whole, 0))
                places[x] = root, offset + first
        roots = equations.variables(root for root, _ in places.values())

        def forward(*given: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            values = dict(zip(inputs, given, strict=True))
            for _, run, used, made in steps:
                values.update(zip(made, run(*(values[x] for x in used)), strict=True))
            return [values[y] for y in outputs], [values[x] for x in roots]

        def backward(kept: list[Tensor], upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
            values = dict(zip(roots, kept, strict=True))
            gradients = {y: g for y, g in zip(outputs, upstream, strict=True) if equations.is_float(y)}
            for segment, run, used, made in reversed(steps):
                replay_count.add(segment)
                own = equations.variables(places[x][0] for x in used)
                late, arrived = lax.optimization_barrier(([values[x] for x in own], list(gradients.values())))
                values, gradients = (
                    values | dict(zip(own, late, strict=True)),
                    dict(zip(gradients, arrived, strict=True)),
                )
                parts = [_part(values[places[x][0]], places[x][1], x) for x in used]
                _, pull_back = jax.vjp(run, *order.on_cpu_after(parts, arrived))
                found = pull_back([gradients.pop(y) if y in gradients else _zeros(y) for y in made])
                for x, gradient in zip(used, found, strict=True):
                    if equations.is_float(x):
                        gradients[x] = gradients[x] + gradient if x in gradients else gradient
            return tuple(gradients.get(x) for x in inputs)

        run_chain = jax.custom_vjp(lambda *given: forward(*given)[0])
        run_chain.defvjp(forward, backward)
        return run_chain


def _bodies(equation: Equation) -> Iterator[core.Jaxpr]:
    return core.jaxprs_in_params(equation.params)


def _checkpointed(function: Callable[..., list[Tensor]], segment: Segment) -> Callable[..., list[Tensor]]:
    return order.checkpointed(function, functools.partial(_is_saved, segment))


def _is_saved(segment: Segment, primitive: core.Primitive, *args: Any, **params: Any) -> bool:
    replay_count.add(segment)  # JAX asks only when it takes a gradient
    is_product = segment.how is How.CHEAP_REPLAY and jax.checkpoint_policies.dots_saveable(primitive, *args, **params)
    return is_product or is_kept(primitive, *args, **params)


def is_kept(primitive: core.Primitive, *args: Any, **params: Any) -> bool:
    """Under any replay."""
    return primitive.name in choices.RANKING or _is_named_kept(primitive, *args, **params)


def _adjoining(segments: Sequence[Segment]) -> list[list[Segment]]:
    chains: list[list[Segment]] = []
    for segment in segments:
        if not (chains and chains[-1][-1].stop == segment.start):
            chains.append([])
        chains[-1].append(segment)
    return chains


def _part(whole: Tensor, first: int, like: core.Var) -> Tensor:
    shape = like.aval.shape
    return whole if whole.shape == shape else lax.slice_in_dim(whole, first, first + shape[-1], axis=-1)


def _zeros(like: core.Var) -> Tensor:
    shape = like.aval.shape
    return jnp.zeros(shape, like.aval.dtype) if equations.is_float(like) else np.zeros(shape, jax.dtypes.float0)
