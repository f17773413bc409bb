"""A 2-D convolution that steers around TensorFlow's weak CPU kernels. With a GPU it is the stock operation.

The CPU's convolution gradients are several times slower than its forward pass, and unfold a whole image into
scratch memory: nine times its size for a 3×3 kernel. Its half-precision kernels also sum in half precision.
Inside a loop, XLA has a fast kernel only for a convolution in the forward layout, so there the gradients are put in it.
"""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, devices, order
from zoo.backend.tf.costs import SCRATCH_BYTES
from zoo.backend.tf.replay.segments import saved
from zoo.backend.tf.windows import sizes

_WIDE = 32  # channels, from which one position of a kernel makes an efficient product


def conv2d(x: Tensor, kernel: Tensor, stride: int, padding: str) -> Tensor:
    """Convolve (batch, height, width, channels) with a square kernel, under "same" or "valid" padding."""
    size = kernel.shape[0]
    lopsided = padding == "same" and size > 1 and (stride > 1 or size % 2 == 0)
    if lopsided or devices.targets_gpu():
        return tf.nn.conv2d(x, kernel, stride, padding.upper())
    if size == 1 and stride > 1:
        x, stride = x[:, ::stride, ::stride], 1
    pad = size // 2 if padding == "same" else 0

    def forward(x: Tensor, kernel: Tensor) -> Tensor:
        return tf.cast(_convolve(_wide(x), _wide(kernel), stride, pad), x.dtype)

    wants_input = autodiff.may_need_gradient(x)
    kept = saved(x, kernel)
    return autodiff.with_gradient(forward, [x, kernel], lambda dy: _gradients(dy, kept(), stride, pad, wants_input))


def upsample(x: Tensor, kernel: Tensor) -> Tensor:
    """The transpose of a 3×3 convolution with stride 2 and a pixel of padding. The kernel is (3, 3, out, in)."""
    padding = [[0, 0], [1, 0], [1, 0], [0, 0]]

    def transposed(x: Tensor, kernel: Tensor) -> Tensor:
        batch, height, width, _ = sizes(x)
        return tf.nn.conv2d_transpose(x, kernel, [batch, 2 * height, 2 * width, kernel.shape[2]], 2, padding)

    def backward(dy: Tensor) -> Gradients:
        x, kernel = kept()
        late, dy = _late(x, dy), _wide(dy)
        of_kernel = _correlate(dy, _wide(late), 3, 2, 1)
        return _narrowed(tf.nn.conv2d(_after(dy, of_kernel), _wide(kernel), 2, padding), of_kernel, x.dtype)

    if devices.targets_gpu():
        y = transposed(x, kernel)
    else:
        kept = saved(x, kernel)
        y = autodiff.with_gradient(lambda *both: tf.cast(transposed(*map(_wide, both)), x.dtype), [x, kernel], backward)
    y.set_shape([x.shape[0], *(side and 2 * side for side in x.shape[1:3]), kernel.shape[2]])
    return y


def _gradients(dy: Tensor, kept: Sequence[Tensor], stride: int, pad: int, wants_input: bool) -> Gradients:
    x, kernel = kept
    size, _, inputs, outputs = kernel.shape
    x, dy, kernel = _late(x, dy), _wide(dy), _wide(kernel)
    if size == 1:
        of_kernel = tf.matmul(_rows(_wide(x)), _rows(dy), transpose_a=True)[None, None]
    elif stride == 1 and outputs < inputs:  # unfold the narrower of the two
        of_kernel = _transposed(_correlate(dy, _wide(x), size, 1, size - 1 - pad))
    else:
        of_kernel = _correlate(_wide(x), dy, size, stride, pad)
    if not wants_input:
        return [None, tf.cast(of_kernel, x.dtype)]
    dy = _after(dy, of_kernel)
    if size == 1:
        of_input = tf.reshape(tf.matmul(_rows(dy), _rows(kernel), transpose_b=True), [*sizes(dy)[:3], inputs])
    else:
        with order.not_before([dy]):  # or a graph transposes every kernel at the start, and keeps them all
            backwards = _transposed(kernel if stride == 1 else _by_phase(kernel, stride))
        of_input = (
            _convolve(dy, backwards, 1, size - 1 - pad) if stride == 1 else _interleaved(dy, backwards, x, stride)
        )
    of_input.set_shape(x.shape)
    return _narrowed(of_input, of_kernel, x.dtype)


def _convolve(x: Tensor, kernel: Tensor, stride: int, pad: int) -> Tensor:
    size, _, inputs, outputs = kernel.shape
    if size == 1:
        return tf.reshape(tf.matmul(_rows(x), tf.reshape(kernel, [inputs, outputs])), [*sizes(x)[:3], outputs])
    if stride > 1 or 2 * outputs > inputs or _is_large(x, size, outputs) or order.in_xla_loop():
        return tf.nn.conv2d(x, kernel, stride, _padding(size, pad))
    # A transposed convolution unfolds its result instead of its input, and here that is the narrower by far.
    shape = [sizes(x)[0], *(side + 2 * pad - size + 1 for side in x.shape[1:3]), outputs]
    return tf.nn.conv2d_transpose(x, _transposed(kernel), shape, 1, _padding(size, size - 1 - pad))


