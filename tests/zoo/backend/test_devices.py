"""What the GPU's branches do, as far as a CPU can show it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.client import device_lib
from tensorflow.python.framework import kernels

import zoo
from tests.networks import assert_close, assert_same, normal, outputs_and_gradients, precision
from zoo.backend import devices
from zoo.backend.tf.kernels import channels
from zoo.backend.tf.rows import philox
from zoo.blocks.classifier import imagenet_stem
from zoo.blocks.conv import Norm
from zoo.memory import Comparison, Forecast, trace_step


def test_the_capacity_is_read_without_setting_up_other_devices():
    assert devices.capacity("CPU") == device_lib.list_local_devices()[0].memory_limit


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (tf.errors.ResourceExhaustedError, "failed to allocate"),
        (tf.errors.NotFoundError, "No algorithm worked! Profiling failure on CUDNN engine: CUDNN_STATUS_ALLOC_FAILED"),
        (tf.errors.UnknownError, "Failed to determine best cudnn convolution algorithm: RESOURCE_EXHAUSTED"),
        (tf.errors.InternalError, "Failed copying input tensor: Dst tensor is not initialized."),
        (tf.errors.InternalError, "Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY"),
        (tf.errors.InternalError, "cuDNN launch failure : input shape ([4096,16,16,64])"),
        (tf.errors.UnavailableError, "Failed to allocate the requested memory size (1677721600)."),
    ],
)
def test_every_way_to_run_out_of_memory_is_a_memory_error(kind, text):
    with pytest.raises(MemoryError), devices.raising_memory_error():
        raise kind(None, None, text)


def test_other_errors_stay_what_they_are():
    with pytest.raises(tf.errors.InvalidArgumentError), devices.raising_memory_error():
        tf.ones(2) + tf.ones(3)


def test_gradients_are_compared_without_tensor_float_32():
    class Noting(keras.Layer):
        def call(self, x):
            tf.py_function(lambda: seen.append(tf.config.experimental.tensor_float_32_execution_enabled()), [], [])
            return x

    seen, model = [], keras.Sequential([keras.Input((4,)), layers.Dense(4), Noting()])
    assert zoo.verify(model, normal(2, 4))
    assert seen == [False, False]
    Comparison(model, 2).measure(False, steps=1)
    assert seen[2:] == [False, True, True]  # the timed steps keep it, as training does


@pytest.mark.parametrize("batch", [3, None])
def test_batch_norm_under_xla_reports_the_plain_variance(batch):
    x = 2 * normal(3, 4, 4, 2) + 1
    moments = tf.function(lambda x: channels.batch_norm(x, tf.ones(2), tf.zeros(2), 1e-5)[1:], jit_compile=True)
    mean, variance = moments.get_concrete_function(tf.TensorSpec((batch, 4, 4, 2)))(x)
    np.testing.assert_allclose([mean, variance], [x.mean((0, 1, 2)), x.var((0, 1, 2))], rtol=1e-4)


@pytest.mark.parametrize("batch", [4096, None])
def test_batch_norm_beyond_two_to_the_31_elements(batch):
    """Only compiled, since the images take 16 GiB. The kernel's own variance is multiplied by an overflowed count."""

    def variance(images):
        return channels.batch_norm(images, tf.ones(64), tf.zeros(64), 1e-5)[2]

    traced = tf.function(variance, jit_compile=True).get_concrete_function(tf.TensorSpec((batch, 128, 128, 64)))
    [kernel] = (op for op in traced.graph.get_operations() if op.type == "FusedBatchNormV3")
    assert not kernel.outputs[2].consumers()


