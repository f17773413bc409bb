"""The variables that the commands set for Keras and its backend, which read them once, as they start."""

import importlib.util
import os
import sys

from training.errors import UserError


def prepare() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    if "TF_CPU_BFC_MEM_LIMIT_IN_MB" in os.environ:
        expect_a_cap()


def use_backend(name: str, purpose: str) -> None:
    """Whatever keras.json says."""
    if "keras" in sys.modules and sys.modules["keras"].backend.backend() != name:
        raise UserError(f"{purpose} needs Keras's {name} backend. Set KERAS_BACKEND={name} before importing keras.")
    if importlib.util.find_spec(name) is None:
        raise UserError(f"{purpose} needs {name}, which is not installed. See docs/installing.md.")
    os.environ["KERAS_BACKEND"] = name


def meter() -> None:
    """Without this a CPU reports no peaks."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"


def expect_a_cap() -> None:
    """oneDNN's kernels crash the process when the allocator refuses them. The others raise an error."""
    if "tensorflow" not in sys.modules:  # later it would affect only child processes, whose kernels would then differ
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
