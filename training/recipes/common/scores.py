"""What a classifier got right and wrong on held-out examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

Report = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Scores:
    loss: float
    confusion: np.ndarray  # counts, by (true class, predicted class)

    def metrics(self) -> dict[str, float]:
        """The figures of each epoch."""
        return {"test_loss": self.loss, "test_accuracy": float(self.confusion.trace() / self.confusion.sum())}

    def report(self, class_names: Sequence[str], noun: str, areas: Sequence[float | None]) -> Report:
        """The figures of `zoo evaluate`. A ratio with nothing to count is None."""
        hits, true, predicted = self.confusion.diagonal(), self.confusion.sum(axis=1), self.confusion.sum(axis=0)
        classes = [
            {
                "class": name,
                noun: int(true[at]),
                "precision": _ratio(hits[at], predicted[at]),
                "recall": _ratio(hits[at], true[at]),
                "f1": _ratio(2 * hits[at], true[at] + predicted[at]),
                "auc": areas[at],
            }
            for at, name in enumerate(class_names)
        ]
        known = [area for area in (areas[1:] if len(areas) == 2 else areas) if area is not None]
        return {
            **self.metrics(),
            "balanced_accuracy": float(np.mean(hits[true > 0] / true[true > 0])),
            "auc": float(np.mean(known)) if known else None,
            noun: int(true.sum()),
            "classes": classes,
            "confusion": self.confusion.tolist(),
        }


def areas_under_curves(labels: np.ndarray, probabilities: np.ndarray) -> list[float | None]:
    """Each class's area under its ROC curve: how often one of its examples outranks another's, with a tie as half."""
    areas = []
    for at, scores in enumerate(probabilities.T):
        own, others = scores[labels == at], np.sort(scores[labels != at])
        twice = np.searchsorted(others, own, "left").sum() + np.searchsorted(others, own, "right").sum()
        areas.append(_ratio(int(twice), 2 * len(own) * len(others)))
    return areas


def _ratio(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None
