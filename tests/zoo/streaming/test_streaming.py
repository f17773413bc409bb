"""`zoo.stream` gives the whole image's results, from tiles."""

import hypothesis
import keras
import pytest
from hypothesis import strategies as st
from keras import layers

import zoo
from tests.backends import tf
from tests.networks import activation_peak, assert_close, assert_same, in_mode, normal, precision


def frozen(model):
    for layer in model._flatten_layers():
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
            layer.moving_mean.assign(0.1 * normal(*layer.moving_mean.shape))
            layer.beta.assign(0.1 * normal(*layer.beta.shape, seed=1))
    return model


def small_resnet(width=4):
    images = keras.Input((None, None, 3))
    x = zoo.blocks.conv_norm(images, 4 * width, 5, "stem", stride=2)
    x = layers.MaxPooling2D(3, 2, "same")(x)
    for index, stride in enumerate((1, 2, 1)):
        x = zoo.blocks.bottleneck(x, width, f"block{index}", stride=stride)
    return frozen(keras.Model(images, layers.Dense(2)(layers.GlobalAveragePooling2D(name="pool")(x))))


@pytest.mark.parametrize(
    ("mode", "size"),
    [*zip(("eager", "graph", "xla"), [(53, 70), (101, 64), (67, 91)], strict=True), ("eager", (9, 120))],
)
def test_it_equals_the_whole_image(mode, size):
    plain = small_resnet()
    assert_same(zoo.stream(plain, 24, until="block1_out"), normal(2, *size, 3), mode, plain)


@pytest.mark.tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_one_trace_serves_every_size(xla):
    early = [zoo.blocks.Conv(8, 3, activation="tanh"), layers.AveragePooling2D(3, 2, "same"), layers.Conv2D(2, 3, 2)]
    plain = keras.Sequential([keras.Input((None, None, 3)), *early])

    def gradients(model):
        @tf.function(input_signature=[tf.TensorSpec((None, None, None, 3))], jit_compile=xla)
        def compute(x):
            with tf.GradientTape() as tape:
                y = model(x, training=True)
            return y, tape.gradient(y, model.trainable_weights)

        return [compute(normal(1, *size, 3)) for size in [(20, 17), (95, 66)]]

    assert_close(gradients(zoo.stream(plain, 32)), gradients(plain))


LAYERS = st.one_of(
    st.builds(
        lambda kind, size, strides, padding: kind(size, strides=strides, padding=padding),
        st.sampled_from(
            [lambda *a, **k: layers.Conv2D(2, *a, activation="tanh", **k), layers.AveragePooling2D, layers.MaxPooling2D]
        ),
        st.tuples(st.integers(1, 4), st.integers(1, 4)),
        st.sampled_from([1, 1, 2, (2, 1), 3]),
        st.sampled_from(["same", "valid"]),
    ),
    st.builds(lambda rate: layers.DepthwiseConv2D(3, dilation_rate=rate, padding="same"), st.integers(1, 2)),
    st.builds(layers.ZeroPadding2D, st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 2)),
)


@hypothesis.settings(max_examples=20, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    st.lists(LAYERS, min_size=1, max_size=3), st.integers(44, 70), st.integers(44, 70), st.integers(16, 30)
)
def test_any_padding_stride_and_size_has_no_seam(parts, height, width, tile):
    plain = keras.Sequential([keras.Input((None, None, 2)), layers.Conv2D(2, 2), *parts, layers.Dense(2, name="last")])
    assert_same(zoo.stream(plain, tile, until="last"), normal(1, height, width, 2), "eager", plain)


@pytest.mark.parametrize("policy", [True, "memory", ["stem_relu", "block2_1_relu"]], ids=str)
def test_with_a_policy_for_the_later_layers_in_either_order(policy):
    plain = small_resnet()
    model = zoo.stream(zoo.checkpoint(plain, policy), 24)
    assert model.plan == zoo.checkpoint(zoo.stream(plain, 24), policy).plan
    actions = [row.action.split()[0] for row in model.plan.rows]
    assert "stream" in actions
    assert "recompute" in actions
    assert_same(model, normal(1, 50, 61, 3), reference=plain)


