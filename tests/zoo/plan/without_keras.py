"""A plugin under which `zoo.plan` is imported without the rest of `zoo`, and Keras and its backends not at all."""

import sys
import types
from pathlib import Path


def pytest_configure():
    sys.modules.update(dict.fromkeys(["keras", "tensorflow", "jax"]))
    sys.modules["zoo"] = types.ModuleType("zoo")
    sys.modules["zoo"].__path__ = [str(Path(__file__).parents[3] / "zoo")]
