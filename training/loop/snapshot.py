"""Snapshots: everything that changes in training, in one file. The one before it is kept too."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from training.cluster import Cluster
from training.errors import UserError
from training.output import console
from training.run import Run, replacing, writing


@dataclasses.dataclass
class Progress:
    """How far a run has come. The step alone fixes the schedule and the position in the data."""

    step: int = 0
    seconds: float = 0.0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    """Each metric, summed over the steps of the current epoch."""
    epochs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """The rows of metrics.csv."""
    best: dict[str, float] | None = None
    """The row of the whole epoch with the lowest validation loss."""


def save(run: Run, variables: Sequence[Any], progress: Progress) -> None:
    """Write a snapshot. Raises FloatingPointError rather than replace a good one with diverged weights."""
    values = [variable.numpy() for variable in variables]
    if not all(np.isfinite(value).all() for value in values):
        raise FloatingPointError("the weights are no longer finite")
    with replacing(run.snapshot_path, keep_as=run.previous_snapshot_path) as partial:
        np.savez(partial, *values, progress=json.dumps(dataclasses.asdict(progress)))


def keep_best(run: Run, save_model: Callable[[Path], object], progress: Progress) -> None:
    """Keep best.keras and best.json in step with a snapshot. Until an epoch has been chosen, the best is the last."""
    best, written = progress.best, None
    with contextlib.suppress(UserError):
        written = run.best()
    if not best or best["step"] == progress.step:
        supersedes = written and best and written["step"] < best["step"]
        with replacing(run.best_path, keep_as=run.previous_best_path if supersedes else None) as path:
            save_model(path)
    elif written and written["step"] > progress.step and run.previous_best_path.exists():
        with writing(run.best_path):  # the snapshot of that later epoch was lost, and it may not be the best again
            run.previous_best_path.replace(run.best_path)
    with replacing(run.best_epoch_path) as path:
        path.write_text(json.dumps(best, indent=2) + "\n")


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


def restore(run: Run, variables: Sequence[Any]) -> Progress:
    """Assign the values of the newest whole snapshot to `variables`, which are matched by position."""
    newest, previous = run.snapshot_path, run.previous_snapshot_path
    if (found := read(newest)) is None:
        fault = "damaged" if newest.exists() else "missing"
        if (found := read(previous)) is None:
            also = f", and {previous.name} is damaged" if previous.exists() else ""
            raise UserError(f"{newest} is {fault}{also}. Restore it from a copy, or start a new run in another --out.")
        console.print(f"Note: {newest} is {fault}, so the run goes on from {previous.name}, of step {found[0].step}.")
        if newest.exists():  # or the next snapshot would keep it in place of the whole one
            newest.replace(newest.with_suffix(".damaged"))
    progress, values = found
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        raise UserError(f"{newest} is of another model than config.json describes. Undo any edit to config.json.")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return progress


def read(path: Path) -> tuple[Progress, list[np.ndarray]] | None:
    """None if it is missing or damaged. The archive has a checksum for each array."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as stored:
                progress = Progress(**json.loads(stored["progress"].item()))
                return progress, [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
        except MemoryError:
            raise
        except Exception:  # a wrong byte fails differently in the archive's index, an array's header and its values
            return None