def test_densenet_in_mixed_precision():
    with precision("mixed_bfloat16"):
        plain = frozen(zoo.densenet_cifar(10, 4, input_shape=(None, None, 3)))
    assert_same(zoo.stream(plain, 16), normal(1, 37, 42, 3), reference=plain)


def test_a_nested_backbone_of_fixed_size():
    images = keras.Input((40, 40, 3))
    backbone = keras.Sequential([keras.Input((40, 40, 3)), layers.Conv2D(8, 3), layers.MaxPooling2D(4)])
    plain = keras.Model(images, layers.Flatten()(backbone(layers.Rescaling(0.5)(images) - 1.0)))
    assert_same(zoo.stream(plain, 12), normal(1, 40, 40, 3), reference=plain)


@pytest.mark.tensorflow
def test_second_order():
    plain = keras.Sequential([keras.Input((20, 20, 1)), layers.Conv2D(4, 3, activation="tanh"), layers.Conv2D(1, 3, 2)])
    x = tf.constant(normal(1, 20, 20, 1))

    def penalty(model):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = model(x, training=True) ** 2
            loss = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(loss, model.weights)

    model = zoo.stream(plain, 8)
    for mode in ("eager", "graph"):
        assert_close(in_mode(lambda: penalty(model), mode)(), penalty(plain))


@pytest.mark.parametrize("xla", [False, True])
def test_full_size_activations_never_exist(xla):
    early = [zoo.blocks.Conv(64, 1, activation="relu"), layers.AveragePooling2D(8), zoo.blocks.Conv(4, 3)]
    model = zoo.stream(keras.Sequential([keras.Input((512, 768, 3)), *early]), 64)
    first = 512 * 768 * 64 * 4  # the bytes of the first convolution's output
    assert activation_peak(model, 1, xla=xla) < first / 3


@pytest.mark.tensorflow
def test_it_is_saved_fitted_and_exported(tmp_path):
    plain, x = small_resnet(), normal(2, 45, 50, 3)
    zoo.stream(zoo.checkpoint(plain), 24).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert (model.policy, model.tiling.tile) == (True, 24)
    for each in (model, plain):
        each.compile("sgd", "mse", run_eagerly=each is plain)
        each.fit(x, normal(2, 2), batch_size=1, shuffle=False, verbose=0)
    assert_close(model.get_weights(), plain.get_weights())
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close(exported.serve(x), plain(x))


def test_a_norm_may_be_unfrozen_later_unless_it_is_in_a_dense_block():
    plain, x = small_resnet(), normal(1, 40, 32, 3)
    model = zoo.stream(plain, 32, until="stem_relu")
    plain.get_layer("stem_bn").trainable = True
    assert_same(model, x, reference=plain)
    dense = frozen(zoo.densenet_cifar(10, 4, input_shape=(None, None, 3)))
    model = zoo.stream(dense, 32, until="pool2_pool")
    for norm in zoo.blocks.batch_norms(dense):
        norm.trainable = True
    with pytest.raises(zoo.NotReplayableError, match=r"Cannot stream 'conv2_block1_concat'.*frozen"):
        model(x, training=True)
    with pytest.raises(ValueError, match="as far as 'pool2_pool': 'conv2_block1_concat' has a batch norm"):
        zoo.stream(dense, until="pool2_pool")
    with pytest.raises(ValueError, match="end of a block"):
        zoo.stream(plain, until="block0_1_relu")
    with pytest.raises(ValueError, match="tile must be"):
        zoo.stream(plain, 0)


@pytest.mark.slow
@pytest.mark.parametrize("build", [zoo.resnet50, zoo.densenet121, keras.applications.ResNet50])
def test_full_size_networks(build):
    plain = frozen(build(weights=None, include_top=False, pooling="avg"))
    assert_same(zoo.stream(zoo.checkpoint(plain), 128), normal(1, 301, 262, 3), reference=plain)


@pytest.mark.slow
def test_a_frozen_resnet_is_streamed_as_far_as_in_the_release():
    """Each block that the run leaves out holds another 184 MiB of an image of 3000×4000."""
    plain = frozen(zoo.resnet50(input_shape=(3000, 4000, 3)))
    assert zoo.stream(zoo.checkpoint(plain), 768).plan.rows[0].layers.endswith("conv4_block4_out")
