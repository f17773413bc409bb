"""A loop whose gradient replays it a stretch at a time. `zoo/plan/loops.py` has the idea."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import rnn
from jax.extend import core

from zoo.backend import replay_count
from zoo.backend.interface import Tensor
from zoo.backend.jax import equations, replay
from zoo.backend.jax.equations import Equation

_Stretch = Callable[[int, list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


class Source(NamedTuple):
    """A scan's sequence is made by these equations, step by step, from a tensor that has the steps along `axis`."""

    root: Any
    axis: int = 0
    path: tuple[Equation, ...] = ()


def sources(scan: Equation, makers: Mapping[core.Var, Equation]) -> list[Source]:
    """The smallest for each. Keras's GRU projects all of its inputs first, which each stretch can do for itself."""
    found = []
    for x in scan.invars[scan.params["num_consts"] + scan.params["num_carry"] :]:
        ways = [Source(x)]
        while isinstance(ways[-1].root, core.Var) and (maker := makers.get(ways[-1].root)):
            if (axis := _axis_before(maker, ways[-1].axis)) is None:
                break
            ways.append(Source(maker.invars[0], axis, (maker, *ways[-1].path)))
        found.append(min(ways, key=lambda way: way.root.aval.size))
    return found


def _axis_before(equation: Equation, axis: int) -> int | None:
    """The axis of its first input that becomes this one of its result, if it treats the places along that apart."""
    name, (x, *others) = equation.primitive.name, equation.invars or [None]
    if name == "transpose":
        return equation.params["permutation"][axis]
    if name in ("add", "convert_element_type") and x.aval.shape == equation.outvars[0].aval.shape:
        return axis if all(other.aval.shape[axis : axis + 1] in ((), (1,)) for other in others) else None
    if name == "dot_general" and others[0] is not x:
        (summed, _), (batched, _) = equation.params["dimension_numbers"]
        free = [each for each in range(x.aval.ndim) if each not in summed]
        return free[axis] if not batched and axis < len(free) else None
    return None


def divided(loop: Equation, length: int, found: Sequence[Source]) -> Equation:
    """An equation to take its place."""
    if kernel := fused_kernel(loop):
        return equations.calling(functools.partial(_lstm, kernel.params, length), loop, loop.invars, loop.outvars)
    first, count = loop.params["num_consts"], loop.params["num_carry"]
    constants = [*loop.invars[:first], *(x for source in found for each in source.path for x in each.invars[1:])]
    inputs = equations.variables([*constants, *loop.invars[first : first + count], *(each.root for each in found)])

    def run(*given: Tensor) -> list[Tensor]:
        read = functools.partial(equations.read, dict(zip(inputs, given, strict=True)))

        def made(source: Source, part: Tensor) -> Tensor:
            part = jnp.moveaxis(part, 0, source.axis)
            for equation in source.path:
                [part] = equations.apply(equation, [part, *map(read, equation.invars[1:])])
            return part

        def stretch(size: int, state: list[Tensor], parts: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            own = [*map(read, loop.invars[:first]), *state, *map(made, found, parts)]
            results = equations.apply(loop, own, length=size)
            return results[:count], results[count:]

        state = [*map(read, loop.invars[first : first + count])]
        sequences = [jnp.moveaxis(read(each.root), each.axis, 0) for each in found]
        return _scanned(stretch, state, sequences, loop.params["length"], length, loop.params["reverse"])

    return equations.calling(run, loop, inputs, loop.outvars)


def _scanned(
    stretch: _Stretch, state: list[Tensor], sequences: Sequence[Tensor], steps: int, length: int, is_reversed: bool
) -> list[Tensor]:
    """The last state and all results, from a scan over checkpointed stretches and one for the steps that remain."""
    # With no steps left over, the sequences need not be copied.
    near = sorted(range(length - length // 8, length + length // 8 + 1), key=lambda each: abs(each - length))
    length, counted = next((each for each in near if steps % each == 0), length), replay_count.Loop()

    def is_saved(*args: Any, **params: Any) -> bool:
        replay_count.add(counted)  # JAX asks only when it takes a gradient
        return replay.is_kept(*args, **params)

    pieces, done = list[list[Tensor]](), 0
    for count, size in ((steps // length, length), (1, steps % length)):
        if total := count * size:
            start, done = steps - done - total if is_reversed else done, done + total
            parts = [x[start : start + total].reshape(count, size, *x.shape[1:]) for x in sequences]
            replayed = jax.checkpoint(functools.partial(stretch, size), prevent_cse=count == 1, policy=is_saved)
            state, results = lax.scan(replayed, state, parts, count, reverse=is_reversed)
            pieces.insert(0 if is_reversed else len(pieces), [y.reshape(total, *y.shape[2:]) for y in results])
    return [*state, *map(jnp.concatenate, zip(*pieces, strict=True))]


def fused_kernel(equation: Equation) -> Equation | None:
    """The call of cuDNN inside it, if it is `jax.experimental.rnn.lstm`."""
    if equation.primitive.name != "custom_vjp_call" or (len(equation.invars), len(equation.outvars)) != (5, 3):
        return None
    inner = next(core.jaxprs_in_params(equation.params)).eqns
    return inner[0] if len(inner) == 1 and inner[0].primitive is rnn.rnn_fwd_p else None


def _lstm(options: Mapping[str, Any], length: int, *given: Tensor) -> list[Tensor]:
    """One layer of it. A stretch has one direction, so two are run one after the other."""
    x, h, c, weights, lengths = given
    sizes, times = (options["input_size"], options["hidden_size"]), jnp.arange(x.shape[1], dtype=lengths.dtype)
    precision = "high" if options["cudnn_allow_tf32"] else "highest"
    groups = rnn.unpack_lstm_weights(weights, *sizes, 1, options["bidirectional"])

    def stretch(own: Tensor, size: int, state: list[Tensor], parts: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        left = lengths - parts[1][0]  # the kernel takes no empty sequence, so one that has ended runs for a step
        y, *after = rnn.lstm(parts[0].swapaxes(0, 1), *state, own, left.clip(1, size), *sizes, 1, 0.0, False, precision)
        goes_on = left[None, :, None] > 0
        return [*map(functools.partial(jnp.where, goes_on), after, state)], [jnp.where(goes_on, y.swapaxes(0, 1), 0)]

    def ordered(z: Tensor, direction: int) -> Tensor:
        places = jnp.where(times < lengths[:, None], lengths[:, None] - 1 - times, times)
        return jnp.take_along_axis(z, places[..., None], 1) if direction else z

    found = []
    for at in range(len(h)):
        run = functools.partial(stretch, jnp.concatenate([group[at].ravel() for group in groups]))
        sequences = [ordered(x, at).swapaxes(0, 1), times]
        *last, y = _scanned(run, [h[at : at + 1], c[at : at + 1]], sequences, len(times), length, False)
        found.append([ordered(y.swapaxes(0, 1), at), *last])
    return [jnp.concatenate(each, axis) for each, axis in zip(zip(*found, strict=True), (-1, 0, 0), strict=True)]
