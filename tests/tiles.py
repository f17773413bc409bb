"""Telling whether a traced step holds an attention matrix or logits, and comparing steps by value."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from zoo.backend import row_sizes, state, widening

LENGTH, VOCABULARY = 37, 41  # primes, which no other axis and no tile's size can be


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(row_sizes, "ATTENTION_ROWS", 6)
    monkeypatch.setattr(row_sizes, "LEAST_VOCABULARY", VOCABULARY)
    monkeypatch.setattr(row_sizes, "LOGITS_IN_TILE", 10 * VOCABULARY)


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
    """The tensors that have the length twice among their sizes, on the inputs that `traced` was given."""
    suspects = [y for y in computed(function) if sum(size in (None, LENGTH) for size in y.shape) > 1]
    suspects = [y for y in suspects if y.shape.rank > 2 or y.shape.is_fully_defined()]  # at open sizes, with a batch
    return [y for y, shape in zip(suspects, _shapes(function, suspects), strict=True) if shape.count(LENGTH) > 1]


def _shapes(function, tensors):
    """A graph cannot tell an open length from a width that it has lost track of, so we run it and look."""
    if all(y.shape.is_fully_defined() for y in tensors):
        return [y.shape.as_list() for y in tensors]
    graph, given = function.graph, [*tf.nest.flatten(function.example), *function.captured_inputs]

    def measure():
        inputs = {own.name: tf.identity(x) for own, x in zip(graph.inputs, given, strict=True)}
        found = tf.import_graph_def(graph.as_graph_def(), inputs, [y.name for y in tensors])
        return [tf.shape(y) for y in found]

    with state.Snapshot(function.variables), widening.unoptimized():
        return [shape.numpy().tolist() for shape in tf.function(measure, autograph=False)()]


def logits(function):
    is_rows = lambda size: size is None or size % LENGTH == 0 or size % (LENGTH - 1) == 0  # noqa: E731
    projected = (y for y in computed(function) if re.search("MatMul|Einsum", y.op.type) and y.shape[-1] == VOCABULARY)
    return [y for y in projected if any(map(is_rows, y.shape[:-1]))]


def traced(fn, *inputs, open_axes=0, xla=False):
    specs = keras.tree.map_structure(
        lambda x: tf.TensorSpec([*[None] * open_axes, *x.shape[open_axes:]][: x.ndim], x.dtype), inputs
    )
    function = tf.function(fn, jit_compile=xla).get_concrete_function(*specs)
    function.example = inputs
    return function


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
