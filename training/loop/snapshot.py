"""Snapshots: everything that changes in training, in one file that is replaced atomically."""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from training.cluster import Cluster
from training.errors import UserError
from training.run import replacing


@dataclasses.dataclass
class Progress:
    """How far a run has come. The step alone fixes the schedule and the position in the data."""

    step: int = 0
    seconds: float = 0.0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    """Each metric, summed over the steps of the current epoch."""
    epochs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """The rows of metrics.csv."""


def save(path: Path, variables: Sequence[Any], progress: Progress) -> None:
    """Write a snapshot. Raises FloatingPointError rather than replace a good one with diverged weights."""
    values = [variable.numpy() for variable in variables]
    if not all(np.isfinite(value).all() for value in values):
        raise FloatingPointError("the weights are no longer finite")
    with replacing(path) as partial:
        np.savez(partial, *values, progress=json.dumps(dataclasses.asdict(progress)))


def require_agreement(variables: Sequence[Any], cluster: Cluster) -> None:
    """Refuse to go on if the replicas have drifted apart, by more than different hardware would explain."""
    if cluster.size == 1:
        return
    own = [[_fingerprint(copy) for copy in cluster.copies(variable)] for variable in variables]
    prints = np.concatenate(cluster.gather(own), axis=1)  # (variable, replica, 2)
    if not np.isfinite(prints).all():
        raise FloatingPointError("the weights are no longer finite")
    apart = np.abs(prints - prints[:, :1]).max(axis=-1) > 1e-5 * prints[:, :1, 0]
    if apart.any():
        index, replica = np.argwhere(apart)[0]
        raise UserError(
            f"Replica {replica} no longer agrees with replica 0 on {getattr(variables[index], 'path', 'the pools')}, "
            "so no snapshot was written. Check the network and the devices, then --resume from the last one."
        )


def _fingerprint(value: np.ndarray) -> tuple[float, float]:
    """Two numbers that change if any element does: the norm, and the projection on a fixed irregular direction."""
    flat = np.ravel(value).astype(np.float64)
    return float(np.linalg.norm(flat)), float(flat @ np.cos(np.arange(len(flat), dtype=np.float64)))


def restore(path: Path, variables: Sequence[Any]) -> Progress:
    """Assign the snapshot's values to `variables`, which are matched by position."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            progress = Progress(**json.loads(stored["progress"].item()))
            values = [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged. Restore it from a copy, or start a new run in another --out.") from error
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        raise UserError(f"{path} is of another model than config.json describes. Undo any edit to config.json.")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return progress
