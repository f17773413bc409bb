"""Blocks for activations of any rank. Each takes a `Draw`, and gives a `Part` that keeps the shape of its input."""

from keras import layers, ops, regularizers

from tests.differential.parts import SAME, Choosing, chain, custom, fork, layer, op

_ACTIVATIONS = ["relu", "relu", "gelu", "tanh", "sigmoid", "silu", "elu", "selu", "softplus", "leaky_relu", "mish"]
_EXPERTS = 4


def _positions(d):
    """The axes between the batch and the channels. Vectors have none, and use the batch."""
    return tuple(range(1, d.rank - 1)) or (0,)


def _activation_layer(d):
    return d.pick(
        lambda: layer(layers.ReLU, max_value=d.pick(None, 1.5), negative_slope=d.pick(0.0, 0.1)),
        lambda: layer(layers.LeakyReLU),
        lambda: layer(layers.PReLU, shared_axes=list(range(1, d.rank - 1)) or None),
        lambda: layer(layers.ELU) if d.is_padded else layer(layers.Softmax, axis=d.pick(-1, 1)),
    )()


def activation(d):
    """A value for `activation=`, which may be a name, a function or a layer."""
    axis = d.pick(-1, *_positions(d))
    return d.weighted(
        {
            lambda: d.pick(*_ACTIVATIONS): 12,
            lambda: d.pick(None, "softmax", "log_softmax"): 3,
            lambda: _activation_layer(d): 2,
            lambda: _new_norm(d, d.pick(1, 2)): 2,
            lambda: op(f"centred along {axis}", lambda x: x - ops.mean(x, axis, keepdims=True)): 1,
        }
    )()


def pointwise(d):
    name = d.pick("sin", "tanh", "sigmoid", "silu", "gelu", "relu", "abs", "softsign")
    return d.pick(
        lambda: layer(layers.Activation, activation(d) or "tanh"),
        lambda: layer(layers.Activation, d.pick(*_ACTIVATIONS)),
        lambda: _activation_layer(d),
        lambda: op(name, getattr(ops, name)),
        lambda: op("0.7 * x + 0.1", lambda x: 0.7 * x + 0.1),
        lambda: layer(layers.Rescaling, 1.3, -0.2),
    )()


def _new_norm(d, groups):
    return d.weighted(
        {
            lambda: layer(layers.BatchNormalization, momentum=d.pick(0.5, 0.9), scale=d.chance(0.8)): 5,
            lambda: layer(layers.LayerNormalization): 2,
            lambda: layer(layers.GroupNormalization, groups): 2,
            lambda: layer(layers.RMSNormalization): 1,
            lambda: layer(layers.UnitNormalization, axis=d.pick(-1, 1)): 1,
        }
    )()


def norm(d):
    if not (d.norms and d.chance(0.5)):
        d.norms.append(_new_norm(d, d.pick(1, 2, 2 if d.rank == 2 else -1)))
        return d.norms[-1]
    return d.pick(*d.norms)


def dense(d, width=None):
    options = {"kernel_regularizer": "l2"} if d.chance(0.1) else {}
    return layer(layers.Dense, width or d.width, activation=activation(d), use_bias=d.chance(0.8), **options)


def merged(d, *branches):
    if d.chance(0.15):
        return chain(fork(layer(layers.Concatenate), *branches), layer(layers.Dense, d.width))
    if d.chance(0.15):
        return fork(op("+", lambda xs: xs[0] + xs[1]), *branches)
    kinds = [layers.Add] * 4 + [layers.Multiply, layers.Average, layers.Subtract, layers.Maximum, layers.Minimum]
    return fork(layer(d.pick(*kinds)), *branches)


def expansion(d):
    """Large activations that are cheap to make again, so that every mechanism has something to save.

    "speed" and a budget replay nothing unless that lowers the peak, which it does if there are two such stages.
    """
    stages, depth = (2, 3) if d.mechanism in ("speed", "budget") else (1, 1 if d.is_streamed else 2)
    parts = []
    for _ in range(stages):
        parts.append(layer(layers.Dense, 8 * d.width, use_bias=False))
        parts += [layer(layers.Activation, d.pick("tanh", "softsign")) for _ in range(depth)]
    return chain(*parts, layer(layers.Dense, d.width, use_bias=False))


def feed_forward(d):
    inner = chain(dense(d, 2 * d.width), pointwise(d), layer(layers.Dense, d.width))
    return merged(d, SAME, inner) if d.chance(0.5) else inner


def normalised(d):
    return chain(*d.some([norm(d), pointwise(d), dense(d)], 2, 3))


