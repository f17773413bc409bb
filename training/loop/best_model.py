"""Keeping best.keras and best.json in step with the snapshots, which are written first."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from training.errors import UserError
from training.loop.snapshot import Progress
from training.run import Run, replacing, writing


def update(run: Run, save_model: Callable[[Path], object], progress: Progress) -> None:
    """After a snapshot has been written or restored. Until an epoch has been chosen, the best model is the last."""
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
