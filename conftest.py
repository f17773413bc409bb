"""The environment of every test, set before the backend starts."""

import gc
import os
import re
from pathlib import Path
from typing import Any

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # so that the CPU reports allocator peaks
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # otherwise the processor chooses the kernels, and so the peaks
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # the tests run in parallel, and idle threads spin
gc.set_threshold(100_000)  # tracing makes many objects that stay, and collecting every 700 of them takes a tenth longer
if os.environ.get("KERAS_BACKEND") == "jax":
    # The models are tiny, so nearly all the time would go into optimising machine code.
    _QUICK = (
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        " --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
    )
    os.environ.setdefault("XLA_FLAGS", f"{_QUICK} --xla_force_host_platform_device_count=4")
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Some files are for one backend alone: those in JAX's folders, and those that import TensorFlow in some way."""
    if os.environ.get("KERAS_BACKEND") != "jax":
        return collection_path.name in ("on_jax", "on_jax.py", "jax") or None
    imports = r"(?m)^(import tensorflow|from (tests\.(tiles|habits)|zoo\.backend\.tf)\b)"
    return (collection_path.suffix == ".py" and bool(re.search(imports, collection_path.read_text("utf-8")))) or None


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """JAX runs every step under XLA, so a test's cases for other modes would only repeat that one."""
    if os.environ.get("KERAS_BACKEND") == "jax":
        cases = ((item, item.callspec.params if hasattr(item, "callspec") else {}) for item in items)
        items[:] = [item for item, case in cases if case.get("mode", "xla") == "xla" and case.get("xla", True)]


def pytest_runtest_setup() -> None:
    """TensorFlow keeps millions of objects. Unless they are set aside, each collection in a test takes a second."""
    gc.collect()
    gc.freeze()
