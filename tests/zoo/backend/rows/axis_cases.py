"""Uses of each TensorFlow operation that has a rule in the table of axes. A case's name starts with the operation's."""

import functools
import inspect

import tensorflow as tf

from tests.differential.draw import VOCABULARY

BATCH, ROWS, COLUMNS = "batch", "rows", "columns"
LENGTHS = {BATCH: 3, ROWS: 11, COLUMNS: VOCABULARY}  # a tile has 3 rows


class Operands:
    """A matrix of logits with its axes in this order, and tensors that suit it."""

    def __init__(self, logits, given, order):
        self.given, self.order = given, order
        self.batch, self.rows, self.columns = map(order.index, (BATCH, ROWS, COLUMNS))
        self.lengths = [LENGTHS[name] for name in order]
        self.m = self.placed(logits)

    def placed(self, x):
        """From the order (batch, rows, columns)."""
        return tf.transpose(x, [(BATCH, ROWS, COLUMNS).index(name) for name in self.order])

    def product(self, hidden="hidden", kernel="other"):
        """A second matrix, which tiles find only by walking back from a result."""
        return self.placed(tf.matmul(self.given[hidden], self.given[kernel]))

    @functools.cached_property
    def second(self):
        """A second matrix, for which a tile must also number its rows."""
        return self.product() + 0.1 * _double(tf.cumsum(tf.fill(tf.shape(self.m), 1), self.rows))

    def size(self, axis):
        return tf.shape(self.m)[axis]

    def positions(self, axis):
        return tf.reshape(tf.range(self.size(axis)), [-1 if each == axis else 1 for each in range(3)])

    def index(self, axis, entry):
        return (*[slice(None)] * axis, entry)

    @functools.cached_property
    def of_rows(self):
        return self.placed(self.given["hidden"][:, :, :1])

    @functools.cached_property
    def of_columns(self):
        return self.placed(self.given["other"][None, :1])

    @functools.cached_property
    def positive(self):
        return tf.sigmoid(self.m) + 0.5

    @functools.cached_property
    def whole_numbers(self):
        return tf.cast(16 * self.positive, tf.int32)

    @property
    def pair(self):
        """The first example, which has two axes."""
        return self.m[self.index(self.batch, 0)]

    @property
    def pair_columns(self):
        return int(self.columns > self.rows)


def _raw(name, *inputs, **attributes):
    function = getattr(tf.raw_ops, name)
    return function(**dict(zip(inspect.signature(function).parameters, inputs, strict=False)), **attributes)


def _each(names, inputs):
    return {name: lambda o, name=name: _raw(name, *inputs(o)) for name in names.split()}


def _double(x):
    return tf.cast(x, tf.float64)


def _padded(o, axis):
    """A second matrix that is two longer along the axis."""
    given = o.given
    widths = [[0, 2 * (axis == each)] for each in (o.batch, o.rows, o.columns)]
    hidden, kernel = tf.pad(given["hidden"], [*widths[:2], [0, 0]]), tf.pad(given["other"], [[0, 0], widths[2]])
    return o.placed(tf.matmul(hidden + 0.3, kernel - 0.2))


def _slice(x, axis, start, size):
    return tf.slice(
        x, [start * (each == axis) for each in range(3)], [size if each == axis else -1 for each in range(3)]
    )


def _times(o, x, axis):
    """A small matrix with as many rows as `x` has along that axis."""
    return tf.sin(_double(tf.range(tf.shape(x)[axis]))[:, None] + o.given["other"][0, :2])


def _labels(x):
    return tf.range(tf.shape(x)[0]) % 3


def _one_hot(o, axis):
    """With its classes along that axis."""
    others = sum(o.positions(each) for each in range(3) if each != axis)
    return tf.one_hot(tf.squeeze(others, axis), o.size(axis), axis=-1 if axis == 2 else axis, dtype=tf.float64)


def _classes_last(o):
    indices = tf.range(o.size(o.batch))[:, None] + tf.range(o.size(o.rows))
    return o.placed(tf.one_hot(indices, VOCABULARY, dtype=tf.float64))


def _matmul(name, o, axis, is_first):
    """Sums over the axis, which is first moved to the end if it is not one of the last two."""
    x, axis = (tf.transpose(o.m, [1, 2, 0]), 2) if axis == 0 else (o.m, axis)
    small, attributes = _times(o, x, axis)[None], {"Tout": tf.float64} if name.endswith("3") else {}
    if is_first:
        return _raw(name, x, small, adj_x=axis == 1, **attributes)
    return _raw(name, small, x, adj_x=True, adj_y=axis == 2, **attributes)


