"""Other ways to differentiate than one tape around the call give the plain model's result, or refuse by name."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import zoo
from tests.networks import MODES, assert_close, chain, in_mode, mlp, normal


def forward_mode(model, x):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        y = model(x, training=True)
    return accumulator.jvp(y)


def hessian_vector_product(model, x):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(model(x, training=True))
        gradient = tape.gradient(y, x)
    return accumulator.jvp(gradient)


def jacobian(model, x, **options):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.reshape(model(x, training=True), [-1])[:3]
    return tape.jacobian(y, x, **options)


def jacobian_in_a_loop(model, x):
    return jacobian(model, x, experimental_use_pfor=False)


def per_example(model, x):
    def one(row):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(row[None], training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights[0])

    return tf.vectorized_map(one, x)


def twice(model, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = model(x, training=True)
        losses = tf.sin(y), y * y
    return [tape.gradient(loss, x) for loss in losses]


def from_outside(model, x):
    function = tf.function(lambda x: model(x, training=True), autograph=False)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(function(x))
    return tape.gradient(y, [x, *model.trainable_weights])


def second_order_from_outside(model, x):
    function = tf.function(lambda x: model(x, training=True), autograph=False)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.sin(function(x))
        penalty = inner.gradient(y, x) ** 2
    return outer.gradient(penalty, model.trainable_weights)


def in_a_branch_and_a_loop(model, x):
    def turn(i, x):
        return i + 1, tf.cond(i > 0, lambda: model(x, training=True), lambda: x + model(x, training=True))

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.while_loop(lambda i, _: i < 2, turn, (tf.constant(0), x), maximum_iterations=2)[1]
    return tape.gradient(y, [x, *model.trainable_weights])


WAYS = [
    forward_mode,
    hessian_vector_product,
    jacobian,
    jacobian_in_a_loop,
    per_example,
    twice,
    from_outside,
    second_order_from_outside,
    in_a_branch_and_a_loop,
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", WAYS)
def test_stock_layers(way, mode):
    plain, x = chain(4, 4), tf.constant(normal(3, 4))
    model = zoo.checkpoint(plain)
    assert_close(in_mode(lambda: way(model, x), mode)(), way(plain, x))


def finite_difference(model, x, step=1e-2):
    return (model(x + step * tf.cos(x), training=True) - model(x - step * tf.cos(x), training=True)) / (2 * step)


def transformer():
    return keras.Sequential([keras.Input((4, 8)), zoo.blocks.TransformerBlock(2, 16, dropout=0.0)])


def dense_block():
    return keras.Sequential([keras.Input((4, 4, 3)), zoo.blocks.DenseBlock(2, 2)])


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("policy", [False, True])
@pytest.mark.parametrize("build", [transformer, dense_block])
def test_the_zoos_own_kernels(build, policy, mode):
    plain = build()
    model, x = zoo.checkpoint(plain, policy), tf.constant(normal(2, *plain.input_shape[1:]))
    tangent, rows = (in_mode(lambda way=way: way(model, x), mode)() for way in (forward_mode, jacobian))
    assert_close(tangent, finite_difference(plain, x, 1e-3), 2e-2)
    assert_close(np.reshape(rows * tf.cos(x), (3, -1)).sum(1), np.ravel(tangent)[:3], 1e-3)


def streamed():
    stem = [layers.Conv2D(4, 3, activation="tanh"), layers.BatchNormalization(trainable=False), layers.Conv2D(2, 3)]
    plain = keras.Sequential([keras.Input((20, 20, 3)), *stem, layers.GlobalAveragePooling2D()])
    return zoo.stream(plain, tile=8, until=stem[-1].name), plain


def tiled_attention():
    plain = keras.Sequential([keras.Input((200, 4)), zoo.blocks.TransformerBlock(2, 8, dropout=0.0)])
    return zoo.checkpoint(plain, "memory"), plain


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("way", [jacobian, twice, from_outside])
@pytest.mark.parametrize("build", [streamed, tiled_attention])
def test_tiles(build, way, mode):
    model, plain = build()
    x = tf.constant(normal(2, *plain.input_shape[1:]))
    assert_close(in_mode(lambda: way(model, x), mode)(), way(plain, x), 1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("build", [streamed, tiled_attention])
def test_tiles_refuse_forward_mode(build, mode):
    model, plain = build()
    x = tf.constant(normal(2, *plain.input_shape[1:]))
    with pytest.raises(zoo.NotReplayableError, match="in tiles under forward-mode"):
        in_mode(lambda: forward_mode(model, x), mode)()


@pytest.mark.parametrize("mode", MODES)
def test_tiles_keep_the_settings_of_their_forward_pass(mode):
    model, plain = streamed()
    x = tf.constant(normal(2, 20, 20, 3))

    def gradient(model):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        plain.layers[1].trainable = True
        result = tape.gradient(y, x)
        plain.layers[1].trainable = False
        return result

    assert_close(in_mode(lambda: gradient(model), mode)(), gradient(plain))


def test_a_refusal_keeps_its_class_inside_a_function():
    model, plain = streamed()
    plain.layers[1].activity_regularizer = keras.regularizers.L2()

    @tf.function
    def step(x):
        return model(x, training=True)

    with pytest.raises(zoo.NotReplayableError, match="Cannot stream"):
        step(normal(2, 20, 20, 3))


def peak_of(fn):
    fn()
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    tf.config.experimental.reset_memory_stats("CPU:0")
    fn()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "a function under an eager tape"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: mlp(12, 64), (2048, 64)),
        (lambda: zoo.densenet_cifar(40), (32, 32, 32, 3)),
        (
            lambda: keras.Sequential(
                [keras.Input((128, 32)), *(zoo.blocks.TransformerBlock(2, 128) for _ in range(6))]
            ),
            (16, 128, 32),
        ),
    ],
    ids=["mlp", "densenet", "transformer"],
)
def test_memory_is_saved_under_an_eager_tape(build, shape, traced):
    plain, x = build(), tf.constant(normal(*shape))

    def peak(model):
        function = in_mode(lambda x: model(x, training=True), "graph" if traced else "eager")

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(function(x) ** 2)
            tape.gradient(loss, model.trainable_weights)

        return peak_of(step)

    assert peak(zoo.checkpoint(plain)) < 0.7 * peak(plain)