def two_branches(d, transform=dense):
    """Of different depths, either of which may be written first. They may end in one and the same norm."""
    ends = [_new_norm(d, 2)] * d.chance(0.5)
    branches = [chain(*d.some([transform(d), norm(d), pointwise(d)], 1 - len(ends), 2), *ends) for _ in range(2)]
    return merged(d, *branches)


def noise(d):
    kinds = [layers.Dropout] * 3 + [layers.GaussianDropout, layers.GaussianNoise, layers.AlphaDropout]
    spatial = [getattr(layers, f"SpatialDropout{d.rank - 2}D")] if d.rank > 2 else []
    return chain(dense(d), layer(d.pick(*kinds, *spatial), 0.25), pointwise(d))


def extreme(d):
    """Gradients that find a winner."""
    axis, name = d.pick(-1, _positions(d)), d.pick("max", "max", "min", "logsumexp", "std")
    winner = op(f"{name} along {axis}", lambda x: getattr(ops, name)(x, axis=axis, keepdims=True))
    merge = op(*d.pick(("-", lambda xs: xs[0] - xs[1]), ("gate", lambda xs: xs[0] * ops.sigmoid(xs[1]))))
    return chain(d.pick(dense, norm)(d), pointwise(d), fork(merge, SAME, winner))


def routing(d):
    """A mixture of experts, with the ways in which people choose among them."""

    def one_hot(self, indices):
        return ops.one_hot(self.audit(indices), _EXPERTS, dtype=self.compute_dtype)

    ways = {
        "argmax": lambda self, p: one_hot(self, ops.argmax(p, -1)),
        "argmin": lambda self, p: one_hot(self, ops.argmin(-p, -1)),
        "top_k": lambda self, p: ops.sum(one_hot(self, ops.top_k(p, 2)[1]), -2),
        "argsort": lambda self, p: ops.sum(one_hot(self, ops.argsort(p, -1)[..., 2:]), -2),
        "equal to the maximum": lambda self, p: ops.cast(self.audit(p >= ops.max(p, -1, keepdims=True)), p.dtype),
        "a threshold": lambda self, p: ops.cast(self.audit(p > 1 / _EXPERTS), p.dtype),
        "rounding": lambda self, p: self.audit(ops.stop_gradient(ops.round(2 * p))),
    }
    way, width = d.pick(*ways), d.width

    def route(self, x, mask):
        p = ops.softmax(ops.matmul(x, self.router))
        results = ops.tanh(ops.einsum("...i,eio->...eo", x, self.experts))
        return x + ops.sum(results * ops.expand_dims(p * ways[way](self, p), -1), -2)

    shapes = {"router": (width, _EXPERTS), "experts": (_EXPERTS, width, width)}
    return chain(d.pick(pointwise, norm)(d), custom(f"experts by {way}", route, Choosing, **shapes))


def stopped(d):
    """Some gradient is cut off, so that a layer may get none at all."""
    stop = op("stop_gradient", ops.stop_gradient)
    return merged(d, dense(d), d.pick(lambda: chain(dense(d), stop), lambda: chain(stop, dense(d)))())


def added_loss(d):
    def penalise(self, x, mask):
        self.add_loss(0.1 * ops.mean(ops.square(ops.cast(x, self.variable_dtype))))
        return x * self.gain

    if d.precision != d.floatx or d.chance(0.4):  # Keras cannot add an activity's 16-bit penalty to the loss
        return chain(pointwise(d), custom("add_loss", penalise, gain=(d.width,)))
    return d.pick(
        lambda: chain(dense(d), layer(layers.ActivityRegularization, l2=1e-3)),
        lambda: layer(layers.Dense, d.width, "tanh", activity_regularizer=regularizers.L2(1e-3)),
    )()


def mixing(d):
    """Operations that look pointwise by their shapes, and are not."""
    axis = d.pick(*_positions(d))
    text, function = d.pick(
        ("flip", lambda x: ops.flip(x, axis)),
        ("roll", lambda x: ops.roll(x, 2, axis)),
        ("cumsum", lambda x: 0.2 * ops.cumsum(x, axis)),
        ("softmax", lambda x: 4 * ops.softmax(x, axis)),
        ("less its mean", lambda x: x - ops.mean(x, axis, keepdims=True)),
    )
    bare = op(f"{text} along {axis}", function)
    return chain(layer(layers.Lambda, bare) if d.chance(0.5) else bare, dense(d))


BLOCKS = {feed_forward: 2, normalised: 2, two_branches: 2, noise: 2, extreme: 3, routing: 3}
BLOCKS |= {stopped: 1, added_loss: 1, mixing: 1}
