import functools
import math

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from benchmarks import stock
from tests.backends import tf
from tests.networks import (
    activation_peak,
    assert_close,
    assert_same,
    normal,
    outputs_and_gradients,
    precision,
)

X = normal(4, 8, 8, 3)  # small, because among many ReLUs rounding flips one
small = functools.partial(zoo.densenet_cifar, input_shape=(8, 8, 3))
stock_small = functools.partial(stock.densenet_cifar, size=8)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"depth": 40, "bottleneck": False}, 1_019_722),
        ({}, 769_162),
        ({"depth": 250, "growth_rate": 24}, 15_324_406),
        ({"depth": 190, "growth_rate": 40}, 25_624_430),
    ],
)
def test_the_papers_parameter_counts(options, count):
    assert sum(math.prod(weight.shape) for weight in zoo.densenet_cifar(**options).trainable_weights) == count


def norms(model):
    return [layer for layer in model._flatten_layers() if isinstance(layer, layers.BatchNormalization)]


@pytest.mark.parametrize(
    ("policy", "mode", "bottleneck"),
    [
        (False, "eager", True),
        (True, "eager", True),
        (True, "graph", False),
        (True, "xla", True),
        ("speed", "eager", True),
    ],
)
def test_it_equals_the_network_of_stock_layers(policy, mode, bottleneck):
    depth = 16 if bottleneck else 10
    model, reference = (
        small(depth, 4, bottleneck, checkpoint=policy),
        stock_small(depth, 4, bottleneck),
    )
    reference.set_weights(model.get_weights())
    assert_close(outputs_and_gradients(model, X, mode), outputs_and_gradients(reference, X, "eager"), 1e-4)
    assert_close(model.non_trainable_weights, reference.non_trainable_weights)
    assert_close(model(X), reference(X))


@pytest.mark.tensorflow
def test_recomputation_changes_no_bit():
    """Training magnifies a difference in the last digit to several percent of the loss within twenty steps."""
    plain = small(16, 4)
    assert_close(outputs_and_gradients(zoo.checkpoint(plain), X), outputs_and_gradients(plain, X), 0)


@pytest.mark.tensorflow
def test_second_order_through_the_fused_kernels():
    plain, x = small(10, 4), tf.constant(X)

    def of_penalty(model):
        with tf.GradientTape() as outer:
            penalty = tf.reduce_sum(outputs_and_gradients(model, x)[1][0] ** 2)
        return outer.gradient(penalty, model.trainable_weights[0])

    with precision("float64"):  # which takes none of them
        exact = small(10, 4)
    exact.set_weights(plain.get_weights())
    for model in (plain, zoo.checkpoint(plain)):
        assert_close(of_penalty(model), of_penalty(exact), 1e-3)


@pytest.mark.parametrize("every", [1, 3])
def test_frozen_norms_use_their_own_statistics(every):
    model, reference = small(16, 4, checkpoint=True), stock_small(16, 4)
    for index, norm in enumerate(norms(model)):
        norm.moving_mean.assign(0.3 * normal(*norm.moving_mean.shape, seed=index))
    reference.set_weights(model.get_weights())
    position = {id(weight): index for index, weight in enumerate(model.weights)}
    chosen = {id(reference.weights[position[id(norm.gamma)]]) for norm in norms(model)[::every]}
    for norm in [*norms(model)[::every], *(norm for norm in norms(reference) if id(norm.gamma) in chosen)]:
        norm.trainable = False
    assert_close(outputs_and_gradients(model, X), outputs_and_gradients(reference, X, "eager"), 1e-4)


@pytest.mark.parametrize(
    ("policy", "mode", "dtype"),
    [(True, "graph", "mixed_float16"), ("speed", "eager", "mixed_bfloat16"), ("memory", "eager", "float32")],
)
def test_policies_with_dropout(policy, mode, dtype):
    with precision(dtype):
        model = small(10, 4, dropout=0.2, checkpoint=policy)
    assert_same(model, X, mode)


@pytest.mark.tensorflow
@pytest.mark.parametrize("policy", [False, True])
def test_second_order_against_finite_differences(policy):
    with precision("float64"):
        model = zoo.densenet_cifar(16, 2, input_shape=(4, 4, 3), checkpoint=policy)
    x, kernel = tf.constant(normal(3, 4, 4, 3), tf.float64), model.weights[0]

    def penalty():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)[:, 0]
        return tf.reduce_sum(tape.gradient(y, x) ** 2)

    with tf.GradientTape() as tape:
        value = penalty()
    gradient = tape.gradient(value, kernel)
    kernel.assign_add(1e-6 * gradient / tf.norm(gradient))
    assert float(penalty() - value) / 1e-6 == pytest.approx(float(tf.norm(gradient)), rel=1e-3)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_memory_is_linear_in_depth(xla):
    def peak(depth, policy):
        images = keras.Input((32, 32, 8))
        model = keras.Model(images, zoo.blocks.DenseBlock(depth, 16, bottleneck=False)(images))
        return activation_peak(zoo.checkpoint(model, policy), 32, xla=xla)

    deep = peak(8, True)
    assert deep < 2.5 * peak(4, True)  # the layers' inputs add up to four times as much
    assert deep < 0.8 * peak(8, False)


@pytest.mark.tensorflow
def test_an_unknown_batch_size_does_not_replay_the_last_convolutions():
    def convolutions(policy):
        model = small(10, 4, checkpoint=policy)
        step = tf.function(lambda x: outputs_and_gradients(model, x, "eager")[1], autograph=False)
        graph = step.get_concrete_function(tf.TensorSpec((None, 8, 8, 3))).graph
        needed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), [y.op.name for y in graph.outputs])
        return sum(node.op in ("Conv2D", "Conv2DBackpropInput") for node in needed.node)

    assert convolutions(True) == convolutions(False)


@pytest.mark.slow
def test_bc100_at_batch_64_takes_at_most_350_mib():
    assert zoo.profile(zoo.densenet_cifar(checkpoint=True), 64, steps=1).peak_bytes <= 350 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("depth", [169, 201])
def test_the_deeper_networks_have_kerass_shapes(depth):
    theirs = getattr(keras.applications, f"DenseNet{depth}")(weights=None)
    assert [w.shape for w in zoo.create(f"densenet{depth}").weights] == [w.shape for w in theirs.weights]


@pytest.mark.tensorflow
def test_densenet264():
    assert sum(np.prod(weight.shape) for weight in zoo.densenet264().trainable_weights) == 33_337_704
