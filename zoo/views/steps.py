"""Logits in tiles wherever a model's step uses them, and a plan that says what came of that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from zoo.backend import row_sizes
from zoo.backend.interface import Outcome
from zoo.engine import row_tiles
from zoo.plan.costs import TILED_ATTENTION, TILED_LOGITS
from zoo.plan.report import Report

_T = TypeVar("_T")


@dataclasses.dataclass
class StepTiles:
    """What a model's plan puts in tiles. `True` takes only logits, and silently does without where it cannot."""

    attention: bool
    logits: bool
    outcome: Outcome | None = None  # of the training step that was traced last

    def in_step(self, model: keras.Model, code: Callable[[], _T], is_training: bool = True) -> _T:
        def tell(outcome: Outcome) -> None:
            self.outcome = outcome if is_training else self.outcome

        has_head = self.logits and any(
            max(weight.shape, default=0) >= row_sizes.LEAST_VOCABULARY // 2 for weight in model.weights
        )
        return row_tiles.in_step(code, tell, self.attention, has_head) if has_head or self.attention else code()

    def on_logits(self, outputs: Any, code: Callable[[], _T]) -> _T:
        return row_tiles.on_logits(outputs, code, self.logits, self.attention)

    def amended(self, report: Report) -> Report:
        """The planner sees neither the loss, nor the real sizes, nor whether the step is traced at all."""
        if self.outcome is None:
            notes = {TILED_LOGITS: f"{TILED_LOGITS} if the loss allows"}
        else:
            found = zip((TILED_ATTENTION, TILED_LOGITS), self.outcome, strict=True)
            notes = {note: _as_run(note, each) for note, each in found if each is not None}
        actions = ("; ".join(notes.get(part, part) for part in row.action.split("; ")) for row in report.rows)
        rows = (dataclasses.replace(row, action=action) for row, action in zip(report.rows, actions, strict=True))
        return dataclasses.replace(report, rows=tuple(rows))


def _as_run(note: str, in_tiles: Sequence[bool]) -> str:
    if in_tiles and all(in_tiles):
        return note
    return note.replace(
        "in tiles", f"whole in {in_tiles.count(False)} of {len(in_tiles)} places" if any(in_tiles) else "whole"
    )
