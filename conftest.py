"""The environment of every test, set before TensorFlow starts."""

import gc
import os

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # so that the CPU reports allocator peaks
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # otherwise the processor chooses the kernels, and so the peaks
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # the tests run in parallel, and idle threads spin


def pytest_runtest_setup() -> None:
    """TensorFlow keeps millions of objects. Unless they are set aside, each collection in a test takes a second."""
    gc.collect()
    gc.freeze()
