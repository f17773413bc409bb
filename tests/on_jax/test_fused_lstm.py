"""cuDNN's LSTM runs on stretches. With no GPU, JAX's own reference takes the place of its two kernels."""

import functools
from unittest import mock

import jax
import keras
import numpy as np
import pytest
from jax.experimental import rnn
from jax.interpreters import mlir
from keras import layers

import zoo
from tests.networks import assert_same, normal

STEPS, WIDTH = 23, 4


@pytest.fixture(name="steps_in_calls")
def kernels_on_a_cpu():
    """Gives the number of steps in each call of the kernel that is compiled."""
    seen = []

    def reference(x, h, c, weights, lengths, cudnn_allow_tf32, dropout, **sizes):
        return rnn.lstm_ref(x, h, c, *rnn.unpack_lstm_weights(weights, **sizes), lengths, dropout=dropout, **sizes)

    def forward(x, *others, **options):
        seen.append(x.shape[1])
        return *reference(x, *others, **options), np.zeros(1, "float32")

    def backward(dy, dh, dc, x, h, c, weights, y, reserved, lengths, **options):
        return jax.vjp(functools.partial(reference, lengths=lengths, **options), x, h, c, weights)[1]((dy, dh, dc))

    for primitive, rule in {rnn.rnn_fwd_p: forward, rnn.rnn_bwd_p: backward}.items():
        mlir.register_lowering(primitive, mlir.lower_fun(rule), platform="cpu")
    with mock.patch.object(rnn, "gpu_rnn", **{"compute_rnn_workspace_reserve_space_sizes.return_value": (1, 1)}):
        yield seen


class BothWays(keras.Layer):
    """As Keras's `Bidirectional` calls the kernel on a GPU, and with sequences that end early."""

    def __init__(self):
        super().__init__()
        self.packed = self.add_weight(shape=[rnn.get_num_params_in_lstm(WIDTH, 8, 1, True)], initializer="uniform")

    def call(self, x):
        state, lengths = keras.ops.ones((2, len(x), 8)), keras.ops.arange(len(x), dtype="int32") * 10 % STEPS + 3
        y, h, c = rnn.lstm(x, state, state * x[0, 0, 0], 9 * self.packed.value, lengths, WIDTH, 8, 1, 0.0, True)
        return y + keras.ops.concatenate([h[0] * c[1], h[1] * c[0]], -1)[:, None]

    def compute_output_shape(self, shape):
        return *shape[:2], 16


def test_it_gives_the_same_from_a_few_steps_at_a_time(steps_in_calls):
    plain = keras.Sequential([keras.Input((STEPS, WIDTH)), layers.Dense(WIDTH), BothWays()])
    model = zoo.checkpoint(plain)
    assert "through time, 2 of 23 steps" in str(model.plan)
    assert_same(model, normal(3, STEPS, WIDTH), reference=plain)
    assert set(steps_in_calls) == {1, 2, STEPS}
