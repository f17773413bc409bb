"""The loss, the scores, the augmentation and the choices, each against arithmetic of its own."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import ndimage, special
from sklearn import metrics

from training import UserError
from training.data.segmentation.legend import IGNORED
from training.recipes.segmentation import choices, loss, network, scores
from training.recipes.segmentation.augmentation import augmented
from training.recipes.segmentation.preparation import Preparation, nearest
from training.settings import settings_for


def test_the_loss_is_dice_with_cross_entropy_over_the_pixels_that_count():
    random = np.random.default_rng(0)
    labels, logits = random.choice(np.uint8([0, 1, IGNORED]), (2, 4, 5, 6)), random.normal(size=(2, 4, 5, 6, 3))
    labels[1] = IGNORED
    true, probabilities = labels[0][labels[0] < 2], special.softmax(logits[0][labels[0] < 2], axis=-1)
    dice = [(2 * p[true == at].sum() + 1) / (p.sum() + (true == at).sum() + 1) for at, p in enumerate(probabilities.T)]
    expected = metrics.log_loss(true, probabilities, labels=[0, 1, 2])
    expected += (1 - dice[1] + 0.25 * (1 - dice[2])) / 2  # class 2 is absent
    assert loss.DiceAndCrossEntropy([1, 0.5, 0.25])(labels, logits).numpy() == pytest.approx([expected, 0], abs=1e-5)


def test_the_scores_are_scikit_learns_and_leave_absent_classes_out():
    random = np.random.default_rng(0)
    truth, predicted = random.choice(np.uint8([0, 1, 2, IGNORED]), (3, 50)), random.integers(3, size=(3, 50))
    truth[1:][truth[1:] == 2], predicted[2][predicted[2] == 2] = 0, 0  # a false alarm, and then none
    found = np.array([scores.overlaps(*pair, 4) for pair in zip(truth, predicted, strict=True)])
    report = scores.report(found, "abc", ["background", "x", "y", "z"], "test")
    pairs = [(true[true < 3], own[true < 3]) for true, own in zip(truth, predicted, strict=True)]
    for name, score in (("dice", metrics.f1_score), ("iou", metrics.jaccard_score)):
        x, y = ([score(*pair, labels=[at], average="micro") for pair in pairs[: 4 - at]] for at in (1, 2))
        assert [row[f"{name}_x"] for row in report["by_case"]] == pytest.approx(x)
        assert [row[f"{name}_y"] for row in report["by_case"]] == [pytest.approx(y[0]), 0, None]
        assert [row[name] for row in report["by_case"]] == pytest.approx([(x[0] + y[0]) / 2, x[1] / 2, x[2]])
        assert [row[name] for row in report["classes"]] == [pytest.approx(np.mean(x)), pytest.approx(y[0] / 2), None]
        assert report[f"test_{name}"] == pytest.approx((np.mean(x) + np.mean(y)) / 2)
    pooled = metrics.f1_score(*map(np.concatenate, zip(*pairs, strict=True)), labels=[2], average="micro")
    assert (report["classes"][1]["cases"], report["classes"][1]["pooled_dice"]) == (2, pytest.approx(pooled))


@pytest.mark.parametrize(("size", "spacing"), [((30, 40), (1, 1)), ((20, 24, 9), (1, 1, 4)), ((30, 24, 1), (1, 1, 1))])
@pytest.mark.parametrize("kinds", [["flip"], ["turn"], ["crop"], ["flip", "turn", "crop"]])
def test_an_image_and_its_mask_move_together(size, spacing, kinds):
    labels = np.zeros(size, np.uint8)
    labels[4:12, 6:20] = 2
    shape, seen = [side + 3 * (side > 1) for side in size], set()
    for seed in range(8):
        image, mask = augmented(
            np.float32(labels[..., None] / 2), labels, shape, spacing, kinds, np.random.default_rng(seed)
        )
        assert image.shape == (*shape, 1) and {*np.unique(mask)} == {0, 2, IGNORED}
        assert ((image[..., 0] > 0.5) != (mask == 2)).sum() < 0.04 * (labels == 2).sum()
        seen.add(mask.tobytes())
    assert len(seen) > 2


def test_a_turn_is_rigid_in_millimetres():
    rows, columns = np.indices((41, 81))
    disc = np.uint8((rows - 20) ** 2 + ((columns - 40) / 2) ** 2 < 15**2)
    _, turned = augmented(np.float32(disc[..., None]), disc, disc.shape, (2, 1), ["turn"], np.random.default_rng(0))
    assert (turned == IGNORED).any() and ((turned == 1) != disc).sum() < 0.05 * disc.sum()


def test_images_and_masks_are_resampled_to_the_same_places():
    values = np.random.default_rng(0).random((4, 5, 6), np.float32)
    preparation = Preparation([[-9, 9, 0, 1]], [1, 1, 1], True, [[1, 1, 1]])
    found = preparation.inputs(values[..., None], [3, 1, 2.5])[..., 0]
    options = {"zoom": (3, 1, 2.5), "grid_mode": True, "mode": "nearest"}
    np.testing.assert_allclose(found, ndimage.zoom(values, order=1, **options), atol=1e-5)
    np.testing.assert_array_equal(nearest(values, found.shape), ndimage.zoom(values, order=0, **options))


def test_ct_keeps_its_units_and_mri_takes_each_cases_own():
    preparation = Preparation([[-100, 300, 100, 100], None], [1, 1], False, [[1, 1]])
    found = preparation.inputs(np.float32([[[-1000, 5000], [0, 5000], [100, 7000], [2000, 7000]]]), [1, 1])
    assert found[0].numpy().T.tolist() == [[-2, -1, 0, 2], [-1, -1, 1, 1]]


def saved_unet(path, sides=(None, None), classes=3, padding="same"):
    images = keras.Input((*sides, 3))
    x = layers.Conv2D(4, 3, padding=padding)(images)
    x = layers.Concatenate()([x, layers.UpSampling2D(4)(layers.MaxPooling2D(4)(x))])
    (model := keras.Model(images, layers.Conv2D(classes, 1, activation="softmax")(x))).save(path / "own.keras")
    return model, settings_for("segmentation", {"model": path / "own.keras"})


def test_a_file_gives_logits_for_sides_that_it_can_halve(tmp_path):
    (theirs, settings), images = saved_unet(tmp_path), np.random.default_rng(0).random((1, 8, 12, 3))
    ours = network.create(settings, 2, 3, [1 / 3] * 3, 1)
    np.testing.assert_allclose(special.softmax(ours(images), axis=-1), theirs(images), atol=1e-6)
    assert network.create(settings, 2, 3, [1 / 5] * 5, 1).output_shape[-1] == 5
    assert choices.shapes_for(ours, "own.keras", [], np.array([[9, 12]])) == {"shapes": [[12, 12]], "multiple": 4}
    with pytest.raises(UserError, match="takes 3 channels, and these cases have 1"):
        network.create(settings, 2, 1, [0.5] * 2, 1)
    with pytest.raises(UserError, match="from one batch of volumes"):
        network.create(settings, 3, 3, [0.5] * 2, 1)
    with pytest.raises(UserError, match="must have the size of its input"):
        network.multiple_of(saved_unet(tmp_path, padding="valid")[0], "own.keras")
