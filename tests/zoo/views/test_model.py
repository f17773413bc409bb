"""`zoo.checkpoint` on models with a graph: the same results, in less memory."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import zoo
from benchmarks import stock
from tests.backends import ON_JAX, tf
from tests.networks import (
    MODES,
    POLICIES,
    activation_peak,
    assert_close,
    assert_same,
    chain,
    in_mode,
    mlp,
    normal,
    precision,
    residual,
)
from zoo.backend import allocator, inventory
from zoo.memory import Forecast, trace_step

X, Y = normal(22, 8, 8, 3), normal(22, 4, seed=1)


@pytest.mark.parametrize(
    ("policy", "mode"), [*itertools.product(POLICIES, MODES), (["block0_out"], "eager"), (["stem"], "graph")], ids=str
)
def test_every_policy_equals_the_plain_model(policy, mode):
    plain = residual(2)
    assert_same(zoo.checkpoint(plain, policy), X, mode, plain)


@pytest.mark.parametrize(
    ("dtype", "xla"), [("float32", False), ("float32", True), ("mixed_float16", False), ("mixed_bfloat16", False)]
)
def test_fit_ends_with_the_plain_models_weights_and_statistics(dtype, xla):
    results = []
    for policy in (False, True):
        keras.utils.set_random_seed(0)
        with precision(dtype):
            plain = residual(1)
        options = {"jit_compile": xla} if policy or xla else {"run_eagerly": True}  # XLA draws other masks
        plain.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", **options)
        model = zoo.checkpoint(plain, policy)
        assert (model.optimizer, model.jit_compile, model.dtype_policy.name) == (plain.optimizer, xla, dtype)
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (dtype == "mixed_float16")
        history = model.fit(X, Y, batch_size=11, epochs=4, shuffle=False, verbose=0)
        results.append((history.history["loss"], model.get_weights()))
    assert results[0][0][-1] < results[0][0][0]
    assert_close(*results, tolerance=1e-5 if dtype == "float32" else 2e-3)


@pytest.mark.parametrize("xla", [False, True])
def test_each_policy_saves_memory(xla):
    plain = chain()
    step = {"xla": xla, "card": "T4" if ON_JAX else None}
    peaks = {policy: activation_peak(zoo.checkpoint(plain, policy), 4096, **step) for policy in (False, *POLICIES)}
    assert peaks["speed"] < 0.8 * peaks[False]
    assert peaks[True] < 0.55 * peaks[False]
    assert peaks["memory"] < 0.95 * peaks[True]


@pytest.mark.tensorflow
@pytest.mark.parametrize("subclassed", [False, True])
def test_speed_keeps_only_the_products_of_a_residual_network(subclassed):
    x = rows = keras.Input((64,))
    for _ in range(16):
        x = layers.Activation("tanh")(x + keras.ops.sin(layers.Dense(64, use_bias=False)(x)))
    plain = keras.Sequential([keras.Input((64,)), keras.Model(rows, x)])
    plain = stock.Flat(plain.layers) if subclassed else plain
    steps = [trace_step(each, 8, input_shape=(64,)) for each in (plain, zoo.checkpoint(plain, "speed"))]
    products = [sum(op.type == "MatMul" for op in step.function.graph.get_operations()) for step in steps]
    assert products[0] == products[1]
    assert_close(*(step.run(step.batch()) for step in steps))
    assert (
        sum(
            x.is_kept and x.scopes[-1].startswith("activation")
            for x in inventory.activations(steps[1].function, steps[1].symbols(8))
        )
        < 9
    )


def test_a_policy_that_leaves_the_peak_where_it_is_says_so():
    narrow = [layers.Dense(4), layers.Activation("tanh"), layers.Activation("sigmoid"), layers.Dense(4)]
    plain = keras.Sequential([keras.Input((4,)), *narrow, layers.Dense(4096, "tanh"), layers.Dense(1)])
    with pytest.warns(zoo.KeptLayerWarning, match="does not lower the peak"):
        zoo.checkpoint(plain, "speed")


@pytest.mark.parametrize("length", [16, 64, 80, 256])
def test_a_stronger_policy_is_never_estimated_higher(length):
    plain = keras.Sequential([keras.Input((length, 32)), *(zoo.blocks.TransformerBlock(2, 64) for _ in range(3))])
    peaks = [Forecast(plain, policy).peak(64) for policy in ("memory", True, "speed", False)]
    assert all(stronger <= 1.02 * weaker for stronger, weaker in itertools.pairwise(peaks))


@pytest.mark.tensorflow
def test_it_saves_memory_eagerly():
    plain, x = mlp(16, 64), tf.constant(normal(4096, 64))

    def peak(model):
        allocator.reset_peak()
        before = allocator.in_use()
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        tape.gradient(y, model.trainable_weights)
        return allocator.peak() - before

    assert peak(zoo.checkpoint(plain)) < 0.5 * peak(plain)


@pytest.mark.tensorflow
def test_the_peak_is_flat_over_hundreds_of_steps_and_a_smaller_last_batch():
    model, peaks = zoo.checkpoint(chain(4, 32)), []
    model.compile("adam", "mse")
    x = normal(5000, 32)
    record = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: allocator.reset_peak(), on_epoch_end=lambda *_: peaks.append(allocator.peak())
    )
    model.fit(x, x, batch_size=128, epochs=8, verbose=0, callbacks=[record])
    assert max(peaks[-3:]) <= max(peaks[:3]) + 2**17


def test_the_original_is_left_as_it_was_and_shares_its_layers():
    plain = residual()
    config, nodes = plain.get_config(), [len(layer._inbound_nodes) for layer in plain.layers]
    model = zoo.checkpoint(plain)
    model.compile("sgd", "mse")
    assert not plain.compiled
    assert plain.get_config() == config
    assert [len(layer._inbound_nodes) for layer in plain.layers] == nodes
    assert model.get_layer("stem") is plain.get_layer("stem")
    assert list(map(id, model.weights)) == list(map(id, plain.weights))
    summaries = [], []
    for lines, each in zip(summaries, (model, plain), strict=True):
        each.summary(print_fn=lambda text, lines=lines, **_: lines.append(text))
    assert summaries[0] == summaries[1]


def test_freezing_and_thawing_after_checkpoint():
    plain = residual()
    plain.trainable = False
    model = zoo.checkpoint(plain)
    assert not model.trainable_weights
    plain.trainable = True
    model.get_layer("stem").trainable = False
    assert len(model.trainable_weights) == len(plain.trainable_weights) > 0
    assert_same(model, X, reference=plain)


def fine_tuning(**call):
    backbone, images = residual(), keras.Input((8, 8, 3))
    head = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)]
    return keras.Model(images, keras.Sequential(head)(backbone(images, **call)))


@pytest.mark.parametrize("call", [{}, {"training": False}], ids=str)
@pytest.mark.parametrize("policy", [True, "memory", ["block0_out", "residual/block1_out", "residual"]], ids=str)
def test_a_nested_backbone_is_opened(policy, call):
    plain = fine_tuning(**call)
    model = zoo.checkpoint(plain, policy)
    assert sum("residual/" in row.layers for row in model.plan.rows) > 1
    assert_same(model, X, reference=plain)


def test_a_checkpointed_backbone_inside_a_plain_model_still_saves():
    def peak(policy):
        x = keras.Input((64,))
        return activation_peak(keras.Model(x, layers.Dense(2)(zoo.checkpoint(chain(), policy)(x))), 4096)

    assert peak(True) < 0.55 * peak(False)


@pytest.mark.parametrize("policy", POLICIES)
def test_several_inputs_and_outputs_with_shared_layers(policy):
    tower, inputs = (
        residual(2),
        {"left": keras.Input((8, 8, 3), name="left"), "right": keras.Input((8, 8, 3), name="right")},
    )
    left, right = tower(inputs["left"]), tower(inputs["right"])
    plain = keras.Model(inputs, {"distance": keras.ops.abs(left - right), "left": left, "again": left})
    assert_same(zoo.checkpoint(plain, policy), {"left": X, "right": X[::-1] * 2}, reference=plain)


@pytest.mark.parametrize("policy", POLICIES)
def test_skip_connections_and_unknown_sizes(policy):
    plain = stock.unet(widths=(4, 8), shape=(None, None, 3))
    assert_same(zoo.checkpoint(plain, policy), normal(2, 8, 12, 3), reference=plain)


@pytest.mark.parametrize(("policy", "mode"), [(True, "xla"), ("speed", "graph"), ("memory", "eager")])
def test_attention_masks(policy, mode):
    plain = stock.transformer(depth=1, width=8, length=6)
    assert_same(zoo.checkpoint(plain, policy), np.array([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 0]]), mode, plain)


@pytest.mark.tensorflow
def test_an_unused_branch_gets_no_gradient_rather_than_zeros():
    x = keras.Input((4,))
    hidden = layers.LayerNormalization()(layers.Dense(64, "tanh")(x))
    plain = keras.Model(x, [layers.Dense(1)(hidden), layers.Dense(1, name="unused")(hidden)])
    model = zoo.checkpoint(plain, ["unused"])
    with tf.GradientTape() as tape:
        y = model(normal(2, 4), training=True)[0]
    assert tape.gradient(y, plain.get_layer("unused").weights) == [None, None]


@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", MODES)
def test_second_order(mode):
    plain, x = mlp(3, 8), tf.constant(normal(4, 8))

    def penalty(model):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = model(x, training=True)[:, 0]
            loss = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(loss, model.weights)

    model = zoo.checkpoint(plain, "memory")
    assert_close(in_mode(lambda: penalty(model), mode)(), penalty(plain), 1e-4)


@pytest.mark.tensorflow
def test_a_traced_forward_pass_differentiated_from_outside():
    plain, x = mlp(3, 8), tf.constant(normal(4, 8))

    def gradients(model):
        forward = tf.function(lambda x: model(x, training=True))
        with tf.GradientTape() as tape:
            y = forward(x)[:, 0]
        return tape.gradient(y, model.weights)

    assert_close(gradients(zoo.checkpoint(plain)), gradients(plain))


def test_a_policy_replaces_the_one_before():
    model = zoo.checkpoint(zoo.checkpoint(residual(), "memory"), "speed")
    assert model.policy == "speed"
    assert type(zoo.checkpoint(model, False)) is type(keras.models.clone_model(model)) is type(residual())


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("memroy", "Did you mean 'memory'"),
        (None, "Unknown checkpoint policy"),
        (1, "Unknown checkpoint policy"),
        ([], "Unknown checkpoint policy"),
        (["block1_ou"], "no layer named 'block1_ou'.*'block1_out'"),
    ],
)
def test_a_wrong_policy_is_an_error(policy, message):
    with pytest.raises(ValueError, match=message):
        zoo.checkpoint(residual(), policy)


def test_it_never_silently_does_nothing():
    with pytest.warns(zoo.KeptLayerWarning, match="finds nothing"):
        zoo.checkpoint(keras.Sequential([keras.Input((4,)), layers.Dense(2)]))
    with pytest.raises(ValueError, match="not built"):
        zoo.checkpoint(keras.Sequential([layers.Dense(2)]))
    with pytest.raises(TypeError, match=r"zoo\.Recompute"):
        zoo.checkpoint(layers.Dense(2))


def test_a_plan_prints_each_segment_with_its_bytes_and_action():
    lines = str(zoo.checkpoint(residual(2), ["block0_out", "block1_out"]).plan).splitlines()
    assert lines[1].startswith("stem to block0_out")
    assert lines[1].endswith("64.0 KiB  recompute")  # 32 × 8 × 8 × 8 floats
    assert len(lines) == 5


def test_true_saves_memory_where_the_first_layers_are_the_largest():
    """The shape of VGG16. If a built-in ReLU is taken to need temporaries, no cut seems to help."""
    parts = [keras.Input((64, 64, 3))]
    for count, width in [(2, 16), (2, 32), (3, 64), (3, 128)]:
        parts += [keras.layers.Conv2D(width, 1, activation="relu") for _ in range(count)]
        parts.append(keras.layers.MaxPooling2D())
    plain = keras.Sequential(parts)
    # XLA's order is fixed. In a graph, each of these peaks varies by as much as the saving.
    assert activation_peak(zoo.checkpoint(plain), 64, xla=True) < 0.9 * activation_peak(plain, 64, xla=True)


@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", MODES)
def test_a_model_can_be_checkpointed_in_the_middle_of_a_step(mode):
    """Planning traces the layers, which must leave nothing on the caller's tape or in the caller's graph."""
    plain, x = chain(4, 8), tf.constant(normal(4, 8))

    def gradients(policy):
        with tf.GradientTape() as tape:
            y = zoo.checkpoint(plain, policy)(x, training=True)
        return tape.gradient(y, plain.trainable_weights)

    assert_close(in_mode(lambda: gradients(True), mode)(), gradients(False))


@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_that_was_tied_in_with_training_false_does_what_it_does_plainly(nested):
    """Keras 3.13 overrides that argument with the model's, and later versions keep it."""
    x, norm = keras.Input((8,)), layers.BatchNormalization()
    fixed = keras.Sequential([keras.Input((8,)), norm]) if nested else norm
    plain = keras.Model(x, chain(3, 8)(fixed(chain(3, 8)(x), training=False)))
    report = zoo.verify(zoo.checkpoint(plain), normal(4, 8), reference=plain, mode="eager")
    assert report.ok, report
    assert report.replayed_segments
