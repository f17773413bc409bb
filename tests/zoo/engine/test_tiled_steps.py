"""Logits in tiles in whole steps of `fit`, on both backends: one loop, few rows, any step, and a truthful plan."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import zoo
from zoo.backend import autodiff, row_sizes, steps
from zoo.engine import tokens

pytestmark = pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")

LENGTH, VOCABULARY = 19, 41
_random = np.random.default_rng(0)
TEXT, LABELS = _random.integers(0, VOCABULARY, (2, 4, LENGTH), "int32")
WEIGHTS = _random.random(TEXT.shape, "float32") * (np.arange(LENGTH) < [[19], [2], [0], [7]])


@pytest.fixture(autouse=True)
def loops():
    """The loops over tokens that have been traced, whose tiles are small."""
    sizes = {"ATTENTION_ROWS": 6, "LEAST_VOCABULARY": VOCABULARY, "LOGITS_IN_TILE": 10 * VOCABULARY}
    with mock.patch.multiple(row_sizes, **sizes), mock.patch.object(tokens, "run", wraps=tokens.run) as spy:
        yield lambda: [call.args[0] for call in spy.call_args_list]


def entropy(y, logits):
    return losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def language_model(*more, is_trained=True, width=8):
    body = [layers.Embedding(VOCABULARY, width, "random_normal"), layers.Dense(width, "tanh", name="body"), *more]
    head = layers.Dense(VOCABULARY, trainable=is_trained, name="head")
    return keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *body, head])


def fitted(plain, policy, data, loss=None, **options):
    """The model, and its logs and variables after one step. A weight with no gradient would not decay."""
    start, model = [np.array(each) for each in plain.variables], zoo.checkpoint(plain, policy)
    model.compile(keras.optimizers.SGD(0.5, weight_decay=0.1), loss, **options)
    model.optimizer.build(model.trainable_weights)
    if not isinstance(plain, OwnStep):  # a step that makes variables is traced twice
        model._symbolic_build(data_batch=keras.tree.map_structure(ops.convert_to_tensor, data))
    logs = model.train_on_batch(*data, return_dict=True)
    found = logs | {number: np.array(each) for number, each in enumerate(plain.variables)}
    for variable, value in zip(plain.variables, start, strict=True):
        variable.assign(value)
    return model, found


def assert_trains_alike(plain, data=(TEXT, LABELS), loss=entropy, policy="memory", own_data=None, **options):
    model, actual = fitted(plain, policy, own_data or data, loss, **options)
    expected = fitted(plain, False, data, loss, **options)[1]
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, 1e-5, 2e-6, equal_nan=False, err_msg=str(name))
    return model


@pytest.mark.parametrize("is_trained", [True, False])
def test_one_loop_gives_the_loss_its_gradient_and_the_metrics(loops, is_trained):
    plain, metrics = language_model(is_trained=is_trained), ["accuracy", "sparse_top_k_categorical_accuracy"]
    assert_trains_alike(plain, (TEXT, LABELS, WEIGHTS), weighted_metrics=metrics)
    [loop] = loops()
    assert len(loop.sums) == 2 * is_trained  # the kernel's gradient and the bias's


def test_a_row_whose_weight_is_zero_is_not_computed():
    """If it were, its targets would make everything NaN."""
    targets = _random.random((*TEXT.shape, VOCABULARY), "float32")
    spoilt = np.where(WEIGHTS[..., None] == 0, np.nan, targets)

    def loss(y, logits):  # infinite where the loop leaves a zero
        return ops.log(ops.sum(ops.square(y - logits), -1))

    assert_trains_alike(language_model(), (TEXT, targets, WEIGHTS), "mse", own_data=(TEXT, spoilt, WEIGHTS))
    assert_trains_alike(language_model(is_trained=False), (TEXT, targets, WEIGHTS), loss)


def test_a_metric_without_weights_still_sees_the_ignored_rows(loops):
    def best(_, logits):
        return ops.max(logits, -1)

    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    assert_trains_alike(language_model(), (TEXT, np.where(WEIGHTS > 0, LABELS, -100)), loss, metrics=[best])
    assert [(loop.needed is not None, len(loop.sums)) for loop in loops()] == [(True, 2), (True, 0)]


class OwnStep(keras.Model):
    """It has no `call`, and its step knows nothing of tiles."""

    def __init__(self, loss_of, student, teacher):
        super().__init__()
        self.loss_of, self.student, self.teacher, self.built = loss_of, student, teacher, True
        self.teacher.trainable = False

    @steps.in_place
    def train_step(self, data):
        x, y = data[:2]
        taught = self.teacher(x)

        def forward():
            return (loss := self.loss_of(y, self.student(x), taught)), loss

        gradients, loss = autodiff.gradients_of(forward, self.trainable_weights)
        steps.apply(self.optimizer, gradients, self.trainable_weights)
        return {"loss": loss}


class Preferring(keras.Model):
    def __init__(self):
        super().__init__()
        self.tuned, self.reference = language_model(), language_model(is_trained=False)

    def call(self, x):
        return self.tuned(x), self.reference(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return preference(y, *y_pred)


def test_the_profile_names_neither_whole_logits_nor_a_kernel_among_the_activations():
    (plain := Preferring())(TEXT)
    (model := zoo.checkpoint(plain, "memory")).compile("sgd")
    largest = zoo.profile(model, len(TEXT), sample=TEXT, targets=LABELS, steps=1).breakdown.largest
    assert largest and not any(each.shape[-1] == VOCABULARY for each in largest)


def preference(y, logits, reference):
    own, other = (ops.sum(entropy(y[:, 1:], each[:, :-1]) * WEIGHTS[:, 1:], -1) for each in (logits, reference))
    return ops.mean(ops.softplus((own - other)[:2] - (own - other)[2:]))


def of_two_examples(y, logits, _):
    return ops.mean(entropy(y[1:3], logits[1:3]))


def distillation(y, logits, taught):
    return ops.mean(entropy(y, logits) - ops.sum(ops.softmax(taught / 2) * ops.log_softmax(logits / 2), -1))


@pytest.mark.parametrize(
    ("loss_of", "is_trained", "count"),
    [(preference, True, 3), (preference, False, 2), (distillation, True, 1), (of_two_examples, True, 1)],
)
def test_a_step_of_ones_own_with_two_models(loops, loss_of, is_trained, count):
    """Only a trained head whose gradient depends on the loss needs its logits twice."""
    plain = OwnStep(loss_of, language_model(is_trained=is_trained), language_model(width=4))
    assert_trains_alike(plain, loss=None)
    assert len(loops()) == count


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = layers.Embedding(VOCABULARY, 8, "random_normal")
        self.mix = keras.Sequential(
            [layers.Dense(32, "gelu"), layers.Dense(8), layers.Dense(32, "gelu"), layers.Dense(8)]
        )
        self(TEXT)

    def call(self, x):
        return self.mix(self.body(x))

    def compute_loss(self, x=None, y=None, y_pred=None, *args, **kwargs):
        return ops.mean(entropy(y, ops.matmul(y_pred, ops.transpose(self.body.embeddings))))


def test_a_head_that_only_the_loss_applies(loops):
    assert_trains_alike(OwnLoss(), loss=None)
    assert len(loops()) == 1


def test_a_loss_of_some_positions(loops):
    places = _random.integers(0, LENGTH, (4, 5), "int32")  # some of them twice

    def masked(y, logits):
        rows = ops.take(ops.reshape(logits, [-1, VOCABULARY]), (places + LENGTH * np.arange(4)[:, None]).ravel(), 0)
        return ops.mean(entropy(ops.reshape(ops.take_along_axis(y, places, 1), [-1]), rows))

    assert_trains_alike(language_model(), loss=masked)
    [loop] = loops()
    assert {x.shape[0] for x in loop.inputs.values()} == {places.size}


@pytest.mark.parametrize(("kind", "has_lora"), [("int8", True), ("int4", False)])
def test_a_quantised_head(loops, kind, has_lora):
    plain = language_model()
    plain.get_layer("head").quantize(kind)
    if has_lora:
        plain.get_layer("head").enable_lora(2)
        plain.get_layer("head").lora_kernel_b.assign(_random.normal(size=(2, VOCABULARY)))
    model = assert_trains_alike(plain, (TEXT, LABELS, WEIGHTS), weighted_metrics=["accuracy"])
    assert len(loops()) == 1 and "logits in tiles" in str(model.plan)


class Sink(layers.Layer):
    """As in GPT-OSS: a learnt score that takes a share of each row's attention, and has no value."""

    def build(self, _):
        self.sinks = self.add_weight(shape=(2, 1, 1), initializer="random_normal")

    def call(self, x):
        heads = ops.reshape(x, (-1, LENGTH, 2, 4))
        scores = 9 * ops.einsum("bqhd,bkhd->bhqk", heads, heads)
        scores = ops.concatenate([scores, ops.broadcast_to(self.sinks, (ops.shape(x)[0], 2, LENGTH, 1))], -1)
        weights = ops.softmax(scores - ops.max(scores, -1, keepdims=True))[..., :-1]
        return ops.reshape(ops.einsum("bhqk,bkhd->bqhd", weights, heads), (-1, LENGTH, 8))


