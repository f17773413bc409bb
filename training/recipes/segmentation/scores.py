"""How well predicted masks overlap the true ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from training.data.segmentation.legend import IGNORED
from training.recipes.common.scores import Report, named

ABSENT = (
    "A class that is neither in a case's mask nor in its prediction has no score there, and is left out of the means. "
    "One that is in only one of them scores 0. The background is not scored."
)


def overlaps(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """The pixels of each class that are (both, true, predicted)."""
    truth, predicted = truth[counts := truth != IGNORED], predicted[counts]
    return np.stack([np.bincount(each, minlength=classes) for each in (truth[truth == predicted], truth, predicted)])


def dice_and_iou(found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the `overlaps` of each case. Both are (cases, classes without the background), masked where ABSENT says."""
    both, either = found[:, 0, 1:], np.ma.masked_equal(found[:, 1:, 1:].sum(axis=1, dtype=float), 0)
    return 2 * both / either, both / (either - both)


def mean(scores: np.ndarray) -> float | None:
    """Over the cases, if it has several, and then over the classes."""
    return _plain(np.ma.atleast_2d(scores).mean(axis=0).mean())


def report(found: np.ndarray, sources: Sequence[str], names: Sequence[str], split: str) -> Report:
    dice, iou = dice_and_iou(found)
    pooled, _ = dice_and_iou(found.sum(axis=0, keepdims=True))
    classes = [
        {"class": name, "cases": int(np.ma.count(dice[:, at])), "dice": mean(dice[:, at]), "iou": mean(iou[:, at])}
        | {"pooled_dice": _plain(pooled[0, at])}
        for at, name in enumerate(names[1:])
    ]
    by_case = [
        {"case": source, "dice": mean(dice[at]), "iou": mean(iou[at])}
        | {f"dice_{name}": _plain(score) for name, score in zip(names[1:], dice[at], strict=True)}
        | {f"iou_{name}": _plain(score) for name, score in zip(names[1:], iou[at], strict=True)}
        for at, source in enumerate(sources)
    ]
    overall: dict[str, Any] = {"dice": mean(dice), "iou": mean(iou)}
    return {**named(overall, split), "cases": len(sources), "classes": classes, "by_case": by_case}


def _plain(score: Any) -> float | None:
    return None if score is np.ma.masked else float(score)
