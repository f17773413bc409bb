"""KerasHub's backbones, whose blocks are inside one layer or use tables of positions."""

import pytest

from benchmarks import backbones
from benchmarks.sections.any_model import EXACT, saving

pytestmark = [pytest.mark.keras_hub, pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")]


@pytest.mark.parametrize("name", ["ViT", "DeBERTa"])
def test_true_leaves_a_third_of_the_peak_at_most(name):
    found = saving(*backbones.backbone(name), backbones.BATCH_SIZE)
    assert found.checkpointed < found.plain / 3
    assert found.gradient_error < EXACT