def _einsum(o, axis):
    labels = "".join(name[0] for name in o.order)
    return tf.einsum(f"{labels},{labels[axis]}k->k{labels.replace(labels[axis], '')}", o.m, _times(o, o.m, axis))


def _last(x, axis, function):
    """For an operation that works along the last axis."""
    order = [axis if each == 2 else 2 if each == axis else each for each in range(3)]
    return tf.transpose(function(tf.transpose(x, order)), order)


def _pair_with_classes(o, axis):
    """The rows and the columns of one example, with this one of them last."""
    return o.pair if (axis == o.columns) == bool(o.pair_columns) else tf.transpose(o.pair)


def _sparse_entropy(x):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(_labels(x), x)


def _entropy(x):
    return _raw("SoftmaxCrossEntropyWithLogits", x, tf.one_hot(_labels(x), tf.shape(x)[1], dtype=x.dtype))[0]


def _flat(o):
    """With the examples merged into the rows."""
    return tf.reshape(tf.transpose(o.m, [o.batch, o.rows, o.columns]), [-1, o.m.shape[o.columns]])


# These must run in tiles wherever the rows are. Their results broadcast to the matrix.
MATRICES = {
    **_each("Abs Ceil Cos Elu Erf Exp Expm1 Floor Identity IsFinite IsInf IsNan LeakyRelu Neg", lambda o: [o.m]),
    **_each(
        "OnesLike Relu Round Sigmoid Sign Sin Softplus Softsign Square StopGradient Tanh ZerosLike", lambda o: [o.m]
    ),
    **_each("Log Log1p Reciprocal Rsqrt Sqrt", lambda o: [o.positive]),
    **_each("Add Greater LessEqual Maximum Mul SquaredDifference", lambda o: [o.m, o.of_rows]),
    **_each("AddV2 GreaterEqual Less Minimum MulNoNan Sub", lambda o: [o.of_columns, o.m]),
    **_each("DivNoNan FloorDiv FloorMod RealDiv Xdivy Xlog1py Xlogy", lambda o: [o.of_rows, o.positive]),
    **_each("Pow", lambda o: [o.positive, o.of_rows]),
    **_each("BitwiseAnd BitwiseOr Equal NotEqual", lambda o: [o.whole_numbers, o.positions(o.rows) + 8]),
    **_each("LeftShift RightShift", lambda o: [o.whole_numbers, o.positions(o.rows) % 2]),
    **_each("LogicalAnd LogicalOr", lambda o: [o.m > 0, o.of_rows > 0]),
    **_each("LogicalNot", lambda o: [o.m > 0]),
    **_each("SelectV2", lambda o: [o.of_rows > 0, o.m, o.of_columns]),
    **_each("AddN", lambda o: [[o.m, o.product()]]),
    "BiasAdd": lambda o: tf.nn.bias_add(o.m, _times(o, o.m, 2)[:, 0]),
    "Bitcast": lambda o: tf.bitcast(tf.bitcast(o.whole_numbers, tf.uint32), tf.int32),
    "Cast": lambda o: tf.cast(o.m, tf.int64),
    "ClipByValue": lambda o: _raw("ClipByValue", tf.stop_gradient(o.m), _double(-0.5), _double(0.5)),
    "EnsureShape": lambda o: tf.ensure_shape(o.m, o.m.shape),
    "Mul, by one row": lambda o: o.m * o.placed(o.given["one_row"][:, :, :1]),
    "Mul, by the product of one row": lambda o: o.m * o.product("one_row"),
    "StopGradient, of a teacher": lambda o: o.m * tf.stop_gradient(o.product(kernel="teacher")),
    "ZerosLike, of a teacher": lambda o: o.m + _raw("ZerosLike", o.product(kernel="teacher")),
    "Greater, than a teacher": lambda o: o.m > o.product(kernel="teacher"),
    "Fill": lambda o: o.m * tf.fill(tf.shape(o.m), o.given["other"][0, 0]),
    "BroadcastTo, of the rows": lambda o: o.m * tf.broadcast_to(o.of_rows, tf.shape(o.m)),
    "BroadcastTo, of the columns": lambda o: o.m * tf.broadcast_to(o.of_columns, tf.shape(o.m)),
    "StatelessRandomUniformV2": lambda o: o.m * tf.random.stateless_uniform(tf.shape(o.m), [1, 2], dtype=tf.float64),
    "Cumsum, of ones": lambda o: o.m * _double(tf.cumsum(tf.fill(tf.shape(o.m), 1), o.rows)),
    "GatherV2, from a table": lambda o: tf.gather(o.given["other"][0], o.whole_numbers - 8),
    "OneHot": lambda o: o.m * _classes_last(o),
    "OneHot, of a matrix": lambda o: tf.one_hot(o.whole_numbers % 3, 3, dtype=tf.float64)[..., 1],
    "Transpose": lambda o: tf.transpose(tf.sin(tf.transpose(o.m, [1, 2, 0])), [2, 0, 1]),
    "Einsum, with an ellipsis": lambda o: tf.einsum("...i,...i->...i", o.m, o.product()),
    **{
        f"{name}, at axis {axis}": lambda o, axis=axis: tf.squeeze(tf.sin(tf.expand_dims(o.m, axis)), [axis])
        for name, axis in [("ExpandDims", 0), ("ExpandDims", -1), ("Squeeze", 1), ("Squeeze", -2)]
    },
    "StridedSlice, with a new axis": lambda o: tf.sin(o.m[:, None])[:, 0, ...],
    "StridedSlice, of a longer matrix": lambda o: o.m * _padded(o, o.rows)[o.index(o.rows, slice(1, -1))],
    "Slice, of a longer matrix": lambda o: o.m * _slice(_padded(o, o.rows), o.rows, 2, o.size(o.rows)),
    "Slice, of a wider matrix": lambda o: o.m * _slice(_padded(o, o.columns), o.columns, 2, -1),
}

