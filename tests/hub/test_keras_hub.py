"""KerasHub's language models under "memory", against themselves without a policy."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import zoo
from benchmarks.stock import hub_decoder
from tests.manual import run_hub_examples
from tests.pretrained_gpt2 import DISTILGPT2, small_distilgpt2
from tests.tiles import (  # noqa: F401
    LENGTH,
    VOCABULARY,
    assert_close,
    attention_matrices,
    from_same_state,
    logits,
    small_tiles,
    traced,
)

pytestmark = [pytest.mark.keras_hub, pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")]

GEMMA_2 = {"attention_logit_soft_cap": 5.0, "final_logit_soft_cap": 3.0, "use_sliding_window_attention": True}
TEXTS = ["The tide came in over the flats, and the birds went up all at once. " * 12, "It rained."]


def entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("family", "options", "how"),
    [
        ("GPT2", {"dropout": 0.2}, {"open_axes": 1}),
        ("Llama", {}, {"open_axes": 2}),
        ("Gemma", {**GEMMA_2, "sliding_window_size": 9}, {"open_axes": 1, "xla": True}),
        ("Gemma", {"dropout": 0.2}, {"open_axes": 2}),
    ],
)
def test_neither_attention_nor_logits_exist(family, options, how):
    keras.utils.set_random_seed(0)
    plain = hub_decoder(family, VOCABULARY, depth=1, width=16, **options)
    if family == "Gemma":
        plain.backbone.enable_lora(2)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (3, LENGTH), dtype="int32")
    mask = (np.arange(LENGTH) < [[LENGTH], [20], [3]]).astype("int32")
    data = ({"token_ids": tokens, "padding_mask": mask}, np.roll(tokens, -1, 1), mask.astype("float32"))
    data, steps = keras.tree.map_structure(tf.constant, data), []
    for model in (zoo.checkpoint(plain, "memory"), plain):
        model.compile(keras.optimizers.SGD(0.5), entropy())
        model._symbolic_build(data_batch=data)
        steps.append(traced(model.train_step, data, **how))
    assert attention_matrices(steps[1]) and logits(steps[1])
    assert not attention_matrices(steps[0]) and not logits(steps[0])
    assert_close(*from_same_state(plain, lambda: steps[0](data), lambda: steps[1](data)))


def fitted(plain, *data):
    """The results of `fit` on text with and without the policy, each from the same weights and seeds."""

    def fit(policy):
        model = zoo.checkpoint(plain, policy)
        model.compile(keras.optimizers.SGD(0.01), entropy(), weighted_metrics=["accuracy"], jit_compile=False)
        return model.fit(*data, batch_size=2, verbose=0).history

    return from_same_state(plain, lambda: fit("memory"), lambda: fit(False))


def test_the_manuals_gpt2_trains_generates_and_saves_a_preset_that_needs_no_zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shrunk = {f'keras_hub.models.CausalLM.from_preset("{DISTILGPT2}")': "small_distilgpt2()"}
    names = run_hub_examples("docs/language-models.md", shrunk, small_distilgpt2=small_distilgpt2)
    plan, text = str(names["model"].plan), names["text"]
    assert "attention in tiles" in plan and "logits in tiles" in plan
    assert names["report"].ok, names["report"]
    assert names["tokenizer"].detokenize(names["pairs"][0, 0][names["is_answer"][0, 0] > 0]) == " came in."
    own, plain = (each.evaluate(TEXTS, verbose=0) for each in (names["model"], names["plain"]))
    np.testing.assert_allclose(own, plain, rtol=1e-4)
    script = f"""
import sys
sys.modules["zoo"] = None
import keras_hub
model = keras_hub.models.CausalLM.from_preset("tuned")
model.compile(sampler="greedy", jit_compile=False)
assert model.generate("The tide", max_length=8) == {text!r} != "The tide"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_classifier_with_its_preprocessor():
    import keras_hub

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(keras_hub.models.BertTokenizer(words), 160)
    backbone = keras_hub.models.BertBackbone(len(words), 1, 2, 16, 32)
    plain = keras_hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=preprocessor)
    assert "attention in tiles" in str(zoo.checkpoint(plain, "memory").plan)
    assert_close(*fitted(plain, TEXTS, np.array([0, 1])))
