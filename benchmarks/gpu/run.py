"""One tool's step on this machine's device, as a line of JSON: `run.py NETWORK TOOL BATCH SIZE...`.

JAX cannot reset its allocator's peak, so each step has a process of its own.
"""

import json
import sys

import jax
import keras

import zoo
from benchmarks.gpu.subjects import ALL_SUBJECTS, POLICIES, STOCK
from zoo.memory import inputs_for

STEPS, VERIFIED_BATCH = 5, 2


def measured(name: str, tool: str, batch_size: int, shape: tuple[int, ...]) -> dict[str, object]:
    subject = ALL_SUBJECTS[name]
    keras.utils.set_random_seed(0)
    model = subject.model(tool, shape)
    report = zoo.profile(model, batch_size, input_shape=shape, steps=STEPS)
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    found: dict[str, object] = {"planned": report.peak_bytes, "peak": peak, "seconds": report.step_seconds}
    if tool != STOCK and POLICIES.get(tool) is not False:
        reference = None if tool in POLICIES else subject.model(STOCK, shape)
        verdict = zoo.verify(model, inputs_for(model, min(batch_size, VERIFIED_BATCH), shape), reference=reference)
        found |= {"ok": verdict.ok, "error": verdict.weight_gradients.error}
    return found


if __name__ == "__main__":
    size, *sides = map(int, sys.argv[3:])
    print(json.dumps(measured(sys.argv[1], sys.argv[2], size, tuple(sides))))
