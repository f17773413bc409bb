"""A training step of TensorFlow's as StableHLO, traced as it is on a GPU."""

import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from zoo.backend import devices
from zoo.memory.trace import trace_step


def exported(build: Callable[[], keras.Model], batch_size: int, **spec: Any) -> str:
    """One forward and backward pass of the model that `build` makes: the step that `zoo.profile` measures."""
    with devices.tracing_for_gpu():
        keras.utils.set_random_seed(0)
        model = build()
        step = trace_step(model, batch_size, xla=True, **spec)
    batch = step.batch()
    function = tf.function(lambda *batch: step.function(*batch), jit_compile=True, autograph=False)
    module = function.experimental_get_compiler_ir(*batch)(stage="stablehlo")
    # Results are copied by an operation that StableHLO lacks. A conversion to the same type is a copy too.
    return re.sub(r'("?)mhlo\.copy', r"\1stablehlo.convert", module)
