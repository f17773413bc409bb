"""`zoo.stream` through live norms, decoders and volumes gives the whole image's results."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import zoo
from tests.backends import tf
from tests.networks import assert_close, assert_same, in_mode, normal, outputs_and_gradients, precision
from tests.stage import NORMS, stage
from zoo.backend import allocator, bytes_of
from zoo.blocks import BatchNorm, InstanceNorm


def is_tiled(model):
    return any(row.action.startswith("stream") for row in model.plan.rows)


@pytest.mark.parametrize(
    ("norm", "axes", "mode"),
    [
        *(("batch", 2, "graph"), ("batch", 3, "xla"), ("batch", 2, "eager")),
        *(("group", 2, "xla"), ("group", 3, "graph"), ("instance", 2, "graph")),
    ],
)
def test_each_norm_equals_the_whole_image(norm, axes, mode):
    random = np.random.default_rng([len(norm), axes, len(mode)])
    keras.utils.set_random_seed(0)
    plain, x = stage(NORMS[norm], axes), normal(2, *random.integers(17, 44 if axes == 2 else 22, axes), 2)
    assert_same(zoo.stream(plain, int(random.integers(6, 10)) * (3 if mode == "eager" else 1), "last"), x, mode, plain)


DECODERS = [
    lambda r: layers.Conv2DTranspose(
        2, r.integers(1, 6, 2).tolist(), r.integers(1, 4, 2).tolist(), "same", use_bias=False
    ),
    lambda r: layers.Conv2DTranspose(
        2, r.integers(1, 6, 2).tolist(), r.integers(1, 4, 2).tolist(), "valid", use_bias=False
    ),
    lambda r: layers.UpSampling2D(r.integers(1, 4, 2).tolist(), interpolation=r.choice(["nearest", "bilinear"])),
    lambda r: layers.Conv2D(2, int(r.integers(1, 5)), r.integers(1, 4, 2).tolist(), r.choice(["same", "valid"])),
    lambda r: zoo.blocks.ReflectionPadding(int(r.integers(1, 5))),
    lambda r: lambda x: ops.pad(x, [(0, 0), *r.integers(0, 4, (2, 2)).tolist(), (0, 0)], "symmetric"),
    lambda r: layers.Cropping2D(r.integers(0, 3, (2, 2)).tolist()),
    lambda _: zoo.blocks.UpConv(2),
    lambda _: InstanceNorm(),
]


@pytest.mark.parametrize("seed", range(12))
def test_any_decoder_has_no_seam(seed):
    random = np.random.default_rng(seed)
    x = images = keras.Input((None, None, 2))
    for choice in (seed % len(DECODERS), *random.integers(0, len(DECODERS), 2)):
        x = DECODERS[choice](random)(x)
    plain, x = keras.Model(images, layers.Dense(2, name="last")(x)), normal(1, *random.integers(45, 60, 2), 2)
    assert_same(zoo.stream(plain, int(random.integers(12, 30)), "last"), x, "graph", plain)


def test_a_large_mean_and_half_precision_lose_nothing():
    x = 3000 + normal(1, 40, 50, 2)
    model = zoo.stream(keras.Sequential([keras.Input((None, None, 2)), InstanceNorm(name="norm")]), 8, "norm")
    wide = x.astype("float64")
    np.testing.assert_allclose(model(x), (wide - wide.mean((1, 2))) / wide.std((1, 2)), atol=2e-3)
    with precision("mixed_float16"):  # whose squares would overflow
        plain = keras.Sequential([keras.Input((None, None, 2)), BatchNorm(name="norm")])
    assert_same(zoo.stream(plain, 8, "norm"), 300 + 30 * normal(2, 40, 50, 2), "graph", plain)


@pytest.mark.tensorflow
def test_second_order_goes_through_the_statistics():
    parts = [layers.Conv2D(2, 3), InstanceNorm(), layers.Activation("tanh"), layers.Dense(1, name="last")]
    plain, x = keras.Sequential([keras.Input((12, 12, 1)), *parts]), tf.constant(normal(1, 12, 12, 1))

    def penalty(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(outputs_and_gradients(model, x)[1][0] ** 2)
        return tape.gradient(loss, model.weights[:3])

    model = zoo.stream(plain, 5, "last")
    for mode in ("eager", "graph"):
        assert_close(in_mode(lambda: penalty(model), mode)(), penalty(plain), 1e-4)


@pytest.mark.parametrize(
    ("shape", "norm", "policy"), [((37, 50, 1), "batch", "memory"), ((19, 17, 22, 1), "group", True)]
)
def test_a_u_net_tiles_its_decoder(shape, norm, policy):
    plain = zoo.unet((*[None] * (len(shape) - 1), 1), filters=2, depth=1, norm=norm)
    model = zoo.stream(zoo.checkpoint(plain, policy), 12)
    runs = [row.layers for row in model.plan.rows if row.action.startswith("stream")]
    assert "up1" in runs[-1]
    assert_same(model, normal(2, *shape), "graph", plain)


def test_a_budget_finds_tiles_and_keeps_to_its_limit():
    parts = [layers.Dense(64), InstanceNorm(), layers.ReLU(), layers.Dense(1)]
    plain, step = keras.Sequential([keras.Input((768, 768, 1)), *parts]), {"optimizer": "sgd", "loss": "mse"}
    one = 768 * 768 * 64 * 4  # the bytes of one activation
    model = zoo.checkpoint(plain, zoo.Budget(1.3 * one, 1, **step))
    assert is_tiled(model)
    assert zoo.profile(model, 1, steps=1, **step).peak_bytes < 1.3 * one


@pytest.mark.tensorflow
def test_a_runs_output_is_filled_in_place():
    plain = keras.Sequential([keras.Input((512, 512, 32)), InstanceNorm(name="norm")])
    x = tf.constant(normal(1, 512, 512, 32))
    forward = tf.function(zoo.stream(plain, 64, "norm"))
    forward(x)
    with allocator.one_free_block(2**30):
        allocator.reset_peak()
        before = allocator.in_use()
        forward(x)
        assert allocator.peak() - before < 1.5 * bytes_of(x)


def test_a_gan_streams_each_network(tmp_path):
    plain = zoo.cyclegan(filters=2, depth=1, pool_size=0)
    zoo.stream(zoo.checkpoint(plain), 32).save(tmp_path / "gan.keras")
    model, x = keras.models.load_model(tmp_path / "gan.keras"), normal(1, 45, 70, 3)
    assert all(map(is_tiled, (model, model.generator_ab, model.discriminator_a)))
    assert_same(model.generator_ab, x, "graph", plain.generator_ab)
    assert zoo.checkpoint(model, "memory").generator_ba.policy == "memory"


def test_errors_name_the_layer_and_the_way_out():
    with pytest.raises(ValueError, match=r"Tiles of 2 are too small for 'last'.*a tile of at least"):
        zoo.stream(stage(InstanceNorm, 2), 2, "last")
    with pytest.raises(ValueError, match=r"Nothing can be streamed: 'noise' draws a random mask.*replace that layer"):
        zoo.stream(keras.Sequential([keras.Input((9, 9, 1)), layers.Dropout(0.1, name="noise")]))
    images, one = keras.Input((9, 9, 1)), keras.Input((9, 9, 1), batch_size=1)
    with pytest.raises(ValueError, match="'sum' spreads one example over the batch"):
        zoo.stream(keras.Model([one, images], layers.Add(name="sum")([one, images])), until="sum")
    masked = keras.Sequential([images, layers.Masking(), layers.Dense(32, "relu"), layers.Dense(1)])
    with pytest.raises(ValueError, match="Nothing can be streamed"):  # tiles would lose the mask
        zoo.stream(masked, 4)
    plain = keras.Model(images, layers.BatchNormalization(name="norm")(images, training=False))
    with pytest.raises(ValueError, match="'norm': it is called with its own `training`"):
        zoo.stream(plain, until="norm")


@pytest.mark.tensorflow
def test_verify_passes_tiles_whose_rounding_tips_a_relu():
    def block(x, width):
        return layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))

    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, 1))
    skip = block(block(image, 8), 8)
    deep = layers.UpSampling2D()(block(layers.MaxPooling2D()(skip), 16))
    plain = keras.Model(image, layers.Conv2D(2, 1)(block(layers.Concatenate()([skip, deep]), 8)))
    report = zoo.verify(zoo.stream(plain, 64), np.random.default_rng(0).random((1, 384, 384, 1), dtype="float32"))
    assert report.ok, report


def test_the_plan_shows_what_a_run_would_hold_whole():
    parts = [layers.Conv2D(16, 1), layers.Activation("tanh"), layers.Conv2D(1, 1, name="last")]
    plan = zoo.stream(keras.Sequential([keras.Input((None, None, 1)), *parts]), 64, "last").plan
    [row], channel = plan.rows, 32 * 256 * 256 * 4
    assert (row.plain_bytes, row.held_bytes) == (17 * channel, channel)
    assert "at batch 32 and 256 for each open size" in str(plan)
