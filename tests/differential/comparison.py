"""Whether two runs agree up to rounding.

A tensor agrees at once if it is within a fixed tolerance. Otherwise the plain model runs again, from weights that are
moved in their last digit, and the tensor may differ by a few times as much as those runs do. That is for a ReLU or a
maximum that tips, and for 16 bits. Whole numbers, such as seeds, must be equal.

In 16 bits the plain model itself can be far off: a long sum stops growing, where that of each tile does not. So there a
tensor also agrees if it is that close to the plain model's in float32.
"""

import dataclasses
import math

import numpy as np

# For each precision: the relative size of a move in the last digit, and the fixed tolerance.
ROUNDING = {
    "float64": (2.0**-51, 1e-11),
    "float32": (2.0**-22, 1e-5),
    "mixed_float16": (2.0**-11, 2.0**-10),
    "mixed_bfloat16": (2.0**-8, 2.0**-7),
}
_SAMPLES = 32  # at most. What rounding tips in one run, a move tips in about a third of them
_SPREAD = 3  # two samples of the same noise differ in size


@dataclasses.dataclass(frozen=True)
class Run:
    logs: dict  # the losses and metrics of each step
    updates: dict  # by how much each trainable weight changed
    state: dict  # likewise for frozen weights, statistics and seeds
    last_digits: dict  # of the variables, below which no change can be seen

    @property
    def values(self):
        return self.logs | self.updates | self.state


def _size(*arrays):
    return math.hypot(*(np.linalg.norm(np.ravel(each)) for each in arrays))


def error(actual, expected):
    """Of all the updates together, relative to their size."""
    differences = (actual.updates[name] - update for name, update in expected.updates.items())
    return _size(*differences) / _size(*expected.updates.values())


def differences(actual, expected, precision, rerun, in_float32):
    """A line for each tensor that differs.

    `rerun(move)` runs the plain model from weights that are moved so far, and `in_float32()` without mixed precision.
    """
    found, wanted, (move, tolerance) = actual.values, expected.values, ROUNDING[precision]
    if found.keys() != wanted.keys():
        return [f"only one of the runs has {sorted(found.keys() ^ wanted.keys())}"]
    if reshaped := [name for name, value in wanted.items() if found[name].shape != value.shape]:
        return [f"{name} has the shape {found[name].shape} instead of {wanted[name].shape}" for name in reshaped]
    # A gradient that cancels, such as a bias's before a norm, is rounded on the scale of the others.
    typical = _size(*expected.updates.values()) / math.sqrt(sum(each.size for each in expected.updates.values()))
    distances, allowed, noise = {}, {}, dict.fromkeys(wanted, 0.0)
    for name, value in wanted.items():
        scale = max(_size(value), typical * math.sqrt(value.size) * (name in expected.updates))
        distances[name] = _size(found[name] - value)
        allowed[name] = (tolerance * scale + expected.last_digits.get(name, 0)) * (value.dtype.kind == "f")

    def unexplained():
        return [name for name in wanted if not distances[name] <= allowed[name] + _SPREAD * noise[name]]

    for _ in range(_SAMPLES):
        if not unexplained():
            break
        for name, value in rerun(move).values.items():
            if value.dtype.kind == "f" and np.isfinite(value).all():
                noise[name] = max(noise[name], _size(value - wanted[name]))
    if precision.startswith("mixed") and unexplained():
        better = in_float32().values
        distances = {name: min(own, _size(found[name] - better[name])) for name, own in distances.items()}
    return [
        f"{name} differs by {distances[name]:.1e} in {_size(wanted[name]):.1e}, "
        f"where rounding explains {allowed[name] + _SPREAD * noise[name]:.1e}"
        for name in unexplained()
    ]
