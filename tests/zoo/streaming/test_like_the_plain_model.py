"""What tiles could lose or reorder: Keras's marks on tensors, updates of state, and options of known layers."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from tests.networks import assert_close, assert_same, normal
from zoo.engine.tiled import KEY
from zoo.memory import trace_step


def conv(filters=8, activation="tanh", **options):
    return layers.Conv2D(filters, 3, padding="same", activation=activation, **options)


def assert_trains_alike(plain, model, x, y, loss):
    start, found = plain.get_weights(), []
    for each in (model, plain):
        plain.set_weights(start)
        each.compile(keras.optimizers.SGD(0.1), loss)
        value = each.fit(x, y, batch_size=len(x), shuffle=False, verbose=0).history["loss"]
        found.append((value, [new - old for new, old in zip(plain.get_weights(), start, strict=True)]))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-4)


HEADS = {
    "an activation": (lambda x: conv(1, "sigmoid")(x), "binary_crossentropy"),
    "an operation": (lambda x: layers.Identity()(ops.sigmoid(conv(1, None)(x))), "binary_crossentropy"),
    "a layer": (lambda x: layers.Softmax()(conv(2, None)(x)), "sparse_categorical_crossentropy"),
    "a layer as an activation": (lambda x: conv(2, layers.Activation("softmax"))(x), "sparse_categorical_crossentropy"),
}


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", HEADS)
def test_a_cross_entropy_finds_the_logits(name):
    """Otherwise it would clip the confident predictions, and give them no gradient."""
    (head, loss), images = HEADS[name], keras.Input((20, 20, 3))
    plain = keras.Model(images, head(conv(activation="relu")(images)))
    model = zoo.stream(plain, 8, until=plain.layers[-1].name)
    assert_trains_alike(plain, model, 100 * normal(2, 20, 20, 3), (normal(2, 20, 20, 1) > 0).astype("int32"), loss)


def test_a_callers_mask_reaches_a_streamed_norm():
    backbone = keras.Sequential([keras.Input((12, 12, 3)), layers.BatchNormalization(), conv(name="last")])
    images, x = keras.Input((12, 12, 3)), normal(2, 12, 12, 3) + 2
    x[:, 5:] = 0

    class Masked(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.masking, self.inner = layers.Masking(), inner

        def call(self, x, training=None):  # without this argument `fit` would leave the norm in inference
            return self.inner(self.masking(x), training=training)

    plain, model = Masked(backbone), Masked(zoo.stream(backbone, 8, until="last"))
    plain(images), model(images)
    assert_trains_alike(plain, model, x, normal(2, 12, 12, 8), "mse")
    np.testing.assert_allclose(backbone.layers[0].moving_mean, 0.01 * x[:, :5].mean((0, 1, 2)), rtol=1e-4)


def test_a_shared_norm_updates_its_statistics_in_the_order_of_its_calls():
    images, shared = keras.Input((16, 16, 3)), layers.BatchNormalization(momentum=0.5)
    early = layers.Dense(8)(layers.Dense(8)(layers.Dense(8)(shared(conv()(layers.BatchNormalization()(images))))))
    plain = keras.Model(images, layers.Add(name="sum")([early, shared(3 + conv()(images))]))
    assert_trains_alike(plain, zoo.stream(plain, 8, until="sum"), normal(2, 16, 16, 3), normal(2, 16, 16, 8), "mse")


@pytest.mark.parametrize(
    "activation",
    [
        lambda: layers.Softmax((1, 2)),
        lambda: layers.GroupNormalization(2),
        layers.PReLU,
        lambda: layers.ReLU(threshold=0.1),
        lambda: ops.flip,
        lambda: "hard_shrink",
    ],
)
def test_an_activation_that_is_not_known_to_be_pointwise_stays_whole(activation):
    parts = [conv(), conv(), conv(), conv(activation=activation(), name="odd"), conv(1)]
    plain, x = keras.Sequential([keras.Input((40, 40, 3)), *parts]), normal(1, 40, 40, 3)
    model = zoo.stream(plain, 8)
    assert any(row.action.startswith("stream") for row in model.plan.rows)
    assert_close(model(x), plain(x))
    with pytest.raises(ValueError, match="'odd' needs the whole image"):
        zoo.stream(plain, 8, until="odd")


def test_an_open_side_may_turn_out_to_be_broadcast():
    gain, images = keras.Input((None, None, 3)), keras.Input((None, None, 3))
    plain = keras.Model([gain, images], conv(name="last")(gain * images))
    x = [normal(1, 1, 1, 3), normal(1, 20, 17, 3)]
    assert_close(zoo.stream(plain, 8, until="last")(x), plain(x))


@pytest.mark.parametrize("until", [["a"], 1, np.ones(2)], ids=str)
def test_until_must_be_a_name(until):
    with pytest.raises(ValueError, match="until must be the name of one layer"):
        zoo.stream(keras.Sequential([keras.Input((9, 9, 3)), conv(name="a")]), 4, until)


def runs_of(model):
    return [row.layers for row in model.plan.rows if row.action.startswith("stream")]


def test_a_side_branch_does_not_break_up_the_tiles():
    x, time = image, steps = keras.Input((64, 64, 3)), keras.Input((4,))
    for _ in range(4):
        x = layers.Activation("silu")(layers.Conv2D(32, 1)(x))
        steps = layers.Dropout(0.1)(layers.Dense(4)(steps))
    x = conv(3)(x)
    alone, both = keras.Model(image, x), keras.Model([image, time], [x, steps])
    assert runs_of(zoo.stream(both, 8)) == runs_of(zoo.stream(alone, 8)) != []
    assert_same(zoo.stream(both, 8), [normal(1, 64, 64, 3), normal(1, 4)], reference=both)


def frozen_classifier(side):
    parts = [layer for _ in range(3) for layer in (conv(), conv(), layers.MaxPooling2D())]
    return keras.Sequential([keras.Input((side, side, 3)), *parts, layers.GlobalAveragePooling2D()])


def test_a_model_that_is_no_larger_than_a_tile_keeps_its_policy_and_says_so():
    model = zoo.checkpoint(frozen_classifier(32))
    with pytest.warns(zoo.KeptLayerWarning, match="No tiles of 512 would lower the peak"):
        assert zoo.stream(model, 512).plan.rows == model.plan.rows


@pytest.mark.tensorflow
def test_an_image_that_is_no_larger_than_a_tile_runs_under_the_policy():
    model = zoo.stream(zoo.checkpoint(frozen_classifier(None)), 128)

    def has_loop(side):
        operations = trace_step(model, 1, input_shape=(side, side, 3)).function.graph.get_operations()
        return any("While" in op.type for op in operations)

    assert has_loop(136) and not has_loop(128)
    assert_same(model, normal(1, 32, 32, 3))


def test_a_small_input_that_is_scaled_up_still_runs_in_tiles():
    plain = keras.Sequential([keras.Input((None, None, 3)), layers.UpSampling2D(4), conv(), conv(), conv(1)])
    assert_same(zoo.stream(plain, 32), normal(1, 20, 20, 3), reference=plain)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_weight_that_tiles_first_read_without_a_gradient_still_gets_one(mode):
    class Twice(zoo.blocks.FeedForward):
        def stages(self):
            def stage(carry):
                return {KEY: carry[KEY] * ops.sum(ops.stop_gradient(self.widen.kernel))}

            return stage, *super().stages()

    plain = keras.Sequential([keras.Input((130, 4)), Twice(8), Twice(8)])
    assert_same(zoo.checkpoint(plain, "memory"), normal(1, 130, 4), mode, plain)


def test_a_weight_that_tiles_add_to_itself():
    image, norm = keras.Input((24, 28, 3)), layers.LayerNormalization()
    plain = keras.Model(image, layers.Add(name="sum")([norm(conv(4)(image)), norm(conv(4)(image))]))
    assert_trains_alike(plain, zoo.stream(plain, 10, "sum"), normal(2, 24, 28, 3), normal(2, 24, 28, 4), "mse")
