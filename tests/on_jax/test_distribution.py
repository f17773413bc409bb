"""`keras.distribution` on four devices of the CPU."""

import jax
import keras
import numpy as np
import pytest
from keras import distribution, layers

import zoo
from tests.networks import normal
from tests.on_jax.steps import assert_trains_alike, step_of


def in_parallel(kind):
    if kind == "data":
        return distribution.DataParallel()
    layouts = distribution.LayoutMap(distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices()))
    layouts["wide.*kernel"], layouts["narrow.*kernel"] = (None, "model"), ("model", None)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.fixture(params=["data", "model"])
def spread(request):
    assert jax.device_count() == 4
    distribution.set_distribution(in_parallel(request.param))
    yield distribution.distribution()
    distribution.set_distribution(None)


def bytes_on_a_device(model, spread, *data):
    placed = [jax.device_put(each, spread.get_data_layout(each.shape).backend_layout) for each in data]
    return step_of(model, tuple(placed)).lower().compile().memory_analysis().temp_size_in_bytes


def test_norms_and_dropout_are_exact_and_each_device_saves_memory(spread):
    x = rows = keras.Input((64, 16))
    for index in range(8):
        y = layers.Dense(128, name=f"wide{index}")(x)
        y = layers.Dropout(0.1)(layers.Activation("tanh")(layers.BatchNormalization()(y)))
        x = x + layers.Dense(16, name=f"narrow{index}")(y)
    plain, data = keras.Model(rows, x), (normal(32, 64, 16), normal(32, 64, 16, seed=1))
    model = zoo.checkpoint(zoo.distribute.synchronize_norms(plain))
    assert_trains_alike(plain, model, *data)
    assert len(plain.get_layer("wide0").kernel.value.sharding.device_set) == 4
    assert bytes_on_a_device(model, spread, *data) < 0.5 * bytes_on_a_device(plain, spread, *data)
    with pytest.raises(ValueError, match="spread over several replicas"):
        zoo.profile(model)


def test_tiles_are_exact_and_each_device_holds_only_its_own(spread, monkeypatch):
    monkeypatch.setattr("zoo.backend.row_sizes.LOGITS_IN_TILE", 2**18)
    tokens = keras.Input((2048,), dtype="int32")
    x = layers.Embedding(1024, 8, "random_normal")(tokens)
    x = x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    plain = keras.Model(tokens, layers.Dense(1024, name="wide")(x))
    model, text = zoo.checkpoint(plain, "memory"), np.random.default_rng(0).integers(0, 1024, (4, 2048), "int32")
    assert_trains_alike(plain, model, text, text, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert bytes_on_a_device(model, spread, text, text) < 0.3 * bytes_on_a_device(plain, spread, text, text)
