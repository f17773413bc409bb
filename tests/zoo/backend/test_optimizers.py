"""Optimizers that hold others, in the meter, a budget and a dry run."""

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from tests.distributed import optimizers
from tests.networks import normal
from zoo.backend import keras_training
from zoo.memory import trace_step
from zoo.step import workload


class LazyWrapper(optimizers.Wrapper):
    """It leaves the inner optimizer to build itself at the first update."""

    build = keras.Optimizer.build


HOLDERS = {**optimizers.HOLDERS, "lazy wrapper": lambda: LazyWrapper(optimizers.clipped())}
KERNEL, BIAS = 4 * 2 * 64, 4 * 64  # bytes
each_holder = pytest.mark.parametrize("name", HOLDERS)


def compiled(optimizer):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(64)])
    model.compile(optimizer, "mse")
    return model


def values(model):
    return [variable.numpy().tolist() for variable in (*model.weights, *keras_training.state_of(model.optimizer))]


def state_bytes(name):
    return KERNEL + (2 if "multi" in name else 1) * BIAS


@pytest.mark.tensorflow
@each_holder
@pytest.mark.parametrize("used", [False, True], ids=["new", "used and distributed"])
def test_the_meter_holds_its_state_and_leaves_the_users_alone(name, used):
    model = compiled(zoo.distribute.DistributedOptimizer(HOLDERS[name]()) if used else HOLDERS[name]())
    if used:
        model.train_on_batch(normal(2, 2), normal(2, 64))
    before = values(model)
    step = trace_step(model, 4)
    assert sum(v.numpy().nbytes for v in step.variables if len(v.shape)) == KERNEL + BIAS + state_bytes(name)
    step.run(step.batch())
    assert values(model)[2:] == before[2:]
    assert 0 < np.abs(model.weights[0].numpy() - before[0]).max() < 1e-4


@each_holder
def test_a_budget_counts_the_state_of_each_weight(name):
    model = compiled(HOLDERS[name]())
    copies = workload.resolved(zoo.Budget("1GiB", 4), model).workload.optimizer_copies
    assert 0 <= copies * (KERNEL + BIAS) - state_bytes(name) < BIAS / 4  # counters and learning rates
    assert not any(each.built for each in keras_training.with_held([model.optimizer]))


def test_counting_the_state_allocates_none_of_it():
    state = keras_training.state_for(LazyWrapper(keras.optimizers.Adam()), compiled("sgd").weights)
    assert [variable._value for variable in state if variable.ndim] == [None] * 4


@pytest.mark.tensorflow
@each_holder
def test_a_dry_run_updates_nothing_whichever_optimizer_is_called(name):
    model = compiled(HOLDERS[name]())
    model.train_on_batch(normal(2, 2), normal(2, 64))
    called, before = keras_training.with_held([model.optimizer]), values(model)
    gradients = [keras.ops.ones(weight.shape) for weight in model.weights]
    with keras_training.intercepting_updates(model) as pairs:
        for optimizer in called:
            optimizer.apply(gradients, trainable_variables=model.weights)
            optimizer.apply_gradients(zip(gradients, model.weights, strict=True))
    assert len(pairs) == 4 * len(called) > 4
    assert values(model) == before
