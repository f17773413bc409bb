"""The README's tables, from results/. `make docs` writes them in."""

import re
from pathlib import Path

from benchmarks.page import Row, read_table, table
from training.cli.tables import cells, pages
from training.cli.tables.cases import SUBJECTS

ROOT = Path(__file__).parents[1]
HEADLINE = ("densenet121-32", "resnet50", "bert-base-512", "bert-large-512")
TOOLS = {  # the README's headings for those of results/peers.md
    "stock Keras": "Plain Keras",
    "`keras.remat`": "`keras.remat`",
    "PyTorch, checkpointed": "PyTorch's checkpointing",
    "`checkpoint=False`": "Ours, `False`",
    "`checkpoint=True`": "Ours, `True`",
    "`checkpoint='memory'`": "Ours, `'memory'`",
}


def largest_batches() -> str:
    found = cells.read(ROOT / "results" / "tables-12GiB-cpu.csv")
    return pages.table(found, [each for each in SUBJECTS if each.name in HEADLINE], "float32", times=False)


def against_peers() -> str:
    rows: dict[str, Row] = {}
    for row in read_table(ROOT / "results" / "peers.md"):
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
