"""Stock `keras.applications` models, unmodified."""

import keras
import pytest

import zoo
from tests.networks import activation_peak, assert_same, normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["ResNet50", "EfficientNetB0", "ConvNeXtTiny", "InceptionV3", "VGG16"])
def test_true_is_exact(name):
    plain = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(80, 80, 3))
    assert_same(zoo.checkpoint(plain), normal(2, 80, 80, 3), "eager", plain)


def test_true_halves_the_memory():
    plain = keras.applications.MobileNetV2(weights=None, input_shape=(96, 96, 3), classes=10)
    assert activation_peak(zoo.checkpoint(plain), 32) < 0.5 * activation_peak(plain, 32)


def test_resnet50_at_batch_16_takes_at_most_700_mib():
    assert zoo.profile(zoo.resnet50(checkpoint=True), 16, steps=1).peak_bytes <= 700 * 2**20
