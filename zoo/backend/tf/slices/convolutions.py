"""A convolution's gradients as forward convolutions, for slices on a CPU.

There TensorFlow's kernel for either gradient takes 30 MiB of scratch space, however small the slice.
"""

from collections.abc import Sequence

import tensorflow as tf

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import allocator, devices, order


def replaces(op: tf.Operation) -> bool:
    if op.type not in ("Conv2DBackpropInput", "Conv2DBackpropFilter") or op.get_attr("data_format") != b"NHWC":
        return False
    is_stock = not devices.targets_gpu() and (order.in_xla() or not allocator.uses_onednn())
    return is_stock and op.outputs[0].dtype.size >= 4  # in half precision, a forward convolution sums in half too


def gradient(op: tf.Operation, inputs: Sequence[Tensor]) -> Tensor:
    strides, dilations, dy = op.get_attr("strides"), op.get_attr("dilations"), inputs[2]
    if op.type == "Conv2DBackpropFilter":  # the channels pass for a batch, and `dy` for a kernel
        x, sizes = inputs[0], tf.unstack(inputs[1], 4)
        swapped = tf.transpose(tf.pad(x, _padding(op, tf.unstack(tf.shape(x), 4), sizes)), [3, 1, 2, 0])
        options = {"strides": dilations, "dilations": strides, "padding": "VALID"}
        sums = tf.raw_ops.Conv2D(input=swapped, filter=tf.transpose(dy, [1, 2, 0, 3]), **options)
        return tf.transpose(sums[:, : sizes[0], : sizes[1]], [1, 2, 0, 3])
    image, kernel = tf.unstack(inputs[0], 4), inputs[1]
    sizes = tf.unstack(tf.shape(kernel), 4)
    # `dy` goes into zeros at the strides, with so many around it that the mirrored kernel then gives the image's shape.
    reach = [0, *((sizes[at] - 1) * dilations[at + 1] for at in (0, 1)), 0]
    padding, lengths = _padding(op, image, sizes), tf.unstack(tf.shape(dy), 4)
    shape = [lengths[0], *(image[at] + sum(padding[at]) + reach[at] for at in (1, 2)), lengths[3]]
    ends = [start + (length - 1) * stride + 1 for start, length, stride in zip(reach, lengths, strides, strict=True)]
    spread = tf.raw_ops.StridedSliceGrad(shape=shape, begin=reach, end=ends, strides=strides, dy=dy)
    mirrored = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
    padded = tf.raw_ops.Conv2D(input=spread, filter=mirrored, strides=[1] * 4, dilations=dilations, padding="VALID")
    return tf.slice(padded, [before for before, _ in padding], image)


def _padding(op: tf.Operation, image: Sequence[Size], kernel: Sequence[Size]) -> list[list[Size]]:
    widths = op.get_attr("explicit_paddings") or [0] * 8
    found = [widths[at : at + 2] for at in range(0, 8, 2)]
    for at in (1, 2) if op.get_attr("padding") == b"SAME" else ():
        stride, extent = op.get_attr("strides")[at], (kernel[at - 1] - 1) * op.get_attr("dilations")[at] + 1
        total = tf.maximum((image[at] - 1) // stride * stride + extent - image[at], 0)
        found[at] = [total // 2, total - total // 2]
    return found
