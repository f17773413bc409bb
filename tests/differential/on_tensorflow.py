"""What the drawn cases need of TensorFlow itself."""

import contextlib
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

from tests.differential import blocks
from tests.differential.parts import Choosing, chain, custom


def dataset(batches, count):
    """The first `count` batches, for `fit`. Sizes in which any of the batches differ are left open."""
    as_tuples = [tuple(tuple(each) if isinstance(each, list) else each for each in batch) for batch in batches]
    options = tf.data.Options()  # tuning a pipeline would take longer than its two steps
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return tf.data.experimental.from_list(as_tuples).take(count).with_options(options)


def trace_at_open_sizes(model, dataset):
    """By itself, `fit` traces its step for the first batch, and for open sizes only when it meets a second size."""
    model.make_train_function()
    step = model.train_function
    traced = tf.function(lambda batch: step([batch]), [dataset.element_spec], autograph=False)
    model.train_function = lambda batches: traced(next(batches))


def outputs_of(model, x):
    return model(tf.nest.map_structure(tf.convert_to_tensor, x))


def rows_where(mask, *tensors):
    return [tf.boolean_mask(x, mask) for x in tensors]


as_reference = contextlib.nullcontext


def forget_traces():
    """Each `tf.function` has only its own."""


def build_trackers(model, batch, outputs, with_loss):
    """A step that creates variables is traced twice."""
    x, y, *weights = tf.nest.map_structure(tf.convert_to_tensor, batch)
    if with_loss:
        model.compute_loss(x, y, outputs, *weights)
    model.compute_metrics(x, y, outputs, *weights)


def allowing(dtype):
    """A CPU adds up a bias's gradient in 16 bits, where a long sum stops growing. A GPU takes 32, and so do we."""

    def summed(out_backprop, **options):
        wide = tf.float32 if out_backprop.dtype.size == 2 else out_backprop.dtype
        return tf.cast(plain(tf.cast(out_backprop, wide), **options), out_backprop.dtype)

    plain = gen_nn_ops.bias_add_grad
    return mock.patch.object(gen_nn_ops, "bias_add_grad", summed)


def _as_image(x):
    return tf.reshape(tf.round(8 * tf.cast(x, tf.float32)), [1, -1, x.shape[-1], 1])


def _unseeded(d):
    """Draws from TensorFlow's own generators, which differ from run to run, so only the audit reads them."""
    ways = {
        "uniform": lambda x: tf.random.uniform(tf.shape(x)) < 0.5,
        "dropout": lambda x: tf.nn.dropout(tf.ones_like(x), 0.5),
        "categorical": lambda x: tf.random.categorical(tf.cast(tf.reshape(x, [-1, x.shape[-1]]), tf.float32), 1),
        "shuffle": lambda x: tf.random.shuffle(tf.range(tf.shape(x)[0] + 8)),
    }
    if not d.xla:  # which has no kernels for these
        ways["poisson"] = lambda x: tf.random.poisson([], tf.sigmoid(tf.cast(x, tf.float32)))
        ways["fractional_max_pool"] = lambda x: tf.nn.fractional_max_pool(_as_image(x), [1, 1.4, 1.4, 1])[0]
        ways["fractional_avg_pool"] = lambda x: tf.nn.fractional_avg_pool(_as_image(x), [1, 1.4, 1.4, 1])[0] // 1
    way = d.pick(*ways)

    def call(self, x, mask):
        self.audit(ways[way](tf.stop_gradient(x)))
        return tf.sin(x)

    return chain(blocks.dense(d), custom(f"unseeded {way}", call, Choosing))


def _control_flow(d):
    @tf.custom_gradient
    def reversed_gradient(x):
        y = tf.tanh(x)
        return y, lambda upstream: -0.5 * upstream * (1 - y * y)

    def loop(self, x):
        step = lambda count, y: (count + 1, tf.tanh(y * self.gain + x))  # noqa: E731
        return tf.while_loop(lambda count, _: count < 3, step, (0, x), maximum_iterations=3)[1]

    ways = {
        "custom_gradient": lambda self, x: reversed_gradient(x * self.gain),
        "cond": lambda self, x: tf.cond(tf.size(x) > 0, lambda: tf.sin(x * self.gain), lambda: x * self.gain),
        "while_loop": loop,
        "tf.function": lambda self, x: tf.function(lambda y: tf.sin(y) * y, autograph=False)(x * self.gain),
    }
    way = d.pick(*ways)
    return chain(blocks.pointwise(d), custom(way, lambda self, x, mask: ways[way](self, x), gain=(d.width,)))


BLOCKS = {_unseeded: 2, _control_flow: 1}
