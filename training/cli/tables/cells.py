"""One cell of a table, and the CSV file that holds all of them between runs."""

import csv
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from training.errors import UserError
from training.output import print_csv
from training.run import replacing

PREDICTED, RAN = "predicted", "ran"
Key = tuple[str, str, str]


@dataclasses.dataclass(frozen=True)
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

    @property
    def key(self) -> Key:
        return self.subject, self.policy, self.precision


def read(path: Path) -> dict[Key, Cell]:
    if not path.exists():
        return {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return {cell.key: cell for cell in map(_parsed, csv.DictReader(file))}
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise UserError(f"{path} is not as `zoo tables` wrote it ({error!r}). Move it away, or use --out.") from error


def write(path: Path, cells: Iterable[Cell]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        print_csv([dataclasses.asdict(cell) for cell in cells], file)


def _parsed(row: dict[str, str]) -> Cell:
    numbers = {name: int(row[name]) for name in ("largest", "peak_bytes")}
    return Cell(**{**row, **numbers, "step_seconds": float(row["step_seconds"]) if row["step_seconds"] else None})  # type: ignore[arg-type]
