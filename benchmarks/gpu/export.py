"""A training step as StableHLO, traced as it is on a GPU."""

import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.with_jax.steps import Argument, Step
from zoo.backend import devices, keras_private
from zoo.memory.trace import trace_step


def exported(build: Callable[[], keras.Model], batch_size: int, **spec: Any) -> Step:
    """One forward and backward pass of the model that `build` makes: the step that `zoo.profile` measures."""
    with devices.tracing_for_gpu():
        keras.utils.set_random_seed(0)
        model = build()
        step = trace_step(model, batch_size, xla=True, **spec)
    batch = step.batch()
    function = tf.function(lambda *batch: step.function(*batch), jit_compile=True, autograph=False)
    module = function.experimental_get_compiler_ir(*batch)(stage="stablehlo")
    # Results are copied by an operation that StableHLO lacks. A conversion to the same type is a copy too.
    module = re.sub(r'("?)mhlo\.copy', r"\1stablehlo.convert", module)
    weights = {id(keras_private.stored_value(each).handle): index for index, each in enumerate(model.variables)}
    variables = {id(each.handle): each for each in step.variables}
    captured = [id(handle) for handle in function.get_concrete_function(*batch).captured_inputs]
    values = [(len(weights) + 1 + index, x) for index, x in enumerate(batch)]
    values += [(weights.get(handle, len(weights)), variables[handle]) for handle in captured if handle in variables]
    return Step(module, [_argument(seed, x.numpy()) for seed, x in values], len(step.function.outputs))


def _argument(seed: int, value: np.ndarray) -> Argument:
    return Argument(seed, list(value.shape), value.dtype.name, float(value.mean()), float(value.std()))
