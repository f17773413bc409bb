"""References that need PyTorch, which is no dependency and so may live in another environment."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import conversation


def run(script: str, *arguments: object) -> str:
    """What a script of this folder prints, in the Python that TORCH_PYTHON names or else in this one."""
    return subprocess.check_output(_command(script, *arguments), text=True).strip()


def talking_to(script: str, *arguments: object) -> contextlib.AbstractContextManager[tuple[Any, Callable[[str], Any]]]:
    """Likewise for one that answers lines with lines of JSON."""
    # Like TensorFlow's allocator, malloc is to keep freed pages. Faulting them in again would count against PyTorch.
    keeping = {**os.environ, "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
    advice = "Install the `peers` extra, or name its Python in TORCH_PYTHON."
    return conversation.talking_to(_command(script, *arguments), keeping, advice)


def _command(script: str, *arguments: object) -> list[str]:
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    return list(map(str, [python, "-m", f"{__package__}.{Path(script).stem}", *arguments]))
