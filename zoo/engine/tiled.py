"""One step, piece by piece, in both passes (Pinckaers et al. 2019, arXiv:1911.04432, for convolutions).

The output is cut into tiles. Each is computed from a window of the inputs that holds all that it depends on, and the
rest of that window's result is dropped. The gradient is linear in the incoming one, so it is the sum over the tiles
of each tile's share pulled back through its window. The inputs' gradients overlap, and add.

A norm inside the step needs the moments of the whole image. With `k` norms after each other, there are more loops:

    forward     one for each norm's moments, given the earlier ones, and then one for the output
    backward    one for the gradient of each norm's moments, given the later ones, and then one for all else

Only that last loop has gradients of the inputs' size. It pulls back the output's gradient and all the moments' at once.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from zoo.backend import Gradients, Size, Tensor, autodiff, order, replay_count, segments, tensors, tracing, windows
from zoo.engine import moments, replay
from zoo.engine.errors import NotReplayableError
from zoo.engine.grid import Grid, Window
from zoo.engine.moments import Norm
from zoo.engine.replay import Step, Tensors
from zoo.engine.weights import Weights

KEY = "window"  # of the step's one output, and of its input if it has only one
ORIGIN = "origin"  # of the window's start along each axis, in periods
_WHOLE = "whole"  # with its number, of a weight or a shared tensor


def tiled(
    step: Step,
    weights: Weights,
    inputs: Tensors,
    grid: Grid,
    shape: Sequence[Size],
    dtype: str,
    shared: Tensors | None = None,
    norms: Sequence[Norm] = (),
) -> Tensor:
    """`step` on `inputs`, tile by tile. Its output has this shape and type.

    Every tile also gets the whole of the `shared` tensors, whose gradients are summed as the weights' are.
    The step may read the `weights`. It may not change state or add losses, which it would do once for each tile.

    The `norms` are in the order of their calls, in which their moving statistics are updated. The step gets the
    statistics that are known so far, and returns the tensors that it can compute from those.
    """
    loops = _Loops(step, weights, inputs, grid, shared or {}, norms)
    output = loops.forward(shape, dtype)
    if autodiff.has_tangents(*inputs.values(), *weights.values, *loops.shared.values()):
        raise NotReplayableError(
            f"Cannot recompute {weights.name!r} in tiles under forward-mode differentiation. "
            'Use a GradientTape, or a model that is not streamed and a policy other than "memory".'
        )
    if not autodiff.is_differentiable(output) or not (tracing.is_tracing() or replay.is_wanted()):
        return output
    return loops.with_gradient(output)


class _Loops:
    def __init__(
        self,
        step: Step,
        weights: Weights,
        inputs: Tensors,
        grid: Grid,
        shared: Tensors,
        norms: Sequence[Norm],
    ) -> None:
        self.step, self.weights, self.inputs, self.grid, self.shared = step, weights, inputs, grid, shared
        self.norms = norms
        self.levels = [[norm for norm in norms if norm.level == at] for at in sorted({norm.level for norm in norms})]
        self.moments: Tensors = {}
        self.statistics: Tensors = {}
        self._whole: list[Tensor] = []  # for the backward pass: the weights, and then the shared tensors

    def forward(self, shape: Sequence[Size], dtype: str) -> Tensor:
        """On detached tensors, so that no tape keeps the tiles."""
        inputs, shared = ({key: autodiff.detach(x) for key, x in each.items()} for each in (self.inputs, self.shared))
        after = list(inputs.values())

        def run(window: Window) -> Tensors:
            parts = {key: window.take(key, x) for key, x in inputs.items()}
            whole = {key: autodiff.copy(x) for key, x in (shared | self.statistics).items()}
            return self.step({**whole, **parts, ORIGIN: window.starts})

        def add_moments(level: Sequence[Norm], window: Window, state: list[Tensor]) -> list[Tensor]:
            results = run(window)
            return [moments.with_tile(n, own, window, results[n.source]) for n, own in zip(level, state, strict=True)]

        def add_tile(window: Window, state: list[Tensor]) -> list[Tensor]:
            return [window.add(KEY, state[0], window.own(KEY, run(window)[KEY]))]

        segments.note_loop()
        with self.weights.recording():
            for level in self.levels:
                zeros = [([3, shape[0], norm.channels], norm.dtype) for norm in level]
                after = self._loop(functools.partial(add_moments, level), zeros, after)
                for norm, found in zip(level, after, strict=True):  # kept, so that a replay needs only the last loop
                    self.moments[norm.key] = segments.keep(found)
                    self.statistics[norm.key] = norm.pool(self.moments[norm.key])
            # A replay has the moments from the start, so they alone would not hold its zeros back.
            zeros, after = [(list(shape), dtype)], [*inputs.values(), *self.moments.values()]
            output = ops.cast(self._loop(add_tile, zeros, after)[0], dtype)
        for norm in self.norms:
            norm.track(self.statistics[norm.key])
        return output

    def with_gradient(self, output: Tensor) -> Tensor:
        whole = [*self.weights.values, *self.shared.values()]
        learns = [*(variable.trainable for variable in self.weights.variables), *[True] * len(self.shared)]
        self._summed = [i for i, value in enumerate(whole) if learns[i] and autodiff.is_differentiable(value)]
        self._wanted = [key for key, x in self.inputs.items() if autodiff.may_need_gradient(x)]
        sources = [*(whole[i] for i in self._summed), *(self.inputs[key] for key in self._wanted)]
        if not sources:
            return output
        kept = segments.saved(*self.inputs.values(), *whole)
        self.inputs, self.shared = dict.fromkeys(self.inputs), dict.fromkeys(self.shared)  # a segment may drop them now

        def attach(x: Tensor, backward: Callable[["_Loops", Tensor], Gradients]) -> Tensor:
            def saved() -> list[Tensor]:
                return [*self.moments.values(), *self.statistics.values(), *kept()]

            return autodiff.attach(x, sources, saved, lambda given, upstream: backward(self._with(given), upstream))

        for norm in self.norms:  # the backward pass uses these, so a gradient of that gradient goes through them
            self.moments[norm.key] = attach(self.moments[norm.key], functools.partial(_from_moments, norm))
            self.statistics[norm.key] = attach(self.statistics[norm.key], functools.partial(_from_statistics, norm))
        return attach(output, lambda loops, upstream: loops.backward(upstream, {}))

    def _with(self, saved: Sequence[Tensor]) -> "_Loops":
        """A copy for the backward pass, which may be traced where our own tensors no longer exist."""
        other, given = copy.copy(self), iter(saved)
        other.moments, other.statistics, other.inputs = (
            {key: next(given) for key in each} for each in (self.moments, self.statistics, self.inputs)
        )
        other._whole = list(given)
        return other

    def through_pool(self, norm: Norm, upstream: Tensor) -> Tensor:
        return autodiff.vjp(lambda own: [norm.pool(own)], [autodiff.copy(self.moments[norm.key])], [upstream])[0]

    def backward(self, upstream: Tensor | None, of_moments: Tensors) -> Gradients:
        """From the gradient of the output, if it has one, and those of some moments."""
        replay_count.add(self.weights)
        after = [ops.convert_to_tensor(x) for x in (upstream, *of_moments.values()) if x is not None]
        late, count = order.barrier([*self.inputs.values(), *self._whole], after), len(self.inputs)
        inputs, reads = dict(zip(self.inputs, late, strict=False)), late[count:]
        given = None if upstream is None else after[0]
        is_reached = list[bool]()  # an optimizer skips a weight with no gradient, but decays one whose gradient is zero

        def add_to_statistics(level: Sequence[Norm], window: Window, sums: list[Tensor]) -> list[Tensor]:
            found = self._pull_back(window, inputs, reads, given, of_moments, [norm.key for norm in level])
            return _added(sums, found)

        def add_tile(window: Window, sums: list[Tensor]) -> list[Tensor]:
            sources = [*((_WHOLE, i) for i in self._summed), *self._wanted]
            found, first = self._pull_back(window, inputs, reads, given, of_moments, sources), len(self._summed)
            is_reached[:] = [part is not None for part in found]
            parts = zip(self._wanted, sums[first:], found[first:], strict=True)
            large = [total if part is None else window.add(key, total, part) for key, total, part in parts]
            return [*_added(sums[:first], found[:first]), *large]

        for level in reversed(self.levels):
            zeros = [(windows.sizes(self.statistics[norm.key]), norm.dtype) for norm in level]
            after = self._loop(functools.partial(add_to_statistics, level), zeros, after)
            for norm, gradient in zip(level, after, strict=True):
                of_moments = {**of_moments, norm.key: of_moments.get(norm.key, 0) + self.through_pool(norm, gradient)}
        zeros = [(windows.sizes(reads[i]), _at_least_float32(reads[i])) for i in self._summed]
        zeros += [(windows.sizes(inputs[key]), inputs[key].dtype) for key in self._wanted]
        like = [*(reads[i] for i in self._summed), *(inputs[key] for key in self._wanted)]
        totals = zip(self._loop(add_tile, zeros, after), like, is_reached, strict=True)
        return [ops.cast(total, x.dtype) if reached else None for total, x, reached in totals]

    def _pull_back(
        self,
        window: Window,
        inputs: Tensors,
        reads: Sequence[Tensor],
        upstream: Tensor | None,
        of_moments: Mapping[Any, Tensor],
        sources: Sequence[Any],
    ) -> Gradients:
        """One tile's share of the gradients of the tensors with these keys."""
        given: Tensors = {(_WHOLE, i): autodiff.copy(value) for i, value in enumerate(reads)}
        given |= {key: autodiff.copy(value) for key, value in self.statistics.items()}
        given |= {key: window.take(key, x) for key, x in inputs.items()}
        norms, count = [norm for norm in self.norms if norm.key in of_moments], len(self.weights.values)

        def results(*varied: Tensor) -> list[Tensor]:
            own = given | dict(zip(sources, varied, strict=True))
            whole = [own.pop((_WHOLE, i)) for i in range(len(reads))]
            with self.weights.replaced_by(whole[:count]):
                made = self.step({**dict(zip(self.shared, whole[count:], strict=True)), **own, ORIGIN: window.starts})
            shares = [moments.share(n, self.moments[n.key], of_moments[n.key], window, made[n.source]) for n in norms]
            return [made[KEY], *shares]

        share = None if upstream is None else window.own(KEY, window.take(KEY, upstream))
        ones = [ops.ones((), norm.dtype) for norm in norms]
        return autodiff.vjp(results, [given[key] for key in sources], [share, *ones])

    def _loop(
        self,
        body: Callable[[Window, list[Tensor]], list[Tensor]],
        zeros: Sequence[tuple[Sequence[Size], Any]],
        after: Sequence[Tensor],
    ) -> list[Tensor]:
        return loop_from_zeros(self.grid.count, lambda at, state: body(Window(self.grid, at), state), zeros, after)


