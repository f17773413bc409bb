"""Asking XLA's GPU compiler for its plans. It comes with JAX, which lives in an environment of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


def jax_python() -> Path:
    """The Python that JAX_PYTHON names, or else the one that `make jax` installs."""
    python = Path(os.environ.get("JAX_PYTHON") or Path(sys.prefix, "jax", "bin", "python"))
    if not python.exists():
        raise FileNotFoundError(f"{python} does not exist. Run `make jax`, or name a Python with JAX in JAX_PYTHON.")
    return python


def of_step(module: str, cards: Sequence[str] = ("H100",)) -> dict[str, Any]:
    """For a step that `export.py` has written as StableHLO."""
    command = [str(jax_python()), "-m", "benchmarks.gpu.compile", *cards]
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output(command, input=module, text=True, cwd=ROOT, env=environment))