def test_attention_with_a_sink():
    assert "attention in tiles" in str(assert_trains_alike(language_model(Sink())).plan)


def mixing(y, logits):
    return entropy(y, ops.cumsum(logits, 1))


def test_the_plan_says_what_the_step_does():
    plain = language_model(Sink())
    assert "logits in tiles if the loss allows" in str(zoo.checkpoint(plain, "memory").plan)
    with pytest.warns(zoo.KeptLayerWarning, match="The loss 'mixing' is not a sum over rows"):
        plan = str(assert_trains_alike(plain, loss=mixing).plan)
    assert "logits whole" in plan and "logits in tiles" not in plan and "attention in tiles" in plan
    plan = str(fitted(plain, "memory", (TEXT, LABELS), entropy, run_eagerly=True)[0].plan)
    assert "logits in tiles" not in plan
    assert ("attention in tiles" in plan) == (keras.backend.backend() == "jax")  # whose gradients are always traced


def test_true_takes_tiles_only_where_the_logits_are_the_peak(loops):
    model = assert_trains_alike(language_model(), policy=True)
    assert len(loops()) == 1 and "logits in tiles" in str(model.plan) and "attention" not in str(model.plan)
    wide = language_model(*(layers.Dense(size, "gelu") for size in (900, 8, 900, 8)))
    assert "logits" not in str(fitted(wide, True, (TEXT, LABELS), entropy)[0].plan) and len(loops()) == 1
    assert_trains_alike(language_model(), loss=mixing, policy=True)  # and with no warning
