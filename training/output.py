"""What commands print: reports go to standard output, progress and notes to standard error."""

import contextlib
import csv
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Column, Table

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_MAX_CONFUSION = 30


@contextlib.contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    """Keep notes and progress off the console, as on every rank but the first."""
    before, console.quiet = console.quiet, console.quiet or quiet
    try:
        yield
    finally:
        console.quiet = before


def describe(values: Mapping[str, Any]) -> str:
    """One line of names and values, such as "validation loss 0.6931, images 100"."""
    return ", ".join(
        f"{re.sub('^val_', 'validation_', name).replace('_', ' ')} {format(value, '.4g' * isinstance(value, float))}"
        for name, value in values.items()
    )


def print_json(report: Any) -> None:
    """Print plain data as strict JSON, in which a number that is not finite becomes null."""
    strict = json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def print_scores(report: Mapping[str, Any]) -> None:
    """Print the overall figures, then a row for each class with its row of the confusion matrix, or for each case."""
    overall = {name: value for name, value in report.items() if not isinstance(value, list | None)}
    print(describe(overall))
    for rows in (report["classes"], report["by_case"]) if "by_case" in report else ():
        print()
        print_table([*rows[0]][:1], [*rows[0]][1:], [[*row.values()] for row in rows])
    if "confusion" not in report:
        return
    print()
    classes, confusion = report["classes"], report["confusion"]
    shown = len(classes) if len(classes) <= _MAX_CONFUSION else 0
    headings = [*list(classes[0])[1:], *(f"as {number}" for number in range(shown))]
    rows = [[number, *classes[number].values(), *counts[:shown]] for number, counts in enumerate(confusion)]
    print_table(["", "class"], headings, rows)
    print('\n"as N" counts those taken for class N.' if shown else "\nThe confusion matrix is in the --json report.")


def print_table(names: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Under the headings `names`, which are aligned to the left, and then `figures`."""
    table = Table(*names, *(Column(heading, justify="right") for heading in figures), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if v is None else format(v, ".3f" if isinstance(v, float) else "") for v in row))
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def print_csv(rows: Sequence[Mapping[str, Any]], file: TextIO | None = None, header: bool = True) -> None:
    """Print rows under a header, such that a spreadsheet takes no cell for a formula."""
    writer = csv.writer(file or sys.stdout, lineterminator="\n")
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    writer.writerows([map(cell, headings)] * header)
    writer.writerows([cell(row.get(heading)) for heading in headings] for row in rows)


def cell(value: Any) -> Any:
    if isinstance(value, str):  # where the list separator is ; a spreadsheet starts a cell after one, quoted or not
        return re.sub(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@＝＋－＠])""", r"\1'", re.sub("\r(?!\n)", "\n", value))
    return f"{value:.9g}" if isinstance(value, float) else value  # nine digits identify a float32
