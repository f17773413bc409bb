"""Telling whether a traced step holds an attention matrix or logits, and comparing steps by value."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from zoo.backend import tiler

LENGTH, VOCABULARY = 37, 41  # primes, which no other axis and no tile's size can be


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiler, "ATTENTION_ROWS", 6)
    monkeypatch.setattr(tiler, "LEAST_VOCABULARY", VOCABULARY)
    monkeypatch.setattr(tiler, "LOGITS_IN_TILE", 10 * VOCABULARY)


def computed(function):
    """The tensors that a concrete function's forward passes and replays compute, outside loops."""
    graph = function.graph
    stack = [*(y.op for y in graph.outputs), *graph.control_outputs]
    live = set(stack)
    while stack:
        op = stack.pop()
        new = {*(x.op for x in op.inputs), *op.control_inputs} - live
        live |= new
        stack += new
    forward = (op for op in live if not re.search("gradient_tape|^replay/[^/]*$", op.name))
    return [y for op in forward for y in op.outputs if y.shape.rank and y.dtype != tf.variant]


def attention_matrices(function):
    """With open sizes, a matrix has three of them: the batch and two lengths.

    The loss and the metrics have none, though their features look like one after a `tensordot` has hidden the width.
    """
    shapes = ((y, y.shape.as_list()) for y in computed(function) if not y.name.startswith(("compile_loss", "ArgMax")))
    return [y for y, shape in shapes if shape.count(LENGTH) > 1 or (shape.count(None) > 2 and None in shape[-1:])]


def logits(function):
    is_rows = lambda size: size is None or size % LENGTH == 0 or size % (LENGTH - 1) == 0  # noqa: E731
    projected = (y for y in computed(function) if re.search("MatMul|Einsum", y.op.type) and y.shape[-1] == VOCABULARY)
    return [y for y in projected if any(map(is_rows, y.shape[:-1]))]


def traced(fn, *inputs, open_axes=0, xla=False):
    specs = keras.tree.map_structure(
        lambda x: tf.TensorSpec([*[None] * open_axes, *x.shape[open_axes:]][: x.ndim], x.dtype), inputs
    )
    return tf.function(fn, jit_compile=xla).get_concrete_function(*specs)


def from_same_state(model, *calls):
    """Each call's result and the variables after it, as arrays. Every call starts from the present variables."""
    start, results = [variable.numpy() for variable in model.variables], []
    for call in calls:
        result = call()
        values = [tf.convert_to_tensor(x) for x in keras.tree.flatten([result, model.variables]) if x is not None]
        results.append([np.asarray(x, "float64") for x in values])
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
    return results


def assert_close(actual, expected, tolerance=2e-5):
    for own, plain in zip(actual, expected, strict=True):
        np.testing.assert_allclose(own, plain, rtol=0, atol=tolerance * max(np.abs(plain).max(initial=0), 1))
