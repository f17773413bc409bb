"""Whether two sets of tensors are equal up to rounding.

No fixed tolerance will do. A deep untrained network magnifies rounding a thousandfold, and the gradient of a bias
before batch normalisation is rounding and nothing else, while a small network repeats itself to six digits. So a
tensor that misses a tight tolerance is judged by how far it moves when the weights are nudged in their last digits.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

Arrays = Mapping[str, np.ndarray | None]

_NOISE_FACTOR = 4  # two samples of the same noise differ in size


@dataclasses.dataclass(frozen=True)
class Precision:
    """Relative sizes for one dtype."""

    nudge: float  # a change in the last digits
    tolerance: float  # a tensor this close passes at once
    ceiling: float  # all tensors together must be this close, however noisy the model is


PRECISIONS = {
    "float64": Precision(2e-15, 1e-9, 1e-4),
    "float32": Precision(1e-6, 1e-4, 0.05),
    "float16": Precision(1e-3, 5e-3, 0.25),
    "bfloat16": Precision(8e-3, 2e-2, 0.25),
}


@dataclasses.dataclass(frozen=True)
class Difference:
    """One kind of tensor in two passes. Errors are relative, in the L2 norm."""

    error: float  # of all of them together
    worst: str | None = None  # the tensor whose error is largest compared with its allowance for rounding
    worst_error: float = 0.0
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        if not self.ok:
            return f"{self.error:.1e}  {self.problem}"
        worst = f"worst: {self.worst} ({self.worst_error:.1e}, which rounding explains)"
        return f"{self.error:.1e}  {worst}" if self.error else "identical"


def difference(actual: Arrays, expected: Arrays, precision: Precision, nudged: Sequence[Arrays] = ()) -> Difference:
    """Compare by name. `nudged` are further samples of `expected`, from weights that differ by rounding."""
    floats = {}
    for name in {**expected, **actual}:
        found, wanted = actual.get(name), expected.get(name)
        if problem := _mismatch(found, wanted):
            return Difference(math.inf, name, math.inf, f"{name} {problem}")
        if found is not None and wanted is not None and _is_float(wanted):
            floats[name] = found, wanted
    distances = {name: _distance(found, wanted) for name, (found, wanted) in floats.items()}
    if not any(distances.values()):
        return Difference(0.0)

    norms = {name: _norm(wanted) for name, (_, wanted) in floats.items()}
    total = math.hypot(*norms.values())
    typical = total / math.sqrt(sum(wanted.size for _, wanted in floats.values()))
    excess = {}
    for name, (_, wanted) in floats.items():
        moves = [_distance(other, wanted) for sample in nudged if (other := sample.get(name)) is not None]
        noise = max(filter(math.isfinite, moves), default=0.0)
        # A tensor that is zero apart from rounding has no scale, so it is judged by the typical size of the others.
        is_zero = bool(nudged) and norms[name] <= _NOISE_FACTOR * noise
        scale = max(norms[name], typical * math.sqrt(wanted.size)) if is_zero else norms[name]
        excess[name] = _ratio(distances[name], precision.tolerance * scale + _NOISE_FACTOR * noise)

    worst = max(excess, key=excess.__getitem__)
    error, worst_error = _ratio(math.hypot(*distances.values()), total), _ratio(distances[worst], norms[worst])
    problem = None
    if excess[worst] > 1:
        problem = f"{worst} differs by {worst_error:.1e}, more than rounding explains"
    elif error > precision.ceiling:
        problem = (
            "cannot be judged: the plain pass varies as much by itself. It may draw from tf.random or NumPy, "
            "or need float32 or a larger batch"
        )
    return Difference(error, worst, worst_error, problem)


def _mismatch(found: np.ndarray | None, wanted: np.ndarray | None) -> str | None:
    if found is None or wanted is None:
        if found is wanted:
            return None
        return "has none, but has one in the plain pass" if found is None else "has one, but none in the plain pass"
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"is {found.dtype}{list(found.shape)}, but {wanted.dtype}{list(wanted.shape)} in the plain pass"
    if not _is_float(wanted):
        return None if np.array_equal(found, wanted) else "differs from the plain pass"
    if not np.isfinite(wanted).all():
        return "is not finite in the plain pass"
    return None if np.isfinite(found).all() else "is not finite"


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(_wide(array).ravel()))


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return _norm(_wide(a) - _wide(b)) if a.shape == b.shape else math.inf


def _ratio(size: float, scale: float) -> float:
    return size / scale if scale else math.inf if size else 0.0
