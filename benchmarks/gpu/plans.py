"""Asking XLA's GPU compiler for its plans. It comes with JAX, which lives in an environment of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.with_jax.steps import Step

ROOT = Path(__file__).parents[2]
CARDS = ("H100", "T4")


def jax_python() -> Path:
    """The Python that JAX_PYTHON names, or else the one that `make jax` installs."""
    python = Path(os.environ.get("JAX_PYTHON") or Path(sys.prefix, "jax", "bin", "python"))
    if not python.exists():
        raise FileNotFoundError(f"{python} does not exist. Run `make jax`, or name a Python with JAX in JAX_PYTHON.")
    return python


def of_step(step: Step, cards: Sequence[str] = CARDS) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        step.write(Path(folder, "step"))
        return _asked(Path(folder, "step"), "--cards", *cards)


def of_jax(name: str, shape: Sequence[int], cards: Sequence[str] = CARDS) -> dict[str, Any]:
    """For a network of JAX's, under `jax.checkpoint`."""
    return _asked(name, "--shape", *shape, "--cards", *cards)


def _asked(*words: object) -> dict[str, Any]:
    command = [jax_python(), "-m", "benchmarks.with_jax.plan", *words]
    return json.loads(subprocess.check_output(list(map(str, command)), cwd=ROOT))
