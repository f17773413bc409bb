"""A page of results/: a table, with the method, the command and the machine."""

import dataclasses
import inspect
import json
import math
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from zoo.memory.machine import Machine

Row = dict[str, Any]
Part = tuple[str, Callable[[], list[Row]]]  # a name, and the work for rows that are measured together
Parts = Callable[..., Iterable[Part]]

VERSIONS = "Versions"  # of other libraries, which a row may carry for the foot of the page
PAGES: dict[str, "Page"] = {}


@dataclasses.dataclass(frozen=True)
class Page:
    name: str
    parts: Parts  # its docstring is the page's title and method
    data: str | None  # what --data must name
    finish: Callable[[list[Row]], list[Row]]  # makes the table's rows from those of all the parts

    def write(self, data: Path | None, resume: bool, minutes: float = math.inf) -> str:
        finished, end = Path("build", "benchmarks", self.name), time.monotonic() + 60 * minutes
        if not resume:
            shutil.rmtree(finished, ignore_errors=True)
        finished.mkdir(parents=True, exist_ok=True)
        rows: list[Row] = []
        for name, measure in self.parts(data) if self.data else self.parts():
            file = finished / f"{name}.json"
            if not file.exists():
                if time.monotonic() > end:
                    return f"Stopped before {name}. Run the command again with --resume."
                file.write_text(json.dumps(measure()))
                print(file.read_text(), flush=True)
            rows += json.loads(file.read_text())
        rows = self.finish(rows)
        title, _, method = (inspect.getdoc(self.parts) or "").partition("\n\n")
        backend = "KERAS_BACKEND=jax " * (Machine.current().jax is not None)
        command = f"`{backend}python -m benchmarks {self.name}" + (
            f" --data DATA`, where DATA is {self.data}" if self.data else "`"
        )
        libraries = dict.fromkeys(each for row in rows if VERSIONS in row for each in row.pop(VERSIONS).split(", "))
        where = ", ".join([str(Machine.current()), *libraries])
        text = f"# {title.rstrip('.')}\n\n{method}\n\n{table(rows)}\n\nMade by {command}.\n\nOn: {where}.\n"
        Path("results", f"{self.name}.md").write_text(text, encoding="utf-8")
        return text


def page(
    name: str, data: str | None = None, finish: Callable[[list[Row]], list[Row]] = list
) -> Callable[[Parts], Parts]:
    def register(parts: Parts) -> Parts:
        PAGES[name] = Page(name, parts, data, finish)
        return parts

    return register


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f}"


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def read_table(path: Path) -> list[Row]:
    """The rows of a page that was written."""
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows]
