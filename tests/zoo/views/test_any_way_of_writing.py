"""A model saves the same memory however its blocks are packed into layers."""

import warnings

import keras
import pytest
from keras import layers, ops

import zoo
from benchmarks import stock
from tests.backends import tf
from tests.networks import assert_same, normal
from zoo.backend import inventory
from zoo.memory import trace_step
from zoo.views.model import Checkpointed


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.widen, self.narrow = layers.Dense(32, "tanh", name="widen"), layers.Dense(8, name="narrow")

    def call(self, x):
        return x + self.narrow(ops.sin(self.widen(x)))


class Encoder(keras.Layer):
    def __init__(self, blocks):
        super().__init__(name="encoder")
        self.blocks = blocks

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def blocks(count=9):
    return [Block(name=f"block{index}") for index in range(count)]


def model_of(*parts):
    return keras.Sequential([keras.Input((8,)), *parts])


def kept_bytes(model):
    step = trace_step(model, 4, input_shape=(8,))
    return sum(x.bytes for x in inventory.activations(step.function, step.symbols(4)) if x.is_kept)


PACKINGS = {
    "in one layer": lambda parts: model_of(Encoder(parts)),
    "in layers inside a layer": lambda parts: model_of(Encoder([Encoder(parts[:4]), Encoder(parts[4:])])),
    "in Keras's Pipeline": lambda parts: model_of(layers.Pipeline(parts)),
    "in a subclassed model": lambda parts: stock.Flat([model_of(Encoder(parts))]),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_blocks_keep_what_flat_ones_do(packing):
    parts = blocks()
    flat, packed = model_of(*parts), PACKINGS[packing](parts)
    assert kept_bytes(zoo.checkpoint(packed)) == kept_bytes(zoo.checkpoint(flat)) < 0.4 * kept_bytes(flat)
    assert_same(zoo.checkpoint(packed), normal(4, 8), reference=packed)


def test_a_name_can_be_that_of_any_sublayer():
    plain = model_of(Encoder(blocks(3)))
    model = zoo.checkpoint(plain, ["block0", "block2/widen"])
    ends = [row.layers.split(" to ")[-1] for row in model.plan.rows]
    assert ends == ["encoder/block0", "encoder/block2/widen", "encoder/block2"]
    assert_same(model, normal(4, 8), reference=plain)


def test_a_name_inside_a_composite_layer_opens_it():
    plain = keras.Sequential([keras.Input((4, 4, 3)), zoo.blocks.DenseBlock(3, 2, name="dense")])
    model = zoo.checkpoint(plain, ["dense_block2_1_conv"])
    assert model.plan.rows[0].layers.endswith("dense/dense_block2_1_conv")
    assert_same(model, normal(2, 4, 4, 3), reference=plain)


def test_a_name_at_which_nothing_can_end_is_refused():
    with pytest.raises(ValueError, match=r"No segment can end at 'widen'.*zoo\.Recompute"):
        zoo.checkpoint(model_of(zoo.Recompute(Block()), layers.Dense(8)), ["widen"])


def test_a_name_can_be_that_of_an_operation_or_of_a_layer_on_integers():
    tokens = keras.Input((2, 2), dtype="int32")
    x = ops.sin(Block()(layers.Embedding(4, 8)(layers.Flatten(name="flat")(tokens))))
    name = x._keras_history.operation.name
    model = zoo.checkpoint(keras.Model(tokens, Block()(x)), ["flat", name])
    assert model.plan.rows[0].layers.endswith(name)


@keras.saving.register_keras_serializable("tests")
class Eager(layers.Identity):
    def call(self, x):
        return x * float(x.numpy().ndim)


@pytest.mark.tensorflow
def test_a_saved_budget_opens_although_a_layer_cannot_be_traced():
    config = zoo.checkpoint(model_of(layers.Dense(8), layers.Identity()), zoo.Budget("1GiB", 4)).get_config()
    config["model"] = keras.saving.serialize_keras_object(model_of(layers.Dense(8), Eager()))
    with pytest.warns(UserWarning, match='Using "memory" instead'):
        assert Checkpointed.from_config(config).policy == "memory"


@pytest.mark.tensorflow
def test_a_layer_that_cannot_be_traced_is_named():
    plain = model_of(*blocks(4), Eager(name="eager"), layers.Dense(2))
    model = zoo.checkpoint(plain)
    assert "cost is unknown, since tracing 'eager' raised AttributeError" in str(model.plan)
    assert_same(model, normal(4, 8), "eager", plain)
    with pytest.raises(ValueError, match="Cannot tell how much memory this model needs, since tracing 'eager'"):
        zoo.checkpoint(plain, zoo.Budget("1GiB", 4))


def test_a_loop_whose_body_is_recomputed_gets_no_warning():
    class Rollout(keras.Model):
        def __init__(self):
            super().__init__()
            self.step, self.built = model_of(*blocks(2)), True

        def call(self, x):
            return ops.fori_loop(0, 4, lambda _, x: self.step(x), x)

    plain = Rollout()
    plain.build((None, 8))
    plain(normal(4, 8))
    with warnings.catch_warnings(action="error", category=zoo.KeptLayerWarning):
        model = zoo.checkpoint(plain)
    assert_same(model, normal(4, 8), reference=plain)


@pytest.mark.tensorflow
def test_a_table_of_constants_is_not_made_again_for_each_replay():
    """TensorFlow would work out each copy beforehand, and hold them all."""

    class Positions(keras.Layer):
        def call(self, x):
            table = tf.broadcast_to(tf.range(8)[::-1], tf.shape(x))
            return ops.tanh(tf.gather(ops.sin(x), table, batch_dims=1))

    plain = model_of(*(layer for _ in range(8) for layer in (layers.Dense(8), Positions())))
    model = zoo.checkpoint(plain)
    copies = [op for op in trace_step(model, 4).function.graph.get_operations() if op.name.startswith("replay/")]
    assert "GatherV2" in {op.type for op in copies}
    assert "BroadcastTo" not in {op.type for op in copies}
    assert_same(model, normal(4, 8), reference=plain)
