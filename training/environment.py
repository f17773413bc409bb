"""The variables that the commands set for TensorFlow, which reads them once, as it starts."""

import os
import sys


def prepare() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    if "TF_CPU_BFC_MEM_LIMIT_IN_MB" in os.environ:
        expect_a_cap()


def meter() -> None:
    """Without this a CPU reports no peaks."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"


def expect_a_cap() -> None:
    """oneDNN's kernels crash the process when the allocator refuses them. The others raise an error."""
    if "tensorflow" not in sys.modules:  # later it would affect only child processes, whose kernels would then differ
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
