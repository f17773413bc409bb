"""The README's tables, from results/. `make docs` writes them in."""

import re
from pathlib import Path

from benchmarks import pages
from benchmarks.pages import Row, table
from training.cli.tables import cells
from training.cli.tables.cases import BUDGET, SUBJECTS
from training.cli.tables.pages import heading_of, text_of

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
TOOLS = {  # the README's headings for those of results/peers.md
    "stock Keras": "Plain Keras",
    "`keras.remat`": "`keras.remat`",
    "PyTorch, checkpointed": "PyTorch's checkpointing",
    "`checkpoint=False`": "Ours, `False`",
    "`checkpoint=True`": "Ours, `True`",
    "`checkpoint='memory'`": "Ours, `'memory'`",
}
DEVICES = {"T4, 12 GiB": "12GiB-t4", "H100, 80 GiB": "80GiB-h100", "CPU, 12 GiB": "12GiB-cpu"}


def largest_batches() -> str:
    rows = []
    for subject in (each for each in SUBJECTS if each.headline):
        for device, name in DEVICES.items():
            every = cells.read(RESULTS / f"tables-{name}.csv")
            found = {key: cell for key, cell in every.items() if cell.basis != cells.PREDICTED}
            keys = [(subject.name, policy, "float32") for policy in ("false", "true", "memory", BUDGET)]
            rows.append({"": subject.title, "On": device, **{heading_of(key[1]): text_of(found, key) for key in keys}})
    return table(rows)


def against_peers() -> str:
    rows: dict[str, Row] = {}
    for row in pages.read("peers", RESULTS):
        if row["Tool"] in TOOLS:
            family = rows.setdefault(row["Family"], {"": row["Family"], **dict.fromkeys(TOOLS.values(), "")})
            wrong = " †" if "wrong" in row["Gradients"] + row["Statistics"] else ""
            family[TOOLS[row["Tool"]]] = f"{row['Peak, MiB']} MiB, {row['Time'].split()[0]}{wrong}"
    return table(list(rows.values()))


def updated(text: str) -> str:
    for make in (against_peers, largest_batches):
        mark = f"<!-- {make.__name__} -->\n"
        text = re.sub(rf"{mark}\n(\|.*\n)*", f"{mark}\n{make()}\n", text)
    return text


if __name__ == "__main__":
    readme = ROOT / "README.md"
    readme.write_text(updated(readme.read_text(encoding="utf-8")), encoding="utf-8")
