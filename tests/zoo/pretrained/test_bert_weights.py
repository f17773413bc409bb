"""BERT's weights and tokenizers in the layout of transformers."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import zoo
from benchmarks.sections.pretrained import PAIRS, TINY
from tests.networks import assert_close, normal
from tests.pretrained_bert import WORDS, tensors, write


def test_the_config_decides_the_network(tmp_path):
    config = {"hidden_act": "gelu_new", "layer_norm_eps": 1e-5, "attention_probs_dropout_prob": 0.3}
    model = zoo.bert(weights=write(tmp_path, **config))
    expected = {"heads": 2, "hidden": 12, "activation": "gelu_tanh", "epsilon": 1e-5, "attention_dropout": 0.3}
    assert expected.items() <= model.get_layer("block1").get_config().items()
    key = model.get_layer("block1").attention.key.kernel
    np.testing.assert_array_equal(key, tensors()["bert.encoder.layer.0.attention.self.key.weight"].T)
    assert zoo.bert(weights=tmp_path, dropout=0).get_layer("block1").attention.dropout == 0


def test_a_classifier_is_loaded_if_it_fits(tmp_path):
    write(tmp_path, tensors() | {"classifier.weight": normal(3, 8), "classifier.bias": normal(3)})
    assert_close(zoo.bert(weights=tmp_path, classes=3).layers[-1].get_weights(), [normal(3, 8).T, normal(3)])
    assert not zoo.bert(weights=tmp_path, classes=2).layers[-1].get_weights()[1].any()


def test_a_masked_language_model_has_a_tied_head_and_no_pooler(tmp_path):
    head = {"transform.dense.weight": (8, 8), "transform.dense.bias": (8,), "bias": (len(WORDS),)}
    head |= {"transform.LayerNorm.weight": (8,), "transform.LayerNorm.bias": (8,)}
    head = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(head.items())}
    encoder = {name: value for name, value in tensors().items() if "pooler" not in name}
    write(tmp_path, encoder | {f"cls.predictions.{name}": value for name, value in head.items()}, hidden_act="relu")
    inputs = zoo.tokenizer(tmp_path)(["a good film", "the cafe"])
    with pytest.warns(UserWarning, match="has no weights for pooler"):
        states = np.array(zoo.bert(weights=tmp_path)(inputs)["sequence_output"])
    x = np.maximum(states @ head["transform.dense.weight"].T + head["transform.dense.bias"], 0)
    x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    x = x * head["transform.LayerNorm.weight"] + head["transform.LayerNorm.bias"]
    zoo.bert(weights=tmp_path, masked_lm=True, checkpoint=True).save(tmp_path / "model.keras")
    logits = keras.models.load_model(tmp_path / "model.keras")(inputs)
    np.testing.assert_allclose(
        logits, x @ encoder["bert.embeddings.word_embeddings.weight"].T + head["bias"], atol=1e-4
    )
    with pytest.raises(ValueError, match="either masked_lm=True or classes"):
        zoo.bert(masked_lm=True, classes=2)
    with pytest.raises(ValueError, match="tie_word_embeddings false"):
        zoo.bert(weights=write(tmp_path, tie_word_embeddings=False), masked_lm=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "roberta"}, "not a plain BERT encoder: its model_type is 'roberta'"),
        ({"position_embedding_type": "relative_key"}, "its position_embedding_type is"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"hidden_act": "mish"}, "the activation 'mish'"),
        ({"num_hidden_layers": 2}, "lacks encoder.layer.1."),
        ({"intermediate_size": 16}, r"has encoder.layer.0.output.dense.weight in the shape \(8, 12\)"),
    ],
)
def test_what_does_not_fit_is_named(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        zoo.bert(weights=write(tmp_path, **config))


def test_weights_of_another_size_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has depth 1, and this model has 2"):
        zoo.bert_tiny(weights=write(tmp_path))
    with pytest.raises(ValueError, match=r"encoder\.layer\.1\.x, for which its config\.json leaves no place"):
        zoo.bert(weights=write(tmp_path, tensors() | {"bert.encoder.layer.1.x": normal(1)}))


def test_tokens_segments_and_padding(tmp_path):
    tokenizer = zoo.tokenizer(write(tmp_path))
    inputs = tokenizer(["Good CAFÉS", ("a film", "zebra")])
    assert inputs["token_ids"].tolist() == [[2, 5, 11, 10, 3, 0], [2, 8, 7, 3, 1, 3]]
    assert inputs["segment_ids"].tolist() == [[0] * 6, [0, 0, 0, 0, 1, 1]]
    assert inputs["padding_mask"].tolist() == [[1, 1, 1, 1, 1, 0], [1] * 6]
    assert tokenizer([("a a a a", "film")], length=6)["token_ids"].tolist() == [[2, 8, 8, 3, 7, 3]]
    assert tokenizer(["a " * 99])["token_ids"].shape == (1, 40)
    with pytest.raises(TypeError, match="For one sentence"):
        tokenizer("a film")
    with pytest.raises(ValueError, match="from 3 to 40 tokens"):
        zoo.tokenizer(tmp_path, 41)


def test_a_tokenizer_is_made_again_from_its_json(tmp_path):
    tokenizer, texts = zoo.tokenizer(write(tmp_path / "bert"), 7), [("Good films", "a bad film"), "the cafe"]
    assert tokenizer(texts, length=4)["token_ids"].shape == (2, 4)  # which must not outlast the call
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_json())
    again = zoo.tokenizer(tmp_path)
    assert (again.max_length, again.vocabulary_size, again(texts)["token_ids"].shape) == (7, len(WORDS), (2, 7))
    np.testing.assert_equal(again(texts), tokenizer(texts))


@pytest.mark.parametrize("content", ["{", "{}", '{"version": "9.0"}'])
def test_a_tokenizer_file_that_cannot_be_read_is_named(content, tmp_path):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ValueError, match=r"tokenizer\.json cannot be used"):
        zoo.tokenizer(tmp_path)


def test_the_casing_is_the_models_own(tmp_path):
    def first_token():
        return zoo.tokenizer(tmp_path)(["Good"])["token_ids"][0, 1]

    write(tmp_path, words=[*WORDS, "Good"])
    assert first_token() == len(WORDS)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    assert first_token() == WORDS.index("good")


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "it is a BertJapaneseTokenizer"),
        ("config.json", {"tokenizer_class": "RoFormerTokenizer"}, "it is a RoFormerTokenizer"),
        ("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}, "it is a PreTrainedTokenizerFast"),
        ("tokenizer_config.json", {"do_basic_tokenize": False}, "its do_basic_tokenize is False"),
        ("tokenizer_config.json", {"never_split": ["a,b"]}, "its never_split is"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "its truncation_side is 'left'"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Own", None]}}, "its auto_map is"),
        ("special_tokens_map.json", {"unk_token": {"content": "<unk>"}}, "its unk_token is"),
        ("added_tokens.json", {"covid": 15}, "it adds the token 'covid'"),
    ],
)
def test_a_tokenizer_with_other_rules_is_refused(file, settings, cause, tmp_path):
    (write(tmp_path) / file).write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=cause):
        zoo.tokenizer(tmp_path)


def test_the_settings_that_transformers_writes_are_followed(tmp_path):
    settings = {
        "tokenizer_class": "BertTokenizer",
        "never_split": None,
        "do_basic_tokenize": True,
        "unk_token": "[UNK]",
    }
    settings |= {
        "added_tokens_decoder": {"0": {"content": "[PAD]"}},
        "tokenize_chinese_chars": False,
        "strip_accents": False,
    }
    (write(tmp_path, words=[*WORDS, "東京", "café"]) / "tokenizer_config.json").write_text(json.dumps(settings))
    assert zoo.tokenizer(tmp_path)(["東京 Café"])["token_ids"].tolist() == [[2, len(WORDS), len(WORDS) + 1, 3]]


@pytest.mark.slow
def test_hidden_states_equal_those_of_transformers():
    """The file holds `benchmarks.sections.pretrained.from_transformers(TINY)`."""
    inputs = zoo.tokenizer(TINY)(PAIRS)
    with np.load(Path(__file__).with_name("bert_tiny_states.npz")) as theirs:
        for name, value in (inputs | zoo.bert_tiny(weights=TINY)(inputs)).items():
            np.testing.assert_allclose(value, theirs[name], atol=1e-4, rtol=0)
