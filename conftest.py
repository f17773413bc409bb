"""The environment of every test, set before TensorFlow starts."""

import os

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # so that the CPU reports allocator peaks
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
