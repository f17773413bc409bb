"""How far two sets of named tensors are apart, in the L2 norm."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

Arrays = Mapping[str, np.ndarray | None]
Sizes = Mapping[str, float]

UNJUDGED = "cannot be judged"


@dataclasses.dataclass(frozen=True)
class Difference:
    """One kind of tensor in two passes. Errors are relative, in the L2 norm."""

    error: float  # of all of them together
    worst: str | None = None  # the tensor whose error is largest compared with what it is allowed
    worst_error: float = 0.0
    problem: str | None = None
    float64_error: float | None = None  # of all of them, if the passes had to be repeated in float64

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def is_judged(self) -> bool:
        return not (self.problem or "").startswith(UNJUDGED)

    def __str__(self) -> str:
        if not self.ok:
            return f"{self.error:.1e}  {self.problem}"
        if self.float64_error is not None:
            return f"{self.error:.1e}  which is rounding: in float64 it is {self.float64_error:.1e}"
        return f"{self.error:.1e}  worst: {self.worst} ({self.worst_error:.1e})" if self.error else "identical"


def difference(actual: Arrays, expected: Arrays, tolerance: float = 0.0, slack: Sizes | None = None) -> Difference:
    """Each tensor is allowed a distance of `tolerance` times its own norm, and its `slack` besides."""
    if mismatched := mismatch(actual, expected):
        return mismatched
    apart, sizes = distances(actual, expected), norms(expected)
    if not any(apart.values()):
        return Difference(0.0)
    excess = {name: _ratio(apart[name], tolerance * sizes[name] + (slack or {}).get(name, 0.0)) for name in apart}
    worst = max(excess, key=excess.__getitem__)
    floats = (apart[name] for name, wanted in _present(expected).items() if _is_float(wanted))
    error, worst_error = _ratio(math.hypot(*floats), math.hypot(*sizes.values())), _ratio(apart[worst], sizes[worst])
    by = f" by {worst_error:.1e}" if sizes[worst] else ""
    return Difference(error, worst, worst_error, f"{worst} differs{by}" if excess[worst] > 1 else None)


def mismatch(actual: Arrays, expected: Arrays) -> Difference | None:
    """The first difference that is not one of degree."""
    for name in {**expected, **actual}:
        if problem := _mismatch(actual.get(name), expected.get(name)):
            return Difference(math.inf, name, math.inf, f"{name} {problem}")
    return None


def distances(actual: Arrays, expected: Arrays) -> dict[str, float]:
    """Integers and texts are one apart wherever they are not equal."""
    found = _present(actual)
    return {
        name: _norm(_wide(found[name]) - _wide(wanted) if _is_float(wanted) else found[name] != wanted)
        for name, wanted in _present(expected).items()
    }


def norms(arrays: Arrays) -> dict[str, float]:
    """Zero for integers and texts, so that no tolerance applies to them."""
    return {name: _norm(array) if _is_float(array) else 0.0 for name, array in _present(arrays).items()}


def typical_norms(arrays: Arrays) -> dict[str, float]:
    """The norm that each tensor would have if its values were as large as those of all tensors together."""
    counts = {name: array.size * _is_float(array) for name, array in _present(arrays).items()}
    total = math.hypot(*norms(arrays).values())
    return {name: total * math.sqrt(_ratio(count, sum(counts.values()))) for name, count in counts.items()}


def _mismatch(found: np.ndarray | None, wanted: np.ndarray | None) -> str | None:
    if found is None or wanted is None:
        if found is wanted:
            return None
        return "has none, but has one in the plain pass" if found is None else "has one, but none in the plain pass"
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"is {found.dtype}{list(found.shape)}, but {wanted.dtype}{list(wanted.shape)} in the plain pass"
    if not _is_float(wanted):
        return None
    if not np.isfinite(wanted).all():
        return "is not finite in the plain pass"
    return None if np.isfinite(found).all() else "is not finite"


def _present(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: array for name, array in arrays.items() if array is not None}


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def _wide(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(_wide(array).ravel()))


def _ratio(size: float, scale: float) -> float:
    return size / scale if scale else math.inf if size else 0.0
