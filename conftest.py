"""The environment of every test, set before the backend starts."""

import gc
import os
import re
from pathlib import Path

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # so that the CPU reports allocator peaks
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # otherwise the processor chooses the kernels, and so the peaks
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # the tests run in parallel, and idle threads spin
if os.environ.get("KERAS_BACKEND") == "jax":
    # The models are tiny, so nearly all the time would go into optimising machine code. XLA's own passes all run.
    _QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    os.environ.setdefault("XLA_FLAGS", f"{_QUICK} --xla_force_host_platform_device_count=4")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A file that imports the other backend, or a helper that does, is for that one alone."""
    is_on_jax = os.environ.get("KERAS_BACKEND") == "jax"
    other = (
        r"^(import tensorflow|from (tests\.(tiles|habits)|zoo\.backend\.tf)\b)" if is_on_jax else r"^(import|from) jax"
    )
    is_python = collection_path.suffix == ".py"
    return (is_python and bool(re.search(other, collection_path.read_text(encoding="utf-8"), re.MULTILINE))) or None


def pytest_runtest_setup() -> None:
    """TensorFlow keeps millions of objects. Unless they are set aside, each collection in a test takes a second."""
    gc.collect()
    gc.freeze()
