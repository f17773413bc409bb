"""Blocks for sequences that are one long loop: recurrent layers of every kind, and loops written by hand."""

import keras
from keras import layers, ops

from tests.backends import ON_JAX, tf
from tests.differential import sequences
from tests.differential.parts import Part, custom, layer

_STEPS = 19


class _Cell(keras.Layer):
    """A user's, with two states of different sizes."""

    def __init__(self, width):
        super().__init__()
        self.state_size, self.output_size = [width, 3], width
        self.mix, self.gate = layers.Dense(width, "gelu"), layers.Dense(3, "sigmoid")
        self.norm = layers.LayerNormalization()

    def build(self, shape):
        self.mix.build((None, shape[-1] + sum(self.state_size)))
        for each in (self.gate, self.norm):
            each.build((None, self.output_size))

    def call(self, x, states):
        y = 0.5 * states[0] + 0.3 * self.norm(self.mix(ops.concatenate([x, *states], -1)))
        return y, [y, states[1] * self.gate(y) + 0.1]


def any_cell(d):
    cells = {
        "a user's cell": lambda: _Cell(d.width),
        "stacked cells": lambda: layers.StackedRNNCells([layers.GRUCell(3, dropout=0.2), layers.LSTMCell(d.width)]),
    }
    name = d.pick(*cells)
    return layer(layers.RNN, Part(name, None, (cells[name](),)), return_sequences=True, go_backwards=d.chance(0.3))


def _calling(part, text, function):
    """A user's layer around a recurrent one."""
    made = custom(f"{part}, {text}", function)
    [made.layers[0].inner] = part.layers
    return made


def last_step(d):
    kind, options = d.pick(layers.GRU, layers.LSTM), d.pick({}, {"go_backwards": True}, {"recurrent_dropout": 0.2})

    def call(self, x, mask):
        first = [ops.tanh(x[:, 0])] * len(keras.tree.flatten(self.inner.state_size))
        y, *states = self.inner(x, initial_state=first, mask=mask)
        return x * y[:, None] + states[-1][:, None]

    return _calling(layer(kind, d.width, return_state=True, **options), "from and to states", call)


def conv_lstm(d):
    part = layer(layers.ConvLSTM1D, 2, 3, padding="same", return_sequences=True, go_backwards=d.chance(0.3))
    return _calling(part, "along the channels", lambda self, x, mask: ops.sum(self.inner(x[..., None]), -1))


def written(d):
    is_reversed, width = d.chance(0.3), d.width
    has_dropout = d.chance(0.4) and not ON_JAX  # where a loop cannot change a variable
    is_bounded = d.xla and not ON_JAX  # there, only a loop with `maximum_iterations` has a gradient

    def step(self, state, x):
        hidden = ops.tanh(ops.einsum("...i,ij->...j", state + x, self.first))  # `matmul` can fail under XLA here
        moved = ops.sin(ops.einsum("...i,ij->...j", hidden, self.second))
        return 0.8 * state + 0.2 * (keras.random.dropout(moved, 0.2, seed=self.seeds) if has_dropout else moved)

    def scan(self, x, mask):
        rows = ops.swapaxes(x, 0, 1)
        if is_bounded or (d.is_open and not ON_JAX):
            return ops.swapaxes(
                tf.scan(lambda state, row: step(self, state, row), rows, rows[0], reverse=is_reversed), 0, 1
            )
        _, states = ops.scan(lambda state, row: (step(self, state, row),) * 2, rows[0], rows, reverse=is_reversed)
        return ops.swapaxes(states, 0, 1)

    def counted(self, x, mask):
        def body(index, state):
            return step(self, state, x * ops.cast(index, x.dtype) / _STEPS)

        if is_bounded:
            return ops.while_loop(lambda at, _: at < 99, lambda at, y: (at + 1, body(at, y)), (0, x), _STEPS)[1]
        return ops.fori_loop(0, _STEPS, body, x)

    def stopping(self, x, mask):
        def body(time, state):
            return time + 0.07, step(self, state, x)

        return ops.while_loop(lambda time, _: time < 1, body, (ops.zeros((), "float32"), x), 2 * _STEPS)[1]

    way = d.pick(scan, counted, *[stopping] * (not ON_JAX))  # JAX has no gradient for the last
    text = f"{way.__name__}, reversed: {is_reversed}, dropout: {has_dropout}"
    return custom(text, way, first=(width, 3 * width), second=(3 * width, width))


BLOCKS = {sequences.recurrent: 4, any_cell: 2, last_step: 2, conv_lstm: 1, written: 4}
