"""A sample whose arrays differ in length is one whole batch."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from tests.networks import normal

NODES, EDGES, WIDTH = 50, 20_000, 16
GRAPH = normal(NODES, WIDTH), np.arange(2 * EDGES, dtype="int32").reshape(EDGES, 2) % NODES
MESSAGE_BYTES = EDGES * WIDTH * 4


@pytest.fixture(name="plain")
def graph_network():
    """It has an output for each node and one for each edge."""
    nodes, edges = keras.Input((WIDTH,)), keras.Input((2,), dtype="int32")
    ends = [ops.take(nodes, edges[:, at], 0) for at in (0, 1)]
    messages = layers.Dense(WIDTH, "tanh")(layers.Dense(WIDTH, "tanh")(layers.Multiply()(ends)))
    model = keras.Model([nodes, edges], [layers.Dense(1)(nodes), layers.Dense(1)(messages)])
    model.compile("sgd", ["mse", "mse"])
    return model


def test_every_edge_is_counted(plain):
    report = zoo.profile(plain, NODES, sample=GRAPH, steps=1)
    assert report.peak_bytes > 3 * MESSAGE_BYTES
    assert report.breakdown.batch == sum(x.nbytes for x in GRAPH) + 4 * (NODES + EDGES)
    assert report.peak_bytes < 1.1 * zoo.checkpoint(plain, zoo.Budget("1GiB", NODES, sample=GRAPH)).plan.peak_bytes
    assert zoo.verify(zoo.checkpoint(plain), GRAPH).ok


def test_it_has_no_other_size(plain):
    with pytest.raises(ValueError, match=r"different lengths \(50, 20000\).*Give one of those as the batch size"):
        zoo.checkpoint(plain, zoo.Budget("1GiB", 32, sample=GRAPH))
    with pytest.raises(ValueError, match="different lengths"):
        zoo.profile(plain, 2 * NODES, sample=GRAPH)
    with pytest.raises(ValueError, match=r"different lengths.*Profile samples of several sizes"):
        zoo.max_batch_size(plain, "1GiB", sample=GRAPH)
