"""References that need PyTorch, which is no dependency and so may live in another environment."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def run(script: str, *arguments: object) -> str:
    """What a script of this folder prints, in the Python that TORCH_PYTHON names or else in this one."""
    return subprocess.check_output(_command(script, *arguments), text=True).strip()


@contextlib.contextmanager
def talking_to(script: str, *arguments: object) -> Iterator[tuple[Any, Callable[[str], Any]]]:
    """Likewise for one that answers lines with lines of JSON: its first line, and a way to ask for more."""
    pipe = subprocess.PIPE
    # Like TensorFlow's allocator, malloc is to keep freed pages. Faulting them in again would count against PyTorch.
    keeping = {**os.environ, "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
    with subprocess.Popen(_command(script, *arguments), stdin=pipe, stdout=pipe, text=True, env=keeping) as process:

        def answer() -> Any:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{script} ended. Install the `peers` extra, or name its Python in TORCH_PYTHON.")
            return json.loads(line)

        def ask(line: str) -> Any:
            print(line, file=process.stdin, flush=True)
            return answer()

        yield answer(), ask


def _command(script: str, *arguments: object) -> list[str]:
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    return list(map(str, [python, "-P", Path(__file__).with_name(script), *arguments]))
