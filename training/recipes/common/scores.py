"""What a classifier got right and wrong on held-out examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from training.cluster import ALONE, Cluster
from training.data.splits import VALIDATION

Report = dict[str, Any]


def named(metrics: dict[str, float], split: str) -> dict[str, float]:
    """A validation split may choose the model, so its scores never pass for test scores."""
    return {f"{'val' if split == VALIDATION else 'test'}_{name}": value for name, value in metrics.items()}


def metrics(logits: np.ndarray, labels: np.ndarray, split: str, cluster: Cluster = ALONE) -> dict[str, float]:
    """The figures of each epoch, over the examples of all processes."""
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits).numpy()
    own = [float(losses.sum(dtype=np.float64)), int((logits.argmax(axis=-1) == labels).sum()), len(labels)]
    loss, hits, count = np.sum(cluster.gather(own), axis=0).tolist()
    return named({"loss": loss / count, "accuracy": hits / count}, split)


def report(logits: np.ndarray, labels: np.ndarray, names: Sequence[str], noun: str, split: str) -> Report:
    """The figures of `zoo evaluate`. A ratio with nothing to count is None."""
    confusion = np.zeros((len(names), len(names)), np.int64)  # by true class, and then by predicted class
    np.add.at(confusion, (labels, logits.argmax(axis=-1)), 1)
    hits, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    areas = [area_under_curve(labels == at, own) for at, own in enumerate(tf.nn.softmax(logits).numpy().T)]
    classes = [
        {
            "class": name,
            noun: int(true[at]),
            "precision": _ratio(hits[at], predicted[at]),
            "recall": _ratio(hits[at], true[at]),
            "f1": _ratio(2 * hits[at], true[at] + predicted[at]),
            "auc": areas[at],
        }
        for at, name in enumerate(names)
    ]
    known = [area for area in (areas[1:] if len(areas) == 2 else areas) if area is not None]
    balanced, auc = float(np.mean(hits[true > 0] / true[true > 0])), float(np.mean(known)) if known else None
    overall = {**metrics(logits, labels, split), "balanced_accuracy": balanced, "auc": auc, noun: len(labels)}
    return {**overall, "classes": classes, "confusion": confusion.tolist()}


def area_under_curve(is_own: np.ndarray, scores: np.ndarray) -> float | None:
    """Under a class's ROC curve: how often one of its examples outranks another's, with a tie as half."""
    own, others = scores[is_own], np.sort(scores[~is_own])
    twice = np.searchsorted(others, own, "left").sum() + np.searchsorted(others, own, "right").sum()
    return _ratio(int(twice), 2 * len(own) * len(others))


def _ratio(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None
