"""One step, piece by piece, in both passes (Pinckaers et al. 2019, arXiv:1911.04432, for convolutions).

The output is cut into tiles. Each is computed from a window of the inputs that holds all that it depends on, and the
rest of that window's result is dropped. The gradient is linear in the incoming one, so it is the sum over the tiles
of each tile's share pulled back through its window. The inputs' gradients overlap, and add.

A norm inside the step needs the moments of the whole image. With `k` norms after each other, there are more loops:

    forward     one for each norm's moments, given the earlier ones, and then one for the output
    backward    one for the gradient of each norm's moments, given the later ones, and then one for all else

Only that last loop has gradients of the inputs' size. It pulls back the output's gradient and all the moments' at once.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from zoo.backend import Gradients, Size, Tensor, autodiff, order, replay_count, segments, tensors, windows
from zoo.recompute.engine import moments, sweep
from zoo.recompute.engine.errors import NotReplayableError
from zoo.recompute.engine.grid import Grid, Window
from zoo.recompute.engine.moments import Norm
from zoo.recompute.engine.sweep import Step, Tensors
from zoo.recompute.engine.weights import Weights

KEY = "window"  # of the step's one output, and of its input if it has only one
ORIGIN = "origin"  # of the window's start along each axis, in periods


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
    if autodiff.has_tangents(*map(autodiff.copy, (*inputs.values(), *weights.values, *loops.shared.values()))):
        raise NotReplayableError(
            f"Cannot recompute {weights.name!r} in tiles under forward-mode differentiation. "
            'Use a GradientTape, or a model that is not streamed and a policy other than "memory".'
        )
    if not autodiff.is_differentiable(output) or not (autodiff.is_tracing() or sweep.is_wanted()):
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

    def forward(self, shape: Sequence[Size], dtype: str) -> Tensor:
        """On detached tensors, so that no tape keeps the tiles."""
        inputs, shared = ({key: autodiff.detach(x) for key, x in each.items()} for each in (self.inputs, self.shared))
        after = list(inputs.values())

        def run(window: Window) -> Tensors:
            parts = {key: window.take(key, x) for key, x in inputs.items()}
            return self.step({**shared, **self.statistics, **parts, ORIGIN: window.starts})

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
            zeros, after = [(list(shape), windows.type_for_adding(dtype))], [*inputs.values(), *self.moments.values()]
            output = ops.cast(self._loop(add_tile, zeros, after)[0], dtype)
        for norm in self.norms:
            norm.track(self.statistics[norm.key])
        return output

    def with_gradient(self, output: Tensor) -> Tensor:
        whole = [*self.weights.values, *self.shared.values()]
        learns = [*(variable.trainable for variable in self.weights.variables), *[True] * len(self.shared)]
        self._summed = [i for i, value in enumerate(whole) if learns[i] and autodiff.is_differentiable(value)]
        # A graph prunes a gradient that nobody uses. Eagerly, the image's would be computed for nothing.
        self._wanted = [
            key
            for key, x in self.inputs.items()
            if autodiff.is_differentiable(x) and (autodiff.is_tracing() or autodiff.is_watched(x))
        ]
        sources = [*(whole[i] for i in self._summed), *(self.inputs[key] for key in self._wanted)]
        if not sources:
            return output
        for norm in self.norms:  # the backward pass uses these, so a gradient of that gradient goes through them
            key, from_moments = norm.key, functools.partial(self._from_moments, norm)
            self.moments[key] = autodiff.attach(self.moments[key], sources, from_moments)
            from_statistics = functools.partial(self._from_statistics, norm)
            self.statistics[key] = autodiff.attach(self.statistics[key], sources, from_statistics)
        self._keys, self._kept = list(self.inputs), segments.saved(*self.inputs.values(), *whole)
        self.inputs, self.shared = {}, dict.fromkeys(self.shared)  # in eager mode, a segment may drop them now
        return autodiff.attach(output, sources, lambda upstream: self._backward(upstream, {}))

    def _from_moments(self, norm: Norm, upstream: Tensor) -> Gradients:
        return self._backward(None, {norm.key: upstream})

    def _from_statistics(self, norm: Norm, upstream: Tensor) -> Gradients:
        return self._from_moments(norm, self._through_pool(norm, upstream))

    def _through_pool(self, norm: Norm, upstream: Tensor) -> Tensor:
        own = autodiff.copy(self.moments[norm.key])
        return autodiff.vjp(lambda: [norm.pool(own)], [own], [upstream])[0]

    def _backward(self, upstream: Tensor | None, of_moments: Tensors) -> Gradients:
        """From the gradient of the output, if it has one, and those of some moments."""
        replay_count.add(self.weights)
        after = [ops.convert_to_tensor(x) for x in (upstream, *of_moments.values()) if x is not None]
        late, count = order.barrier(self._kept(), after), len(self._keys)
        inputs, reads = dict(zip(self._keys, late, strict=False)), late[count:]
        given = None if upstream is None else after[0]
        is_reached: list[
            bool
        ] = []  # for each source. An optimizer skips a weight with no gradient, but decays on zeros

        def add_to_statistics(level: Sequence[Norm], window: Window, sums: list[Tensor]) -> list[Tensor]:
            found = self._pull_back(window, inputs, reads, given, of_moments, lambda x, _: [x[n.key] for n in level])
            return _added(sums, found)

        def add_tile(window: Window, sums: list[Tensor]) -> list[Tensor]:
            def sources(own: Tensors, values: list[Tensor]) -> list[Tensor]:
                return [*(values[i] for i in self._summed), *(own[key] for key in self._wanted)]

            found, first = self._pull_back(window, inputs, reads, given, of_moments, sources), len(self._summed)
            is_reached[:] = [part is not None for part in found]
            parts = zip(self._wanted, sums[first:], found[first:], strict=True)
            large = [total if part is None else window.add(key, total, part) for key, total, part in parts]
            return [*_added(sums[:first], found[:first]), *large]

        for level in reversed(self.levels):
            zeros = [(windows.sizes(self.statistics[norm.key]), norm.dtype) for norm in level]
            after = self._loop(functools.partial(add_to_statistics, level), zeros, after)
            for norm, gradient in zip(level, after, strict=True):
                of_moments = {**of_moments, norm.key: of_moments.get(norm.key, 0) + self._through_pool(norm, gradient)}
        zeros = [(windows.sizes(reads[i]), _at_least_float32(reads[i])) for i in self._summed]
        zeros += [(windows.sizes(inputs[key]), windows.type_for_adding(inputs[key].dtype)) for key in self._wanted]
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
        sources: Callable[[Tensors, list[Tensor]], list[Tensor]],
    ) -> Gradients:
        """One tile's share of the gradients of `sources(the step's inputs, the weights and shared tensors)`."""
        values, first_shared = [autodiff.copy(value) for value in reads], len(self.weights.values)
        own = dict(zip(self.shared, values[first_shared:], strict=True))
        own |= {key: autodiff.copy(value) for key, value in self.statistics.items()}
        own |= {key: window.take(key, x) for key, x in inputs.items()}
        norms = [norm for norm in self.norms if norm.key in of_moments]

        def results() -> list[Tensor]:
            made = self.step({**own, ORIGIN: window.starts})
            shares = [moments.share(n, self.moments[n.key], of_moments[n.key], window, made[n.source]) for n in norms]
            return [made[KEY], *shares]

        share = None if upstream is None else window.own(KEY, window.take(KEY, upstream))
        with self.weights.replaced_by(values[:first_shared]):
            return autodiff.vjp(results, sources(own, values), [share, *(ops.ones((), norm.dtype) for norm in norms)])

    def _loop(
        self,
        body: Callable[[Window, list[Tensor]], list[Tensor]],
        zeros: Sequence[tuple[Sequence[Size], Any]],
        after: Sequence[Tensor],
    ) -> list[Tensor]:
        """Its state starts as zeros of these shapes and types."""
        # Each is spread from one value that waits for `after`, or a graph would make all loops' zeros at once. Given
        # constants, XLA's compiler would also build them on the host.
        values = order.firmly_after([ops.zeros(1, dtype) for _, dtype in zeros], after)
        start = [ops.broadcast_to(value[0], shape) for value, (shape, _) in zip(values, zeros, strict=True)]
        with order.not_before(after):  # or every loop would make what its first tile needs of no input, such as a mask
            return windows.loop(self.grid.count, lambda index, state: body(Window(self.grid, index), state), start)


def _added(sums: Sequence[Tensor], parts: Gradients) -> list[Tensor]:
    return [
        total if part is None else total + ops.cast(tensors.dense(part), total.dtype)
        for total, part in zip(sums, parts, strict=True)
    ]


def _at_least_float32(x: Tensor) -> Any:
    """In 16 bits, a sum over hundreds of tiles would lose the later ones."""
    return "float32" if x.dtype.size < 4 else x.dtype