@pytest.mark.parametrize("known", [True, False], ids=["known batch", "open batch"])
@pytest.mark.parametrize(("training", "limit"), [(False, 65_535), (True, 880_801)])
def test_cudnn_gets_no_larger_batch_than_it_takes(training, limit, known):
    def step(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=training)
            loss = tf.reduce_sum(tf.sin(y + 1))
        gradient = tape.gradient(loss, x)
        ops = tf.compat.v1.get_default_graph().get_operations()
        given = [tf.shape(op.inputs[0]) for op in ops if op.type.startswith("FusedBatchNorm")]
        return given, [y, gradient, tf.identity(layer.moving_variance.value)]

    for batch, expected in ((limit, [limit, 1, 1, 2]), (limit + 1, [1, limit + 1, 1, 2])):
        x, results = 2 * normal(batch, 1, 1, 2) + 1, []
        for layer in (zoo.blocks.BatchNorm(), layers.BatchNormalization()):
            layer.build(x.shape)
            spec = tf.TensorSpec((batch if known else None, 1, 1, 2))
            with devices.tracing_for_gpu():
                results.append(tf.function(step, autograph=False).get_concrete_function(layer, spec)(layer, x))
        (given, ours), (_, stock) = results
        assert [shape.numpy().tolist() for shape in given] == [expected] * 2  # forward and backward
        assert_close(ours, stock, 1e-3)


@pytest.mark.parametrize("policy", [False, True])
def test_a_dense_block_is_exact_on_a_batch_that_cudnn_would_refuse(policy):
    plain, x = keras.Sequential([keras.Input((1, 1, 2)), zoo.blocks.DenseBlock(2, 1)]), normal(65_536, 1, 1, 2)
    expected = outputs_and_gradients(plain, x, "graph")
    with devices.tracing_for_gpu():
        assert_close(outputs_and_gradients(zoo.checkpoint(plain, policy), x, "graph"), expected, 1e-4)


@pytest.mark.parametrize("xla", [False, True])
def test_dropout_in_tiles_compiles_with_xla_only_in_a_step_that_does(xla, monkeypatch):
    def noting(*arguments):
        compiled.append(zoo.backend.order.in_xla())
        return uniform(*arguments)

    compiled, uniform = [], philox._uniform
    monkeypatch.setattr(philox, "_uniform", noting)
    philox._can_start_anywhere.cache_clear()
    x = keras.Input((300, 8))
    model = keras.Model(x, layers.MultiHeadAttention(2, 4, dropout=0.5)(x, x))
    trace_step(zoo.checkpoint(model, "memory"), 2, xla=xla)
    assert xla in compiled
    assert xla or not any(compiled)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tiles_are_summed_in_half_precision_by_a_kernel_that_a_gpu_has(dtype):
    with precision(f"mixed_{dtype}"), devices.tracing_for_gpu():
        plain = keras.Sequential([keras.Input((80, 8)), layers.Dense(8), zoo.blocks.TransformerBlock(2, 8)])
        model = zoo.checkpoint(plain, "memory")
        graph = trace_step(model, 2).function.graph.as_graph_def()
        assert_same(model, normal(2, 80, 8), "graph")
    nodes = [node for function in graph.library.function for node in function.node_def]
    half, update = tf.as_dtype(dtype).as_datatype_enum, "TensorStridedSliceUpdate"  # the scatter runs only under XLA
    assert {node.attr["T"].type for node in nodes if node.op == update} == {half}
    on_gpu = [each for each in kernels.get_registered_kernels_for_op(update).kernel if each.device_type == "GPU"]
    types = [kind for each in on_gpu for limit in each.constraint for kind in limit.allowed_values.list.type]
    assert half in types or not tf.test.is_built_with_cuda()


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_the_gpus_branches_are_exact(mode):
    x = images = keras.Input((12, 12, 3))
    x = imagenet_stem(x, Norm(), "pool")
    for index in range(3):
        x = zoo.blocks.bottleneck(x, 4, f"block{index}")
    with devices.tracing_for_gpu():
        assert_same(zoo.checkpoint(keras.Model(images, x), "speed"), normal(2, 12, 12, 3), mode)


def test_estimates_are_for_the_device():
    units = [layer for _ in range(4) for layer in (layers.Dense(256), layers.Activation("gelu"))]
    plain, step = keras.Sequential([keras.Input((64, 256)), *units]), {"optimizer": "sgd", "xla": True}
    on_cpu = Forecast(plain, False).peak(256, **step)
    with devices.tracing_for_gpu():  # whose compiler writes no tensor inside an activation
        assert Forecast(plain, False).peak(256, **step) < 0.9 * on_cpu
