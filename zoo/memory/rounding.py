"""Whether two passes differ by rounding alone.

No tolerance can tell. Two right passes of a deep or a tiled network may be several percent apart, because rounding
tips ReLUs and poolings that were on the edge, and a wrong pass may be closer than that. So a tensor that misses a tight
tolerance has to answer two questions:

1. Do the two programs compute the same function? Both run again in float64, where they must meet that tolerance.
2. Does the model's program round as well as the plain one? A fault may lie in the rounding itself, as when a value is
   cast down and up again, or a maximum is looked for by equality among values that were rounded twice. float64 hides
   those, so in its own types the pass must be about as near to the float64 result as the plain pass is.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import keras
import numpy as np

from zoo.backend import keras_private, widening
from zoo.memory.difference import UNJUDGED, Difference, difference, distances, mismatch, norms, typical_norms
from zoo.memory.passes import KINDS, Pass, Results, Values, of_kind

# Above the type's last digit, because a constant in the graph keeps the rounding that it was made with.
TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}

_WORSE = 3  # how many times further from float64 than the plain pass's a tensor may be
_WORSE_TOGETHER = 2  # and all tensors of a kind, whose distance varies less
_TIPPED = 0.02  # the most that all of them may be moved by a ReLU that tips in one pass alone
_DRAWS = 6
_CEILING = 0.5  # if rounding alone takes two passes this far apart, it could hide anything


def tolerance_of(model: keras.Layer) -> float:
    """That of the coarsest type in which any layer computes."""
    layers = (layer for layer in keras_private.sublayers(model) if not isinstance(layer, keras.layers.InputLayer))
    return max(TOLERANCES.get(layer.compute_dtype, TOLERANCES["float32"]) for layer in layers)


def judged(own: Pass, plain: Pass, values: Values, actual: Results) -> dict[str, Difference]:
    """How each kind of result differs. `actual` is what `own` gives for these values."""
    expected, tolerance = plain.run(values), tolerance_of(own.model)
    pairs = {kind: of_kind(kind, actual, expected) for kind in KINDS}
    found = {kind: difference(a, b, tolerance) for kind, (a, b) in pairs.items()}
    doubted = [kind for kind, (a, b) in pairs.items() if not found[kind].ok and not mismatch(a, b)]
    if not doubted:
        return found
    try:
        with _in_float64(own) as wide_own, _in_float64(plain) as wide_plain:
            repeats = _Repeats(own, plain, wide_own, wide_plain, values, tolerance, actual, expected)
            return found | {kind: repeats.settled(kind, found[kind]) for kind in doubted}
    except _CannotWidenError as error:
        return found | {kind: _unjudged(found[kind], f"{found[kind].problem}, and {error}") for kind in doubted}


class _CannotWidenError(Exception):
    pass


@contextlib.contextmanager
def _in_float64(each: Pass) -> Iterator[widening.Widened]:
    try:
        program = each.program
    except Exception as error:  # code that was written for eager mode may fail in any way
        raise _CannotWidenError(f"the pass cannot be traced for float64 ({_summary(error)})") from error
    try:
        with widening.Widened(program) as wide:
            yield wide
    except widening.RunError as error:
        raise _CannotWidenError(f"the pass does not run in float64 ({_summary(error)})") from error


@dataclasses.dataclass
class _Repeats:
    """Further runs of two passes. Each is made when it is first needed, and serves every kind of result."""

    own: Pass
    plain: Pass
    wide_own: widening.Widened
    wide_plain: widening.Widened
    values: Values
    tolerance: float
    actual: Results
    expected: Results
    draws: dict[int, list[Results]] = dataclasses.field(default_factory=dict)

    def settled(self, kind: str, found: Difference) -> Difference:
        _, expected, wide, exact = of_kind(kind, self.actual, self.expected, self._wide_actual, self._exact)
        if mismatch(wide, exact):
            return _unjudged(found, f"{found.problem}, and in float64 {difference(wide, exact).problem}")
        # The gradient of a bias before a norm is zero apart from rounding, so it has no size to measure against.
        # In float64 it shrinks by orders of magnitude, as no other tensor does.
        rounding, typical = distances(expected, exact), typical_norms(exact)
        floor = {name: 1e-4 * rounding[name] + 1e-12 * typical[name] for name in typical}
        in_float64 = difference(wide, exact, self.tolerance, floor)
        found = dataclasses.replace(found, float64_error=in_float64.error)
        if not in_float64.ok:
            return self._differing_in_float64(kind, found, in_float64)
        zeros = {name: self.tolerance * typical[name] for name, size in norms(exact).items() if size <= floor[name]}
        if self.own.mode == "eager":
            for eager, traced in zip((self.actual, self.expected), self._traced, strict=True):
                a, b = of_kind(kind, eager, traced)
                if not difference(a, b, self.tolerance, zeros).ok:
                    reason = "only a trace can run in float64, but that has other results, as it would with tf.random"
                    return _unjudged(found, f'{found.problem}; {reason}. Try mode="graph"')
        if name := self._rounding_worse(kind, zeros):
            problem = f"{name} is right in float64, but loses more to rounding than in the plain pass"
            return dataclasses.replace(found, worst=name, worst_error=self._error_of(kind, name), problem=problem)
        if found.error > _CEILING:
            return _unjudged(found, "it is right in float64, but mostly rounding. Try a larger batch or a wider type")
        return dataclasses.replace(found, problem=None)

    def _differing_in_float64(self, kind: str, found: Difference, in_float64: Difference) -> Difference:
        """It does not pass in any case. This says whether the model is to blame."""
        wide, exact, again = of_kind(kind, self._wide_actual, self._exact, self._exact_again)
        if difference(again, exact).error > max(in_float64.error / 10, self.tolerance):
            reason = "It may draw from tf.random, or the batch may have ties, as a constant image does"
            return _unjudged(found, f"the plain pass varies as much by itself. {reason}")
        in_float32 = {name: 1e-6 * size for name, size in typical_norms(exact).items()}
        if (narrow := self.wide_own.narrow_ops) and difference(wide, exact, self.tolerance, in_float32).ok:
            return _unjudged(found, f"{in_float64.problem}, and {min(narrow)} has no float64 kernel")
        problem = f"{in_float64.problem} in float64 too, so this is not rounding"
        return dataclasses.replace(found, worst=in_float64.worst, worst_error=in_float64.worst_error, problem=problem)

    def _rounding_worse(self, kind: str, zeros: dict[str, float]) -> str | None:
        """A tensor that the model's pass rounds worse than the plain one does, if there is one.

        One pass may tip a ReLU where the other does not. That is luck, which changes with the weights' last digits,
        so a tensor that misses by little gets further draws, each held to the same rule.
        """
        misses: dict[str, float] | None = None
        for draw in range(_DRAWS):
            actual, expected, exact = of_kind(kind, *self._draw(draw))
            if mismatch(actual, expected):
                continue
            ours, theirs, sizes = distances(actual, exact), distances(expected, exact), norms(exact)
            allowed = {n: _WORSE * theirs[n] + self.tolerance * sizes[n] + zeros.get(n, 0.0) for n in sizes}
            excess = {name: ours[name] - allowed[name] for name in sizes if ours[name] > allowed[name]}
            if misses is None:
                misses = excess
                a, b, total = (math.hypot(*(each[n] for n in sizes if sizes[n])) for each in (ours, theirs, sizes))
                if a > _WORSE_TOGETHER * b + _TIPPED * total:
                    return max(ours, key=lambda name: ours[name] - theirs[name])
            if not (misses := {name: size for name, size in misses.items() if name in excess}):
                return None
        return max(misses, key=misses.__getitem__) if misses else None

    def _error_of(self, kind: str, name: str) -> float:
        actual, expected = of_kind(kind, self.actual, self.expected)
        return difference({name: actual.get(name)}, {name: expected.get(name)}).worst_error

    def _draw(self, number: int) -> list[Results]:
        """The model's pass, the plain one, and the plain one in float64."""
        if number == 0:
            return [self.actual, self.expected, self._exact]
        if number not in self.draws:
            random = np.random.default_rng(number)
            values = {name: _nudged(value, self.tolerance, random) for name, value in self.values.items()}
            self.draws[number] = [self.own.run(values), self.plain.run(values), self.plain.run(values, self.wide_plain)]
        return self.draws[number]

    @functools.cached_property
    def _wide_actual(self) -> Results:
        return self.own.run(self.values, self.wide_own)

    @functools.cached_property
    def _exact(self) -> Results:
        return self.plain.run(self.values, self.wide_plain)

    @functools.cached_property
    def _exact_again(self) -> Results:
        """From inputs that are changed just enough to break ties."""
        random = np.random.default_rng(0)
        inputs = [
            _nudged(np.asarray(x, "float64"), 1e-14, random) if keras.backend.is_float_dtype(x.dtype) else x
            for x in self.plain.inputs
        ]
        return self.plain.run(self.values, self.wide_plain, inputs)

    @functools.cached_property
    def _traced(self) -> list[Results]:
        with widening.unoptimized():
            return [each.run(self.values, each.program) for each in (self.own, self.plain)]


def _nudged(value: np.ndarray, size: float, random: np.random.Generator) -> np.ndarray:
    if "float" not in value.dtype.name:
        return value
    return (value * (1 + size * random.uniform(-1, 1, value.shape))).astype(value.dtype)


def _unjudged(found: Difference, reason: str) -> Difference:
    return dataclasses.replace(found, problem=f"{UNJUDGED}: {reason}")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