# Likewise, but their results have no columns, so each takes a loop of its own.
ENDS = {
    "GatherV2, of each row's label": lambda o: tf.gather(_flat(o), _labels(_flat(o)), batch_dims=1),
    "Reshape, to flat rows": lambda o: tf.reduce_sum(tf.sin(_flat(o)), 1),
    "StridedSlice, of later rows": lambda o: tf.reduce_sum(tf.sin(o.m[o.index(o.rows, slice(2, -1))]), o.columns),
    "StridedSlice, of the last rows": lambda o: tf.reduce_sum(tf.sin(o.m[o.index(o.rows, slice(-7, None))]), o.columns),
    "Slice, of later rows": lambda o: tf.reduce_sum(tf.sin(_slice(o.m, o.rows, 1, 8)), o.columns),
    "MatMul, of flat rows": lambda o: tf.matmul(_flat(o), _times(o, o.m, o.columns)),
    "MatMul": lambda o: tf.matmul(o.pair, _times(o, o.m, o.columns), transpose_a=not o.pair_columns),
    "MatMul, second": lambda o: tf.matmul(_times(o, o.m, o.columns), o.pair, True, bool(o.pair_columns)),
    "BatchMatMulV2": lambda o: _matmul("BatchMatMulV2", o, o.columns, o.rows != 1),
    "BatchMatMulV3": lambda o: _matmul("BatchMatMulV3", o, o.columns, o.rows == 1),
    "Einsum": lambda o: _einsum(o, o.columns),
    "SparseSoftmaxCrossEntropyWithLogits": lambda o: _sparse_entropy(_flat(o)),
    "SoftmaxCrossEntropyWithLogits": lambda o: _entropy(_pair_with_classes(o, o.columns)),
    "InTopKV2": lambda o: tf.math.in_top_k(_labels(_flat(o)), tf.cast(_flat(o), tf.float32), 9),
    "TopKV2": lambda o: _last(tf.cast(1e6 * o.m, tf.int32), o.columns, lambda x: tf.add(*tf.math.top_k(x, 2))),
    "Sum, over two axes": lambda o: tf.reduce_sum(tf.sin(o.m), [o.rows, o.columns]),
    "Mean, over all axes": lambda o: tf.reduce_mean(tf.sin(o.m), [0, 1, 2]),
}


def _reduction(name, prepare=lambda x: x):
    return lambda o, x, axis: _raw(name, prepare(x), axis, keep_dims=True)


def _cut(entry):
    return lambda o, x, axis: x[o.index(axis, entry)]


