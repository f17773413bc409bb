"""Pieces of a model that can be wired more than once, in any way of writing one, and that describe themselves."""

import dataclasses
from collections.abc import Callable

import keras
from keras import ops


@dataclasses.dataclass(frozen=True)
class Part:
    text: str
    call: Callable  # of the activation and the model's second input
    layers: tuple = ()  # that it calls
    end: str | None = None  # the name of the layer that makes its result
    reads_side: bool = False

    def __repr__(self):
        return self.text


SAME = Part("x", lambda x, side: x)
SIDE = Part("side", lambda x, side: side, reads_side=True)


def of_layer(made, text, **options):
    return Part(f"{made.name}={text}", lambda x, side: made(x, **options), (made,), made.name)


def layer(kind, *args, **kwargs):
    """An argument that is a `Part` stands for its one layer, or for its function if it has no layer."""

    def value(argument):
        if not isinstance(argument, Part):
            return argument
        return argument.layers[0] if argument.layers else lambda x: argument.call(x, None)

    made = kind(*map(value, args), **{name: value(each) for name, each in kwargs.items()})
    words = [*map(repr, args), *(f"{name}={each!r}" for name, each in kwargs.items())]
    return of_layer(made, f"{kind.__name__}({', '.join(words)})")


def op(text, function):
    """Bare operations, which in a Functional model become nodes of its graph."""
    return Part(text, lambda x, side: function(x))


def _joined(text, call, parts):
    layers = tuple(each for part in parts for each in part.layers)
    return Part(text, call, layers, parts[-1].end, any(part.reads_side for part in parts))


def chain(*parts):
    def call(x, side):
        for part in parts:
            x = part.call(x, side)
        return x

    return _joined(" > ".join(map(repr, parts)), call, parts)


def fork(merge, *branches):
    def call(x, side):
        return merge.call([branch.call(x, side) for branch in branches], side)

    return _joined(f"[{' | '.join(map(repr, branches))}] > {merge}", call, [*branches, merge])


class Custom(keras.Layer):
    """A user's layer: `function(layer, x, mask)`, with weights of these shapes. It keeps its first input's shape."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function, self.supports_masking = function, True
        self.seeds = keras.random.SeedGenerator()
        for name, shape in shapes.items():
            setattr(self, name, self.add_weight(shape=shape, initializer="glorot_uniform", name=name))

    def call(self, x, mask=None):
        return self.function(self, x, mask)

    def compute_output_shape(self, shape):
        return shape[0] if isinstance(shape, list) else shape

    def compute_mask(self, x, mask):
        return mask[0] if isinstance(mask, list) else mask


class Choosing(Custom):
    """A layer whose choices cannot be compared between two runs, because they are random or tip with rounding.

    `audit` compares them within one run. Its weight's gradient is the choices as the backward pass sees them, less
    those that the forward pass stored. So that weight stays exactly zero unless a choice is made again, differently.
    """

    def __init__(self, function, **shapes):
        super().__init__(function, **shapes)
        options = {"shape": (), "initializer": "zeros", "autocast": False}
        self.probe = self.add_weight(name="audit", **options)
        self.stored = self.add_weight(name="audit_stored", trainable=False, **options)

    def audit(self, choices):
        flat = ops.reshape(ops.cast(choices, self.variable_dtype), [-1])
        checksum = ops.sum(flat * (ops.mod(ops.cumsum(ops.ones_like(flat)), 7) + 1))  # of whole numbers, so exact
        self.stored.assign(_from_host(checksum))
        self.add_loss(self.probe * checksum - self.probe * ops.convert_to_tensor(self.stored))
        self.stored.assign(0.0)
        return choices


def _from_host(x):
    """On JAX a variable only hands a tensor on, which a replay could make again. It cannot call the host again."""
    if keras.backend.backend() != "jax":
        return x
    import jax

    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), ops.stop_gradient(x))


def custom(text, function, kind=Custom, **shapes):
    return of_layer(kind(function, **shapes), f"<{text}>")


class Holder(keras.Layer):
    """Blocks held inside one layer."""

    def __init__(self, part):
        super().__init__()
        self.run, self.held, self.supports_masking = part.call, list(dict.fromkeys(part.layers)), True

    def call(self, x, side=None):
        return self.run(x, side)
