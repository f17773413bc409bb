"""Blocks for images and volumes. They keep the number of channels, and may change the sides."""

from keras import layers, ops

from tests.differential import blocks
from tests.differential.parts import SAME, chain, fork, layer, op


def sized(d, name):
    """The class of that name for the draw's number of axes."""
    return getattr(layers, name.format(f"{d.rank - 2}D"))


def convolution(d, strides=1, padding="same"):
    size = d.pick(1, 2, 3, 3, tuple(d.pick(1, 2, 3, 4) for _ in d.sides))
    options = {"strides": strides, "padding": padding, "activation": blocks.activation(d)}
    kind = d.pick("Conv{}", "Conv{}", "Conv{}", *["SeparableConv{}", "DepthwiseConv{}"] * (d.rank < 5))
    if kind == "Conv{}" and strides == 1 and d.rank < 5 and d.chance(0.2):
        size, options["dilation_rate"] = d.pick(2, 3), 2
    return layer(sized(d, kind), *[d.width] * (kind != "DepthwiseConv{}"), size, **options)


def pooling(d, strides=1, padding="same"):
    # TensorFlow pools volumes in 32 bits at most, and averages them in no other type.
    if d.rank == 5 and d.precision != "float32":
        return convolution(d, strides, padding)
    kind = sized(d, d.pick("MaxPooling{}", "MaxPooling{}", "AveragePooling{}"))
    return layer(kind, d.pick(2, 3), strides, padding)


def convolved(d):
    inner = chain(convolution(d), *d.some([blocks.norm(d), blocks.pointwise(d), pooling(d)], 1, 2))
    return blocks.merged(d, SAME, inner) if d.chance(0.4) else inner


def two_branches(d):
    return blocks.two_branches(d, d.pick(convolution, pooling))


def _upsampling(d):
    smooth = ["bilinear"] * (d.rank == 4 and d.precision != "float64")  # TensorFlow interpolates in 32 bits
    if d.chance(0.5):
        return layer(sized(d, "Conv{}Transpose"), d.width, d.pick(2, 3), 2, "same", activation=blocks.activation(d))
    return layer(sized(d, "UpSampling{}"), 2, **{"interpolation": d.pick("nearest", *smooth)} if smooth else {})


def smaller(d):
    if d.shortest < 8:
        return convolved(d)
    strides, padding = d.pick((2, "same"), (2, "valid"), (1, "valid"), (3, "same"))
    d.shortest, d.is_even = (d.shortest - 4 * (padding == "valid")) // strides, False
    return chain(d.pick(convolution, pooling)(d, strides, padding), d.pick(blocks.norm, blocks.pointwise)(d))


def larger(d):
    if d.shortest > 12 or d.rank == 5:
        return smaller(d)
    d.shortest *= 2
    return chain(_upsampling(d), blocks.pointwise(d))


def down_and_up(d):
    if not d.is_even:
        return two_branches(d)
    return blocks.merged(d, SAME, chain(d.pick(convolution, pooling)(d, 2), blocks.norm(d), _upsampling(d)))


def borders(d):
    if d.shortest < 6:
        return convolved(d)
    widths, mode = tuple((d.pick(0, 1, 2), d.pick(0, 1)) for _ in d.sides), d.pick("constant", "reflect", "symmetric")
    d.shortest, d.is_even = d.shortest - 3, False
    border = d.pick(
        lambda: layer(sized(d, "ZeroPadding{}"), widths),
        lambda: layer(sized(d, "Cropping{}"), widths),
        lambda: op(f"pad({widths}, {mode!r})", lambda x: ops.pad(x, ((0, 0), *widths, (0, 0)), mode)),
    )()
    return chain(border, convolution(d))


def squeeze_and_excite(d):
    pool = layer(sized(d, d.pick("GlobalAveragePooling{}", "GlobalMaxPooling{}")), keepdims=True)
    return fork(layer(layers.Multiply), SAME, chain(pool, layer(layers.Dense, d.width, "sigmoid")))


BLOCKS = {convolved: 8, two_branches: 5, smaller: 5, larger: 2, down_and_up: 3, borders: 3, squeeze_and_excite: 1}
