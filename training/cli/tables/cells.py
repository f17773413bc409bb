"""One cell of a table, and the CSV file that holds all of them between runs."""

import csv
from pathlib import Path
from typing import Any

import pydantic

from training.errors import UserError

PREDICTED, PLANNED, RAN = "predicted", "planned", "ran"
Key = tuple[str, str, str]


@pydantic.dataclasses.dataclass(frozen=True)
class Cell:
    subject: str
    policy: str
    precision: str
    largest: int  # 0 if nothing fits
    basis: str
    peak_bytes: int
    device: str
    step_seconds: float | None = None
    timed_at: str = ""
    fails_at: int | None = None  # the nearest larger size that was tried and did not fit
    work: float | None = None  # of a budget's step for each example, by the planner's estimate, over the plain step's
    multiplications: float | None = None  # in the compiler's plan, for each value of the batch

    @property
    def key(self) -> Key:
        return self.subject, self.policy, self.precision


def read(path: Path) -> dict[Key, Cell]:
    if not path.exists():
        return {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows: list[Any] = [{name: text for name, text in row.items() if text} for row in csv.DictReader(file)]
        return {cell.key: cell for cell in (Cell(**row) for row in rows)}
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(f"{path} is not as `zoo tables` wrote it. Move it away, or use --out.") from error
