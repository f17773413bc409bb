import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from tests.backends import tf
from zoo.memory.child import measure_in_child
from zoo.memory.trace import trace_step

MIB = 2**20


def chain(depth=8, wrap=lambda block: block):
    """At batch 1,024 each block keeps one tensor of 4 MiB."""
    blocks = [keras.Sequential([layers.Dense(1024, "tanh"), layers.Dense(4)]) for _ in range(depth)]
    return keras.Sequential([keras.Input((4,)), *map(wrap, blocks)])


def heavy():
    """4 MiB of weights, and next to no activations."""
    return keras.Sequential([keras.Input((1024,)), layers.Dense(1024, use_bias=False)])


def small(*middle):
    return keras.Sequential([keras.Input((4,)), layers.Dense(8), *middle, layers.Dense(3, "softmax")])


def test_the_peak_is_the_activations_and_shows_a_saving():
    # The executor may put off weight gradients, each of which then holds one more such tensor.
    assert 32 * MIB < zoo.profile(chain(), 1024).peak_bytes < 68 * MIB
    assert zoo.profile(chain(wrap=zoo.Recompute), 1024).peak_bytes < 16 * MIB


@pytest.mark.tensorflow
def test_the_peak_counts_weights_gradients_and_optimizer_state():
    model = heavy()
    report = zoo.profile(model, 2)
    assert report.peak_bytes == pytest.approx(8 * MIB, rel=0.05)
    assert (report.optimizer, report.held_bytes) == (None, 4 * MIB)
    assert "no optimizer" in str(report)
    model.compile("adam", "mse")
    report = zoo.profile(model, 2)
    assert (report.optimizer, report.held_bytes) == ("Adam", pytest.approx(12 * MIB, rel=0.01))
    assert report.peak_bytes > 16 * MIB
    assert zoo.profile(model, 2, optimizer="sgd").held_bytes == pytest.approx(4 * MIB, rel=0.01)


@pytest.mark.tensorflow
def test_the_peak_ignores_what_else_is_or_was_in_the_process():
    """XLA takes one buffer, and the allocator would count the whole of a hole of up to twice its size."""
    model = chain()
    model.compile(None, jit_compile=True)
    step = trace_step(model, 1024)
    assert step.xla
    fresh = measure_in_child(step).peak_bytes
    hole, _neighbour = (tf.ones((int(1.7 * fresh) // 4,)) for _ in range(2))
    del hole
    assert step.measure().peak_bytes == pytest.approx(fresh, rel=0.03)


def test_the_model_and_its_optimizer_are_left_as_they_were():
    class Schedule(keras.optimizers.schedules.LearningRateSchedule):  # has no config
        def __call__(self, step):
            return 0.1

    model = small(layers.BatchNormalization(), layers.Dropout(0.5))
    model.compile(keras.optimizers.Adam(Schedule()), "sparse_categorical_crossentropy")
    zoo.profile(model, 4)
    assert not model.optimizer.built

    model.train_on_batch(np.random.default_rng(0).random((4, 4)), np.arange(4) % 3)
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    before = [variable.numpy().tolist() for variable in variables]
    zoo.profile(model, 4)
    assert [variable.numpy().tolist() for variable in variables] == before


def test_the_update_is_real_even_with_loss_scaling():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, dtype="mixed_float16")])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**40)
    step = trace_step(model, 4, optimizer=optimizer)
    step.run(step.batch())
    assert model.layers[0].bias.numpy().any()


@pytest.mark.tensorflow
def test_a_models_own_train_step_is_what_runs():
    class Wasteful(keras.Sequential):
        def train_step(self, data):
            return {**super().train_step(data), "waste": tf.reduce_max(tf.random.uniform((5 * MIB,)))}

    model = Wasteful([keras.Input((4,)), layers.Dense(3)])
    model.compile("adam", "mse")
    assert zoo.profile(model, 4).peak_bytes > 20 * MIB
    assert model.optimizer.iterations.numpy() == 0
    assert zoo.profile(model, 4, loss="mae").peak_bytes > 20 * MIB


