"""What commands print: reports go to standard output, progress and notes to standard error."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def describe(values: Mapping[str, Any]) -> str:
    """One line of names and values, such as "test loss 0.6931, images 100"."""
    return ", ".join(
        f"{name.replace('_', ' ')} {format(value, '.4g' if isinstance(value, float) else '')}"
        for name, value in values.items()
    )


def print_json(report: Any) -> None:
    """Print plain data as strict JSON, in which a number that is not finite becomes null."""
    strict = json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print rows under a header, such that a spreadsheet takes no cell for a formula."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value
