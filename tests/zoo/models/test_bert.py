import keras
import numpy as np
import pytest

import zoo
from tests.backends import tf
from tests.networks import POLICIES, assert_close, assert_same, precision

SMALL = {"depth": 3, "width": 8, "heads": 2, "vocabulary_size": 20, "max_length": 80}


def tokens(length=70):
    mask = (np.arange(length) < np.array([[length], [3]])).astype("int32")
    ids = np.random.default_rng(0).integers(20, size=(2, length), dtype="int32")
    return {"token_ids": ids, "segment_ids": ids % 2, "padding_mask": mask}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("bert_base", 109_482_240), ("bert_large", 335_141_888)])
def test_the_published_parameter_counts(name, count):
    assert zoo.create(name).count_params() == count


@pytest.mark.parametrize("policy", [*POLICIES, ["block2"]])
def test_a_policy_changes_nothing(policy):
    plain = zoo.bert(**SMALL)
    assert_same(zoo.checkpoint(plain, policy), tokens(), reference=plain)


def test_padding_changes_no_output():
    model, inputs = zoo.bert(**SMALL), tokens()
    padded, alone = model(inputs), model({name: value[1:, :3] for name, value in inputs.items()})
    assert_close(padded["sequence_output"][1:, :3], alone["sequence_output"])
    assert_close(padded["pooled_output"][1:], alone["pooled_output"])


def test_dropout_sets_every_rate():
    for rate in (0.0, 0.1):
        model = zoo.bert(**SMALL, classes=2, dropout=rate)
        assert np.array_equal(model(tokens(), training=True), model(tokens())) == (rate == 0)


@pytest.mark.tensorflow
def test_it_fits_saves_and_exports_in_mixed_precision(tmp_path):
    with precision("mixed_float16"):
        model = zoo.bert(**SMALL | {"depth": 1}, classes=2, checkpoint="memory")
    model.compile(keras.optimizers.AdamW(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(tokens(), np.array([0, 1]), epochs=30, verbose=0).history["loss"]
    assert min(losses) < losses[0] / 2
    expected = model(tokens())
    assert expected.dtype == "float32"
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", compile=False)
    assert loaded.policy == "memory"
    assert_close(loaded(tokens()), expected)
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close(exported.serve(tokens()), expected, 1e-2)


@pytest.mark.tensorflow
def test_too_long_an_input_is_refused():
    model = zoo.bert(**SMALL | {"depth": 1})
    with pytest.raises(ValueError, match=r"positions for 80 tokens.*The input has 81"):
        model(tokens(81))
    traced = tf.function(model, input_signature=[dict.fromkeys(tokens(), tf.TensorSpec((None, None), tf.int32))])
    with pytest.raises(tf.errors.InvalidArgumentError, match="positions for 80 tokens"):
        traced(tokens(81))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dpeth": 2}, "Did you mean 'depth'"),
        ({"classes": 0}, "classes must be a whole number"),
        ({"dropout": 1}, "dropout must be"),
        ({"checkpoint": "memroy"}, "Did you mean 'memory'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        zoo.bert_large(**options)
