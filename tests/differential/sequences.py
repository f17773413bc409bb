"""Blocks for sequences, which keep their shape: attention, stock and written by hand, and recurrent layers."""

import dataclasses

import keras
from keras import layers, ops

from tests.backends import ON_JAX
from tests.differential import blocks, images
from tests.differential.parts import SAME, SIDE, chain, custom, fork, layer

_HEADS, _REACH, _LARGE = 2, 3, 1e4  # the last fits float16


@dataclasses.dataclass
class _Scores:
    """What code that changes the scores, of shape (batch, heads, rows, columns), has at hand."""

    layer: keras.Layer
    x: object
    mask: object

    @property
    def at(self):
        return ops.arange(ops.shape(self.x)[1], dtype="int32")

    @property
    def distance(self):
        return self.at[:, None] - self.at[None, :]

    def ones(self):
        return ops.ones((ops.shape(self.x)[1],) * 2, self.x.dtype)

    def pairs(self, kernel):
        return ops.einsum("bid,bjd->bij", ops.matmul(self.x, kernel), self.x)[:, None] / self.x.shape[-1]

    def kept(self):
        return self.x[..., 0] > -1 if self.mask is None else self.mask


# Each has the rows and the columns as its last two axes, or a 1 in place of either.
_MASKS = {
    "causal by tril": lambda s: ops.cast(ops.tril(s.ones()), "bool"),
    "causal by cumsum": lambda s: ops.cumsum(s.ones(), 0) >= ops.cumsum(s.ones(), 1),
    "causal by positions": lambda s: s.distance >= 0,
    "window": lambda s: ops.abs(s.distance) <= _REACH,
    "blocks": lambda s: ops.equal(s.at[:, None] // _REACH, s.at[None, :] // _REACH),
    "not itself": lambda s: ops.one_hot(s.at, ops.shape(s.x)[1]) < 0.5,
    "padded keys": lambda s: s.kept()[:, None, None, :],
    "padded pairs": lambda s: ops.logical_and(s.kept()[:, None, :, None], s.kept()[:, None, None, :]),
}
_BIASES = {
    "distance": lambda s: -0.2 * ops.cast(ops.abs(s.distance), s.x.dtype),
    "relative table": lambda s: ops.take(s.layer.table, ops.clip(s.distance, -_REACH, _REACH) + _REACH, axis=0),
    "next position": lambda s: ops.one_hot(s.at + 1, ops.shape(s.x)[1], dtype=s.x.dtype),
    "second product": lambda s: s.pairs(s.layer.other),
    "teacher": lambda s: ops.stop_gradient(s.pairs(s.layer.other)),
    "of each key": lambda s: ops.matmul(s.x, s.layer.other)[:, None, None, :, 0],
    "of each query": lambda s: ops.matmul(s.x, s.layer.other)[:, None, :, :1],
}
_VIEWS = {
    "transposed": lambda m: ops.swapaxes(m, -1, -2),
    "first row": lambda m: m[..., :1, :],
    "last row": lambda m: m[..., -1:, :],
    "first column": lambda m: m[..., :1],
    "last column": lambda m: m[..., -1:],
    "mean row": lambda m: ops.mean(m, -2, keepdims=True),
    "reversed": lambda m: m[..., ::-1, :],
}
_ON_SCORES = {
    "capped": lambda s, m: 3 * ops.tanh(m / 3),
    "less the maximum": lambda s, m: m - ops.max(m, -1, keepdims=True),
    "less the stopped maximum": lambda s, m: m - ops.stop_gradient(ops.max(m, -1, keepdims=True)),
    "temperature of each head": lambda s, m: m * (1 + s.layer.table[:_HEADS, None, None]),
    "talking heads": lambda s, m: ops.einsum("bhij,hg->bgij", m, s.layer.other[:_HEADS, :_HEADS]),
    "leaky": lambda s, m: ops.leaky_relu(m),
}
_ON_WEIGHTS = {
    "dropout": lambda s, m: keras.random.dropout(m, 0.25, seed=s.layer.seeds),
    "stopped": lambda s, m: ops.stop_gradient(m),
    "squared and normalised": lambda s, m: m * m / ops.sum(m * m, -1, keepdims=True),
    "normalised over the rows": lambda s, m: m / (ops.sum(m, -2, keepdims=True) + 0.1),
    "with a penalty": lambda s, m: s.layer.add_loss(ops.mean(ops.cast(m * m, s.layer.variable_dtype))) or m,
}


def _viewing(d):
    name = d.pick(*_VIEWS) if d.chance(0.5) else "whole"
    return name, _VIEWS.get(name, lambda m: m)


def _masking(d):
    name, (view_name, view) = d.pick(*_MASKS), _viewing(d)
    text, mask = f"{name} ({view_name})", lambda s: view(ops.cast(_MASKS[name](s), s.x.dtype))
    if d.chance(0.5):
        return f"where {text}", lambda s, m: ops.where(mask(s) > 0, m, ops.cast(-_LARGE, m.dtype))
    # A row that is masked whole keeps the differences of its scores, which a larger number would round away.
    return f"add {text}", lambda s, m: m - 12 * (1 - mask(s))


def _biasing(d):
    name, (view_name, view) = d.pick(*_BIASES, "the scores"), _viewing(d)
    how = d.pick("add", "add", "multiply", "maximum")

    def change(s, m):
        return getattr(ops, how)(m, view(_BIASES[name](s) if name in _BIASES else 0.5 * m))

    return f"{how} {name} ({view_name})", change


def written_attention(d):
    before = [d.pick(_masking, _biasing, _biasing, lambda d: d.pick(*_ON_SCORES.items()))(d) for _ in range(3)]
    before, after = d.some(before, 1, 3), d.some(_ON_WEIGHTS.items(), 0, 1)
    product, width = d.pick("einsum", "matmul", "matmul with the heads in the batch"), d.width

    def multiplied(a, b):
        if product != "matmul with the heads in the batch":
            return ops.einsum("bhij,bhjk->bhik", a, b) if product == "einsum" else ops.matmul(a, b)
        flat = ops.matmul(*(ops.reshape(each, (-1, *ops.shape(each)[2:])) for each in (a, b)))
        return ops.reshape(flat, (-1, _HEADS, *ops.shape(flat)[1:]))

    def attend(self, x, mask):
        s, split = _Scores(self, x, mask), (*ops.shape(x)[:2], _HEADS, width // _HEADS)
        q, k, v = (ops.transpose(ops.reshape(ops.matmul(x, w), split), (0, 2, 1, 3)) for w in (self.q, self.k, self.v))
        m = multiplied(q, ops.swapaxes(k, -1, -2)) * 0.6
        for _, change in [*before, ("softmax", lambda s, m: ops.softmax(m)), *after]:
            m = change(s, m)
        return x + ops.reshape(ops.transpose(multiplied(m, v), (0, 2, 1, 3)), ops.shape(x))

    text = ", ".join([f"attention by {product}", *(name for name, _ in before), "softmax", *dict(after)])
    return custom(text, attend, table=(2 * _REACH + 1,), **dict.fromkeys(("q", "k", "v", "other"), (width, width)))


def stock_attention(d, keys=SAME):
    dropout, is_causal = d.pick(0.0, 0.2), keys is SAME and d.chance(0.5)
    value_dim = 4 if ON_JAX else 2  # there, Keras's layer fails unless it equals the keys' size
    part = d.pick(
        lambda: layer(layers.MultiHeadAttention, _HEADS, 3, dropout=dropout),
        lambda: layer(layers.MultiHeadAttention, 1, 4, value_dim=value_dim, use_bias=False, dropout=dropout),
        lambda: layer(layers.GroupQueryAttention, 2, 2, d.pick(1, 2), dropout=dropout),
        lambda: layer(layers.Attention, use_scale=True, score_mode=d.pick("dot", "dot", "concat"), dropout=dropout),
    )()
    [made] = part.layers

    def call(xs, side):
        return made(*[xs] if isinstance(made, layers.Attention) else xs, use_causal_mask=is_causal)

    attention = dataclasses.replace(part, text=f"{part}{', causal' * is_causal}", call=call)
    return blocks.merged(d, SAME, fork(attention, SAME, keys))


def cross_attention(d):
    return stock_attention(d, chain(SIDE, blocks.dense(d)))


def recurrent(d):
    kind, both_ways = d.pick(layers.SimpleRNN, layers.GRU, layers.LSTM), d.chance(0.2)
    options = d.pick({}, {}, {"dropout": 0.2}, {"recurrent_dropout": 0.2}, {"go_backwards": not both_ways})
    part = layer(kind, d.width, return_sequences=True, **options)
    return layer(layers.Bidirectional, part, merge_mode=d.pick("sum", "mul")) if both_ways else part


def time_distributed(d):
    if d.is_open:  # where Keras's own gradient can fail
        return blocks.feed_forward(d)
    inner = d.pick(lambda: layer(layers.Dense, d.width, "gelu"), lambda: layer(layers.LayerNormalization))()
    return chain(layer(layers.TimeDistributed, inner), blocks.pointwise(d))


BLOCKS = {written_attention: 12, stock_attention: 5, recurrent: 2, time_distributed: 1, images.convolved: 2}
