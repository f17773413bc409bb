"""KerasHub's models under `fit`."""

import re

import keras
import numpy as np
import pytest

import zoo
from tests.manual import run_hub_examples
from tests.pretrained_gpt2 import small_distilgpt2
from zoo.backend import replay_count

pytestmark = [pytest.mark.keras_hub, pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")]

TEXTS = [
    "The tide came in over the flats, and the birds went up all at once. " * 12,
    "By evening the mud was dry again, and the boats lay on their sides. " * 6,
]


def test_distilgpt2_with_lora_follows_the_plain_loss_curve():
    keras.utils.set_random_seed(0)
    plain = small_distilgpt2()
    preprocessor, plain.preprocessor = plain.preprocessor, None
    x, y, weights = keras.tree.map_structure(np.asarray, preprocessor(TEXTS, sequence_length=192))
    plain.backbone.enable_lora(4)
    variables, curves = list(plain.variables), []
    start = [variable.numpy() for variable in variables]
    for model in (plain, zoo.checkpoint(plain, "memory")):
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(3e-2), entropy, weighted_metrics=None)
        with replay_count.counting() as replayed:
            curves.append(model.fit(x, y, sample_weight=weights, epochs=6, shuffle=False, verbose=0).history["loss"])
    assert replayed and "attention in tiles" in str(model.plan) and "logits in tiles" in str(model.plan)
    assert curves[0][-1] < 0.95 * curves[0][0]
    np.testing.assert_allclose(curves[1], curves[0], rtol=1e-3)


def test_the_manuals_vit_trains_in_its_budget(capsys):
    with replay_count.counting() as replayed:
        model = run_hub_examples("docs/jax.md", {"num_layers=6": "num_layers=2", "100MiB": "70MiB"})["model"]
    assert replayed and model.plan.peak_bytes < model.policy.memory
    printed = capsys.readouterr().out
    assert "plan for the T4" in printed and float(re.search(r"peak  ([\d.]+) MiB", printed)[1]) < 70
    assert np.isfinite(model.history.history["loss"]).all()