# These work along one axis of `x`, and must run in tiles unless that is the rows'.
ALONG_AN_AXIS = {
    **{name: _reduction(name) for name in ("Sum", "Mean", "Max", "Min")},
    "All": _reduction("All", lambda x: x > -1),
    "Any": _reduction("Any", lambda x: x > 1),
    "ArgMax": lambda o, x, axis: tf.expand_dims(tf.argmax(x, axis), axis),
    "ArgMin": lambda o, x, axis: tf.expand_dims(tf.argmin(x, axis), axis),
    "Softmax": lambda o, x, axis: _last(x, axis, tf.nn.softmax),
    "LogSoftmax": lambda o, x, axis: _last(x, axis, tf.nn.log_softmax),
    "ConcatV2": lambda o, x, axis: tf.concat([x[o.index(axis, slice(2, None))], x[o.index(axis, slice(2))]], axis - 3),
    "Cumsum": lambda o, x, axis: tf.cumsum(x, axis - 3),
    "Cumsum, backwards": lambda o, x, axis: tf.cumsum(x, axis, exclusive=True, reverse=True),
    "GatherV2": lambda o, x, axis: tf.gather(x, tf.reverse(tf.range(o.size(axis)), [0]), axis=axis),
}

# These must be right along any axis, in tiles or not. A result of length one is then broadcast.
RIGHT_ALONG_AN_AXIS = {
    "StridedSlice, of the first": _cut(slice(1)),
    "StridedSlice, of the last": _cut(slice(-1, None)),
    "StridedSlice, of the last but one": _cut(slice(-2, -1)),
    "StridedSlice, of what is left": lambda o, x, axis: x[o.index(axis, slice(o.lengths[axis] - 1, None))],
    "StridedSlice, of all but the rest": lambda o, x, axis: x[o.index(axis, slice(1 - o.lengths[axis]))],
    "StridedSlice, backwards": _cut(slice(None, None, -1)),
    "StridedSlice, at one position": lambda o, x, axis: tf.expand_dims(x[o.index(axis, -1)], axis),
    "Slice, of one": lambda o, x, axis: _slice(x, axis, 1, 1),
    "Slice, of one that is computed": lambda o, x, axis: _slice(x, axis, 1, tf.minimum(o.size(o.rows), 1)),
    "Slice, of what is left": lambda o, x, axis: _slice(x, axis, o.lengths[axis] - 1, -1),
    "OneHot, along the axis": lambda o, x, axis: _one_hot(o, axis),
    "TopKV2, of one": lambda o, x, axis: _last(x, axis, lambda x: tf.math.top_k(x, 1)[0]),
    "Cumsum, of ones, exclusive": lambda o, x, axis: tf.cumsum(tf.fill(tf.shape(x), 1), axis, exclusive=True),
}

# These make a choice from rounded values, so they run in tiles only for a result that has no gradient.
CHOICES = {
    *("Ceil", "Floor", "Round", "Sign", "Cast", "Bitcast", "FloorDiv", "FloorMod", "All", "Any", "ArgMax", "ArgMin"),
    *("Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual", "LogicalAnd", "LogicalOr", "LogicalNot"),
    *("BitwiseAnd", "BitwiseOr", "LeftShift", "RightShift"),
    *("Greater, than a teacher", "GatherV2, from a table", "OneHot, of a matrix", "TopKV2, of one"),
}

# These must be right wherever the rows are, in tiles or not.
RIGHT = {
    "MatrixBandPart": lambda o: tf.linalg.band_part(o.m, 2, 5),
    "MatrixBandPart, of ones": lambda o: o.m * tf.linalg.band_part(tf.ones_like(o.m), -1, 0),
    "Reshape, and back": lambda o: tf.reshape(tf.sin(tf.reshape(o.m, [-1, o.size(2)])), tf.shape(o.m)),
    "Reshape, to other rows": lambda o: tf.reduce_sum(tf.sin(tf.reshape(o.m, [o.size(1), o.size(0), o.size(2)])), 2),
    "MatMul, over the rows": lambda o: tf.matmul(o.pair, _times(o, o.m, o.rows), transpose_a=bool(o.pair_columns)),
    "BatchMatMulV2, over the rows": lambda o: _matmul("BatchMatMulV2", o, o.rows, True),
    "Einsum, over the rows": lambda o: _einsum(o, o.rows),
    "SparseSoftmaxCrossEntropyWithLogits, over the rows": lambda o: _sparse_entropy(_pair_with_classes(o, o.rows)),
    "SoftmaxCrossEntropyWithLogits, over the rows": lambda o: _entropy(_pair_with_classes(o, o.rows)),
}