def loop_from_zeros(
    count: Size,
    body: Callable[[Tensor, list[Tensor]], list[Tensor]],
    zeros: Sequence[tuple[Sequence[Size], Any]],
    after: Sequence[Tensor],
) -> list[Tensor]:
    """Its state starts as zeros of these shapes and types."""
    # Each is spread from one value that waits for `after`, or a graph would make all loops' zeros at once. Given
    # constants, XLA's compiler would also build them on the host.
    values = order.firmly_after([ops.zeros(1, dtype) for _, dtype in zeros], after)
    start = [ops.broadcast_to(value[0], shape) for value, (shape, _) in zip(values, zeros, strict=True)]
    with order.not_before(after):  # or every loop would make what its first tile needs of no input, such as a mask
        return windows.loop(count, body, start)


def _from_moments(norm: Norm, loops: _Loops, upstream: Tensor) -> Gradients:
    return loops.backward(None, {norm.key: upstream})


def _from_statistics(norm: Norm, loops: _Loops, upstream: Tensor) -> Gradients:
    return _from_moments(norm, loops, loops.through_pool(norm, upstream))


def _added(sums: Sequence[Tensor], parts: Gradients) -> list[Tensor]:
    return [
        total if part is None else total + ops.cast(tensors.dense(part), total.dtype)
        for total, part in zip(sums, parts, strict=True)
    ]


def _at_least_float32(x: Tensor) -> Any:
    """In 16 bits, a sum over hundreds of tiles would lose the later ones."""
    return "float32" if keras.backend.standardize_dtype(x.dtype).endswith("16") else x.dtype
