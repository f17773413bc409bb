"""A section of a page of results/: a table, with the method, the command and the machine."""

import dataclasses
import inspect
import json
import math
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import pages
from benchmarks.pages import Row
from zoo.memory.machine import Machine

Part = tuple[str, Callable[[], list[Row]]]  # a name, and the work for rows that are measured together
Parts = Callable[..., Iterable[Part]]

VERSIONS = "Versions"  # of other libraries, which a row may carry for the foot of the section
SECTIONS: dict[str, "Section"] = {}


@dataclasses.dataclass(frozen=True)
class Section:
    name: str
    parts: Parts  # its docstring is the section's title and method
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
        text = f"## {title.rstrip('.')}\n\n{method}\n\n{pages.table(rows)}\n\nMade by {command}.\n\nOn: {where}.\n"
        pages.write(self.name, text)
        return text


def section(
    name: str, data: str | None = None, finish: Callable[[list[Row]], list[Row]] = list
) -> Callable[[Parts], Parts]:
    def register(parts: Parts) -> Parts:
        SECTIONS[name] = Section(name, parts, data, finish)
        return parts

    return register


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f}"
