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


def describe(values: Mapping[str, Any], split: str = "test") -> str:
    """One line of names and values, such as "test loss 0.6931, images 100".

    The keys of held-out metrics begin with `test_` whichever split they are of, so the line names that `split` instead.
    """
    prefix = "" if split == "all" else f"{split} "
    return ", ".join(
        f"{re.sub('^test_', prefix, name).replace('_', ' ')} {format(value, '.4g' if isinstance(value, float) else '')}"
        for name, value in values.items()
    )


def print_json(report: Any) -> None:
    """Print plain data as strict JSON, in which a number that is not finite becomes null."""
    strict = json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def print_scores(report: Mapping[str, Any]) -> None:
    """Print the overall figures, then a row for each class with its row of the confusion matrix."""
    overall = {name: value for name, value in report.items() if not isinstance(value, list | None)}
    print(describe(overall, report.get("split", "test")))
    if "classes" not in report:
        return
    print()
    classes, confusion = report["classes"], report["confusion"]
    shown = len(classes) if len(classes) <= _MAX_CONFUSION else 0
    headings = [*list(classes[0])[1:], *(f"as {number}" for number in range(shown))]
    table = Table("", "class", *(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for number, (figures, counts) in enumerate(zip(classes, confusion, strict=True)):
        values = [number, *figures.values(), *counts[:shown]]
        table.add_row(*("-" if v is None else format(v, ".3f" if isinstance(v, float) else "") for v in values))
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
    print('\n"as N" counts those taken for class N.' if shown else "\nThe confusion matrix is in the --json report.")


def print_csv(rows: Sequence[Mapping[str, Any]], file: TextIO | None = None) -> None:
    """Print rows under a header, such that a spreadsheet takes no cell for a formula."""
    writer = csv.writer(file or sys.stdout, lineterminator="\n")
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    writer.writerow(map(cell, headings))
    writer.writerows([cell(row.get(heading)) for heading in headings] for row in rows)


def cell(value: Any) -> Any:
    if isinstance(value, str):  # where the list separator is ; a spreadsheet starts a cell after one, quoted or not
        return re.sub(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@＝＋－＠])""", r"\1'", re.sub("\r(?!\n)", "\n", value))
    return f"{value:.9g}" if isinstance(value, float) else value  # nine digits identify a float32
