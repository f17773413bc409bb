"""Random graphs of layers under random policies equal the plain model."""

import warnings

import hypothesis
import keras
import pytest
from hypothesis import strategies as st
from keras import layers, ops

import zoo
from tests.networks import assert_same, normal
from zoo.views.model import with_policy

WIDTH = 4
UNARY = [
    lambda: layers.Dense(WIDTH, "tanh"),
    lambda: layers.Dense(WIDTH, activity_regularizer="l2"),
    lambda: layers.Conv1D(WIDTH, 2, padding="same"),
    lambda: layers.Dense(WIDTH, trainable=False),
    layers.BatchNormalization,
    lambda: layers.BatchNormalization(trainable=False),
    layers.LayerNormalization,
    lambda: layers.Dropout(0.3),
    lambda: layers.GaussianNoise(0.1),
    lambda: keras.Sequential([layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(WIDTH)]),
    lambda: zoo.Recompute(layers.Dense(WIDTH, "gelu")),
    lambda: ops.sin,
]
BINARY = [
    lambda a, b: layers.Add()([a, b]),
    lambda a, b: a * ops.sigmoid(b),
    lambda a, b: layers.Dense(WIDTH)(layers.Concatenate()([a, b])),
    lambda a, b: layers.MultiHeadAttention(2, 2, dropout=0.2)(a, b),
    lambda a, b: a + ops.stop_gradient(b),
]


@st.composite
def models(draw):
    inputs = [keras.Input((3, WIDTH)) for _ in range(draw(st.integers(1, 2)))]
    tensors, made = [*inputs, layers.Dense(WIDTH)(sum(inputs))], []

    def pick(items):
        return items[draw(st.integers(0, len(items) - 1))]

    for _ in range(draw(st.integers(4, 12))):
        kind = draw(st.sampled_from(["new", "new", "join", "again"]))
        if kind == "join":
            tensors.append(pick(BINARY)(tensors[-1], pick(tensors)))
            continue
        made.append(pick(made) if kind == "again" and made else pick(UNARY)())
        tensors.append(made[-1](tensors[-1]))
    outputs = [tensors[-1], *([pick(tensors[len(inputs) : -1])] if draw(st.booleans()) else [])]
    return keras.Model(inputs, outputs)


@pytest.mark.parametrize(("mode", "examples"), [("eager", 25), ("graph", 5), ("xla", 2)])
def test_random_graphs(mode, examples):
    @hypothesis.settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.seed(1)
    @hypothesis.given(models(), st.data())
    def check(plain, data):
        names = [layer.name for layer in plain.layers if not isinstance(layer, layers.InputLayer)]
        policy = data.draw(st.sampled_from([True, "speed", "memory", "names", "budget"]))
        if policy == "names":
            policy = [names[i] for i in data.draw(st.sets(st.integers(0, len(names) - 1), min_size=1))]
        if policy == "budget":
            with pytest.raises(zoo.BudgetError) as refusal:
                with_policy(plain, zoo.Budget(1, 2**20))
            policy = zoo.Budget(refusal.value.smallest * data.draw(st.floats(1, 1.5)), 2**20)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*finds nothing in")
            model = zoo.checkpoint(plain, policy)
        assert_same(model, [normal(5, 3, WIDTH, seed=seed) for seed in range(len(plain.inputs))], mode, plain)

    keras.utils.set_random_seed(0)
    check()
