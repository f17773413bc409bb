"""Run a bundle's steps on this machine's device, and write their peaks, times and gradient errors as a page."""

import argparse
import functools
import importlib.metadata
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # which gives memory back, so that PyTorch has room

import jax
import numpy as np

from benchmarks.with_jax import compiler, peers
from benchmarks.with_jax.steps import TOOLS, Step

ROUNDS = 5
WRONG = 0.05  # the ceiling of `zoo.verify` in float32
Result = dict[str, Any]

_METHOD = f"""\
One forward and backward pass in float32. Keras's and the zoo's steps were traced by TensorFlow, and run by JAX.
Their peak, like JAX's own, is the buffers that the executable allocates, with the workspace of the kernels that XLA
chose. PyTorch runs eagerly, and its peak is its allocator's. A time is the median of {ROUNDS} steps, after a first one.

Gradients are compared with those of the same library's plain step, without TensorFloat-32. The figure is the relative
error, and counts as wrong above {WRONG}."""


def main(bundle: Path) -> None:
    subjects = json.loads((bundle / "subjects.json").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(prog=f"python {bundle.name}", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=subjects, default=list(subjects), help="these networks")
    parser.add_argument("--out", type=Path, default=Path("gpu-run"), help="a second run here does what is missing")
    parser.add_argument("--cpu", action="store_true", help="run even if JAX finds no GPU")
    given = parser.parse_args()
    device = jax.devices()[0]
    if device.platform == "cpu" and not given.cpu:
        sys.exit("error: JAX finds no GPU. Install it with CUDA's libraries, or give --cpu.")
    given.out.mkdir(parents=True, exist_ok=True)
    files = {name: given.out / f"{name}-{device.platform}.json" for name in subjects}
    for name in given.only:
        if not files[name].exists():
            print(f"Running {subjects[name]['title']} on {device.device_kind}.", file=sys.stderr)
            results = _with_xla(bundle, name, subjects[name]) | _with_torch(bundle, name, subjects[name]["shape"])
            files[name].write_text(json.dumps(results))
    done = {subjects[name]["title"]: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    page = _page(done, next(iter(subjects.values()))["versions"])
    (given.out / "gpu-run.md").write_text(page, encoding="utf-8")
    print(page)


def _with_xla(bundle: Path, name: str, subject: dict[str, Any]) -> dict[str, Result]:
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    steps: dict[str, Callable[[], Step]] = {
        tool: functools.partial(Step.read, bundle / name / f"{tool}.json.gz") for tool in subject["tools"]
    }
    for tool in ("jax", "jax-checkpoint"):
        steps[tool] = functools.partial(peers.step, name, subject["shape"], tool != "jax", platform)
    results, gradients = {}, {}
    for tool, make in steps.items():
        step = make()
        results[tool], own = _measured(step)
        if (plain := TOOLS[tool].plain) is None:
            gradients[tool] = own
        else:
            results[tool]["error"] = float(np.linalg.norm(own - gradients[plain]) / np.linalg.norm(gradients[plain]))
    return results


def _measured(step: Step) -> tuple[Result, np.ndarray]:
    """Its peak and its time; and its gradients as one vector."""
    arguments, device = [each.made_up() for each in step.arguments], jax.devices()[0]

    def run(executable: Any) -> tuple[float, list[Any]]:
        with jax.enable_x64():  # Keras's seeds have 64 bits
            given = jax.block_until_ready([jax.device_put(x.copy(), device) for x in arguments])  # a step uses some up
        start = time.perf_counter()
        results = jax.block_until_ready(executable.execute(given))
        return time.perf_counter() - start, results

    executable = compiler.compiled(step.module, device)
    seconds = [run(executable)[0] for _ in range(ROUNDS + 1)][1:]
    result = {"bytes": compiler.planned_bytes(executable), "seconds": statistics.median(seconds)}
    if device.platform != "cpu":
        executable = compiler.compiled(re.sub(r"\bDEFAULT\b", "HIGHEST", step.module), device)
    return result, np.concatenate([np.ravel(x) for x in run(executable)[1][: step.gradients]])


def _with_torch(bundle: Path, name: str, shape: list[int]) -> dict[str, Result]:
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    command = [sys.executable, "-P", bundle / "torch_peers.py", name, shape[0], shape[1], device]
    ways = {"torch": "plain", "torch-checkpoint": "checkpointed"}
    asked = "".join(f"{way}\n" for way in ways.values()) * ROUNDS
    first, *lines = subprocess.check_output(list(map(str, command)), input=asked, text=True).splitlines()
    found, seconds = json.loads(first), list(map(float, lines))
    results = {
        tool: {"bytes": found["peaks"][way], "seconds": statistics.median(seconds[index::2])}
        for index, (tool, way) in enumerate(ways.items())
    }
    results["torch-checkpoint"] |= {"error": found["errors"][0], "versions": found["versions"]}
    return results


def _page(done: dict[str, dict[str, Result]], exported_by: str) -> str:
    device = jax.devices()[0]
    lines = ["| Network | Tool | Peak, MiB | Step, ms | Gradients |", "| --- | --- | --- | --- | --- |"]
    for title, results in done.items():
        for tool, result in results.items():
            error = result.get("error")
            verdict = "" if error is None else f"{'right' if error <= WRONG else '**wrong**'} ({error:.1g})"
            cells = [title, TOOLS[tool].title, f"{result['bytes'] / 2**20:,.0f}", f"{1000 * result['seconds']:.1f}"]
            lines.append(f"| {' | '.join([*cells, verdict])} |")
    torch = ", ".join(
        dict.fromkeys(x for own in done.values() for x in own["torch-checkpoint"]["versions"].split(", "))
    )
    where = f"{device.platform.upper()} ({device.device_kind}), JAX {importlib.metadata.version('jax')}, {torch}"
    made = f"Made by the bundle of `python -m benchmarks.gpu.bundle`, exported by {exported_by}."
    parts = [f"# The exported steps, run on a {device.platform.upper()}", _METHOD, "\n".join(lines), made]
    return "\n\n".join([*parts, f"On: {where}.\n"])