def _correlate(x: Tensor, dy: Tensor, size: int, stride: int, pad: int) -> Tensor:
    """The gradient of a kernel. A large image is cut into strips of rows, which then pass for a batch."""
    shape = [size, size, x.shape[3], dy.shape[3]]
    if order.in_xla_loop():  # the channels pass for a batch, and `dy` for a kernel
        swapped = tf.transpose(tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]]), [3, 1, 2, 0])
        sums = tf.raw_ops.Conv2D(
            input=swapped,
            filter=tf.transpose(dy, [1, 2, 0, 3]),
            strides=[1] * 4,
            padding="VALID",
            dilations=[1, stride, stride, 1],
        )
        return tf.ensure_shape(tf.transpose(sums[:, :size, :size], [1, 2, 0, 3]), shape)
    if stride > 1 and x.shape[3] >= _WIDE:
        return _by_taps(x, dy, size, stride, pad)
    if _is_large(dy, size, x.shape[3]):
        height = dy.shape[1]
        rows = next((rows for rows in range(16, 3, -1) if height is not None and height % rows == 0), 8)
        height = sizes(dy)[1]
        missing = -height % rows
        dy = tf.pad(dy, [[0, 0], [0, missing], [0, 0], [0, 0]])
        x = tf.pad(_after(x, dy), [[0, 0], [pad, pad + missing * stride], [pad, pad], [0, 0]])
        seen = tf.range(0, height, rows)[:, None] * stride + tf.range((rows - 1) * stride + size)
        x = tf.reshape(tf.gather(x, seen, axis=1), [-1, seen.shape[1], sizes(x)[2], shape[2]])
        dy, pad = tf.reshape(dy, [-1, rows, sizes(dy)[2], shape[3]]), 0
    return tf.compat.v1.nn.conv2d_backprop_filter(x, shape, dy, [1, stride, stride, 1], _padding(size, pad, stride))


def _by_taps(x: Tensor, dy: Tensor, size: int, stride: int, pad: int) -> Tensor:
    """The gradient of a kernel as one product for each of its positions, which needs no more scratch than `dy`."""
    x = tf.pad(_after(x, dy), [[0, 0], [pad, pad], [pad, pad], [0, 0]])
    (batch, height, width, channels), (_, rows, columns, _) = sizes(x), sizes(dy)
    pixels = tf.reshape(x, [batch, height * width, channels])
    corners = tf.range(rows)[:, None] * width + tf.range(columns)
    products: list[Tensor] = []
    for row, column in itertools.product(range(size), repeat=2):
        with order.not_before(products[-1:]):
            seen = tf.gather(pixels, corners * stride + (row * width + column), axis=1)
        products.append(tf.matmul(_rows(seen), _rows(dy), transpose_a=True))
    return tf.reshape(tf.stack(products), [size, size, channels, dy.shape[3]])


def _by_phase(kernel: Tensor, stride: int) -> Tensor:
    """The kernel that does the same at stride 1, on an image with each square of `stride` pixels in its channels."""
    size, _, inputs, outputs = kernel.shape
    taps, missing = -(-size // stride), [0, -size % stride]
    kernel = tf.reshape(tf.pad(kernel, [missing, missing, [0, 0], [0, 0]]), [taps, stride, taps, -1])
    return tf.reshape(tf.transpose(kernel, [0, 2, 1, 3]), [taps, taps, stride**2 * inputs, outputs])


def _interleaved(dy: Tensor, backwards: Tensor, x: Tensor, stride: int) -> Tensor:
    """The gradient of `x` through an unpadded strided convolution. The last pixels may have been in no window."""
    taps, (batch, height, width, channels) = backwards.shape[0], sizes(x)
    squares = tf.nn.conv2d(dy, backwards, 1, [[0, 0], [taps - 1, taps], [taps - 1, taps], [0, 0]])
    return tf.slice(tf.nn.depth_to_space(squares, stride), [0] * 4, [batch, height, width, channels])


def _is_large(x: Tensor, size: int, channels: int) -> bool:
    """Whether unfolding so many channels at each position of one image might take too much scratch space."""
    _, height, width, _ = x.shape
    return height is None or width is None or height * width * size * size * channels * 4 > SCRATCH_BYTES


def _transposed(kernel: Tensor) -> Tensor:
    """The kernel that convolves backwards: mirrored, and with its inputs and outputs exchanged."""
    return tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])


def _padding(size: int, pad: int, stride: int = 1) -> str | list[list[int]]:
    is_same = stride == 1 and 2 * pad + 1 == size
    return "VALID" if not pad else "SAME" if is_same else [[0, 0], [pad, pad], [pad, pad], [0, 0]]


def _rows(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def _late(x: Tensor, dy: Tensor) -> Tensor:
    """`x` for a gradient that widens it. Otherwise a graph would keep the forward pass's wide copy."""
    return order.barrier([x], [dy])[0] if x.dtype.size < 4 else x


def _after(x: Tensor, other: Tensor) -> Tensor:
    """`x` once `other` exists. A graph would run both gradients at once, and hold the scratch space of both."""
    return x if order.in_xla() else order.barrier([x], [other])[0]


def _narrowed(of_input: Tensor, of_kernel: Tensor, dtype: tf.DType) -> Gradients:
    """In half precision the backward pass waits for the kernel's gradient, which holds wide copies until it is done."""
    of_input, of_kernel = tf.cast(of_input, dtype), tf.cast(of_kernel, dtype)
    return [order.barrier([of_input], [of_kernel])[0] if dtype.size < 4 else of_input, of_kernel]


def _wide(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x