def test_nested_integer_inputs_and_a_loss_for_each_output():
    inputs = {"ids": keras.Input((None,), dtype="int32", name="ids"), "extra": keras.Input((2,), name="extra")}
    words = layers.GlobalAveragePooling1D()(layers.Embedding(10, 256)(inputs["ids"]))
    joined = layers.Concatenate()([words, inputs["extra"]])
    model = keras.Model(inputs, {"kind": layers.Dense(5, "softmax")(joined), "size": layers.Dense(2)(joined)})
    model.compile("sgd", {"kind": "sparse_categorical_crossentropy", "size": "mse"})
    sample = {"ids": np.ones((3, 256), "int64"), "extra": np.ones((3, 2))}
    for given in ({"input_shape": (256,)}, {"input_shape": {"ids": (256,), "extra": (2,)}}, {"sample": sample}):
        assert 4 * MIB < zoo.profile(model, 16, steps=1, **given).peak_bytes < 13 * MIB


def test_a_subclassed_model_needs_a_shape_or_a_sample():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1024)

        def call(self, x):
            return self.dense(x)

    with pytest.raises(ValueError, match="does not declare its inputs"):
        zoo.profile(Net())
    assert zoo.profile(Net(), 2, input_shape=(255,)).held_bytes == MIB


def test_a_users_loss_gets_class_indices_although_values_would_broadcast_for_one_example():
    def loss(labels, logits):
        return keras.ops.sum(keras.ops.one_hot(keras.ops.cast(labels, "int32"), 3) * logits, -1)

    assert zoo.profile(small(), 4, loss=loss, steps=1).peak_bytes


def test_targets_that_cannot_be_made_up_are_asked_for():
    def loss(targets, outputs):
        return keras.ops.matmul(targets, np.ones((7, 3), "float32")) - outputs

    with pytest.raises(ValueError, match="Give targets="):
        zoo.profile(small(), 4, loss=loss)
    assert zoo.profile(small(), 4, loss=loss, targets=np.ones((1, 7))).peak_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"'images' has the shape \(None, None, 3\).*input_shape="),
        ({"input_shape": (1, 8, 8, 3)}, "Leave out the batch axis"),
        ({"input_shape": (0, 8, 3)}, "above 0"),
        ({"input_shape": (8, 8, 3), "sample": np.ones((1, 8, 8, 3))}, "not both"),
        ({"sample": np.ones((0, 8, 8, 3))}, "first axis is the batch"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_arguments(arguments, message):
    model = keras.Sequential([keras.Input((None, None, 3), name="images"), layers.Conv2D(2, 1)])
    with pytest.raises(ValueError, match=message):
        zoo.profile(model, **arguments)


NOTEBOOK = """
import json, sys, keras, numpy as np, tensorflow as tf, zoo
from zoo.backend import allocator

class Wide(keras.Layer):
    def call(self, x):
        tf.print("a layer may print", output_stream=sys.stdout)
        return keras.random.dropout(keras.ops.tanh(keras.ops.tile(x, (1, 1024))), 0.1)

words = keras.Input((), dtype="string")
x = keras.layers.Embedding(3, 4)(keras.layers.StringLookup(vocabulary=["a", "b"])(words))
model = keras.Model(words, keras.layers.Dense(1)(Wide()(x)))
report = zoo.profile(model, 256, sample=np.array(["a", "b"]), optimizer="adam")
print(json.dumps([allocator.is_metered(), report.peak_bytes]))
"""


@pytest.mark.tensorflow
@pytest.mark.slow
def test_without_the_allocator_a_child_measures_layers_from_a_notebook():
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPU_ALLOCATOR_USE_BFC"}
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    metered, peak = json.loads(done.stdout)
    assert not metered
    assert 8 * MIB < peak < 32 * MIB  # a few tensors of 4 MiB


@pytest.mark.tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_a_cap_is_hard(onednn, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    step = trace_step(chain(), 4096, optimizer="adam")
    with pytest.raises(MemoryError, match=r"64\.0 MiB"):
        measure_in_child(step, cap="64MiB")


@pytest.mark.tensorflow
def test_python_operations_cannot_go_to_a_child():
    model = small(layers.Lambda(lambda x: tf.ensure_shape(tf.py_function(tf.abs, [x], x.dtype), x.shape), (8,)))
    with pytest.raises(ValueError, match="TF_CPU_ALLOCATOR_USE_BFC"):
        measure_in_child(trace_step(model, 2))
