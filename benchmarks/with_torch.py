"""References that need PyTorch, which is no dependency and so may live in another environment."""

import os
import subprocess
import sys
from pathlib import Path


def run(script: str, *arguments: object) -> str:
    """What a script of this folder prints, in the Python that TORCH_PYTHON names or else in this one."""
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    command = [python, "-P", Path(__file__).with_name(script), *arguments]
    return subprocess.check_output(list(map(str, command)), text=True).strip()
