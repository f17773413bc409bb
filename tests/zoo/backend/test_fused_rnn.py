"""cuDNN's recurrent kernel runs on stretches. With no GPU it can be traced, and a plain recurrence run in its place."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import zoo
from tests.networks import normal
from zoo.backend.tf.replay import fused
from zoo.memory.trace import trace_step


@pytest.mark.parametrize(
    ("kind", "policy", "count"), [(layers.LSTM, True, 2), (layers.GRU, zoo.Budget("2.5MiB", 8), 1)]
)
def test_keras_calls_the_kernel_inside_loops_where_the_plan_says(kind, policy, count):
    with mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=True):
        middle = layers.Bidirectional(kind(8))
        plain = keras.Sequential([keras.Input((320,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), middle])
        plain.compile("sgd", "mse", jit_compile=False)
        model = zoo.checkpoint(plain, policy)
        before, after = (trace_step(each, None).function.graph.as_graph_def() for each in (plain, model))

    def kernels(nodes):
        return sorted(node.op for node in nodes if node.op.startswith("Cudnn"))

    assert str(model.plan).count("through time, 10 of 320 steps") == count
    assert kernels(before.node) == ["CudnnRNNBackpropV3"] * 2 + ["CudnnRNNV3"] * 2
    assert kernels(after.node).count("CudnnRNNBackpropV3") == 2 - count
    inside = kernels(node for function in after.library.function for node in function.node_def)
    assert inside == ["CudnnRNNBackpropV3"] * count + ["CudnnRNNV3"] * 2 * count


def recurrence(input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major):
    """It keeps the kernel's contract: no sequence is empty, and after its end the states stay and the results are 0."""
    order = (0, 1, 2) if time_major else (1, 0, 2)
    x, h, c = (tf.transpose(each, order) for each in (input, input_h, input_c if rnn_mode == "lstm" else input_h))
    tf.debugging.assert_equal((sequence_lengths > 0) & (sequence_lengths <= tf.shape(x)[0]), True)

    def step(state, given):
        goes_on = (given[0] < sequence_lengths)[:, None]
        c = 0.5 * state[1 + (rnn_mode == "lstm")] + given[1] * params
        h = tf.tanh(c + state[1] * params)
        return tf.where(goes_on, h, 0.0), tf.where(goes_on, h, state[1]), tf.where(goes_on, c, state[2])

    y, h, c = tf.scan(step, (tf.range(tf.shape(x)[0]), x), (h[0], h[0], c[0]))
    return [tf.transpose(each, order) for each in (y, h[-1:], c[-1:])]


@pytest.mark.parametrize(("mode", "time_major"), [("lstm", False), ("gru", True)])
def test_stretches_give_what_one_call_gives(mode, time_major):
    shapes = [(11, 3, 2), (1, 3, 2), (1, 3, 2)] if time_major else [(3, 11, 2), (3, 1, 2), (3, 1, 2)]
    tensors = [tf.constant(normal(*shape, seed=seed)) for seed, shape in enumerate([*shapes, (2,)])]

    @tf.function(autograph=False)
    def results(in_stretches):
        options = dict(zip(("input", "input_h", "input_c", "params"), map(tf.identity, tensors), strict=True))
        with tf.GradientTape() as tape:
            tape.watch(sources := list(options.values()))
            options |= {"sequence_lengths": tf.constant([11, 2, 8]), "rnn_mode": mode, "time_major": time_major}
            found = fused._Stretches(recurrence, options, 4).run() if in_stretches else recurrence(**options)
            loss = sum(tf.reduce_sum(tf.sin(y + at)) for at, y in enumerate(found[: 2 + (mode == "lstm")]))
        return loss, *found[:2], *tape.gradient(loss, sources, unconnected_gradients="zero")

    for actual, expected in zip(results(True), results(False), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
