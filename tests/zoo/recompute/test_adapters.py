"""The private names of Keras and TensorFlow that the engine leans on. These fail if an upgrade moves one."""

import keras
import tensorflow as tf
from keras import layers, ops

from zoo.backend import order, tracing
from zoo.recompute import adapters


def test_the_call_context_is_read_and_restored():
    seen = []

    class Spy(keras.Layer):
        def call(self, x, training=None):
            seen.append((training, adapters.CallState.current()))
            return x

    spy = Spy(dtype="mixed_float16")
    spy.built = True
    spy(ops.ones(1), training=True)
    ambience = seen[-1][1]
    assert (ambience.arguments["training"], ambience.autocast.dtype) == (True, "float16")
    with ambience.restored():
        spy(ops.ones(1))
    assert seen[-1][0] is True


def test_scopes_and_the_owners_of_losses():
    layer = layers.ActivityRegularization(l2=1.0)
    layer(ops.ones((1, 2)))
    with keras.StatelessScope(collect_losses=True) as scope:
        assert adapters.current_scope() is scope
        layer(ops.ones((1, 2)))
    assert adapters.pop_loss_owner(scope.losses[0], [layer]) is layer


def test_a_models_graph_and_its_runner():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.ReLU()])
    assert [node.operation for node in adapters.nodes_in_order(adapters.functional_of(model))] == model.layers
    assert adapters.with_graph_runner(model, lambda inputs: inputs[0] + 6)(ops.ones((1, 2))).numpy().tolist() == [
        [7, 7]
    ]


def test_a_twin_tracks_its_own_attributes():
    layer = layers.Dense(2)
    twin = adapters.twin(layer)
    twin.extra = layers.ReLU()
    assert (adapters.children(twin), adapters.children(layer)) == ([twin.extra], [])


def test_nested_watches_see_operations_and_their_outputs():
    outer, inner = [], []
    with tracing.scratch_graph(), tracing.Watch(outer.append), tracing.Watch(inner.append) as watch:
        y = tf.random.uniform([2])
    assert watch.is_new(y)
    assert outer[-1].outputs[0] is inner[-1].outputs[0] is y
    assert any(map(tracing.side_effect, inner))


def test_the_barrier_has_a_gradient():
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = order.barrier([x], [x + 1])[0] ** 2
        return tape.gradient(y, x)

    assert slope(tf.constant([3.0])).numpy().tolist() == [6]


def test_a_barrier_that_was_traced_outside_xla_still_holds_in_it():
    x = tf.ones(3)
    traced = tf.function(lambda x: order.barrier([x + 1], [x * 2])).get_concrete_function(x)
    compiled = tf.function(lambda x: traced(x), jit_compile=True)
    assert "opt-barrier" in compiled.experimental_get_compiler_ir(x)("hlo")
    assert compiled(x)[0].numpy().tolist() == traced(x)[0].numpy().tolist() == [2, 2, 2]


def test_the_hooks_for_distribution():
    assert callable(keras.optimizers.SGD._all_reduce_sum_gradients)
    norm = layers.BatchNormalization(momentum=0)
    adapters.synchronize(norm, lambda _, mean, variance: (mean + 1, variance))
    norm(ops.ones((2, 3)), training=True)
    assert norm.moving_mean.numpy().tolist() == [2, 2, 2]
