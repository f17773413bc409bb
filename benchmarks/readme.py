"""The README's tables, from results/. `python -m benchmarks.readme` writes them in."""

import re
from pathlib import Path

from benchmarks.page import Row, read_table, table
from training.cli.tables import cells, pages
from training.cli.tables.cases import SUBJECTS

ROOT = Path(__file__).parents[1]
HEADLINE = ("densenet121-32", "resnet50", "bert-base-512", "bert-large-512")
RACES = {
    "densenet-bc100": "DenseNet-BC-100, batch 64",
    "resnet50": "ResNet-50, 224×224, batch 16",
    "bert-base": "BERT-base, 512 tokens, batch 2",
}
TOOLS = ("`keras.remat`", "PyTorch, checkpointed", "`checkpoint=True`", "`checkpoint=Budget(…)`")


def largest_batches() -> str:
    found = cells.read(ROOT / "results" / "tables-12GiB-cpu.csv")
    return pages.table(found, [each for each in SUBJECTS if each.name in HEADLINE], "float32", times=False)


def against_stock() -> str:
    rows: list[Row] = []
    for name, title in RACES.items():
        timed = {row["Model"]: row for row in reversed(read_table(ROOT / "results" / f"{name}.md")) if row["Step, s"]}
        stock, ours = timed["stock Keras"], timed["checkpoint=True"]
        peaks = {"Stock Keras, MiB": stock["Peak, MiB"], "`checkpoint=True`, MiB": ours["Peak, MiB"]}
        rows.append({"": f"[{title}](results/{name}.md)", **peaks, "Its time": ours["Against stock"].split()[0]})
    return table(rows)


def against_peers() -> str:
    rows: dict[str, Row] = {}
    for row in read_table(ROOT / "results" / "peers.md"):
        if row["Tool"] in TOOLS:
            cell = f"{row['Peak, MiB']} MiB, {row['Time'].split()[0]}"
            cell += " †" if "wrong" in row["Gradients"] + row["Statistics"] else ""
            family = rows.setdefault(row["Family"], {"": row["Family"], **dict.fromkeys(TOOLS, "")})
            family[row["Tool"]] = f"**{cell}**" if "yes" in row["Beats both"] else cell
    return table(list(rows.values()))


def on_a_gpu() -> str:
    rows: dict[str, Row] = {}
    for row in read_table(ROOT / "results" / "gpu-plans.md"):
        if "False" not in row["Tool"]:
            rows.setdefault(row["Network"], {"": row["Network"]})[row["Tool"].replace("checkpoint=", "")] = row[
                "H100, MiB"
            ]
    return table(list(rows.values()))


def updated(text: str) -> str:
    for make in (largest_batches, on_a_gpu, against_stock, against_peers):
        mark = f"<!-- {make.__name__} -->\n"
        text = re.sub(rf"{mark}\n(\|.*\n)*", f"{mark}\n{make()}\n", text)
    return text


if __name__ == "__main__":
    readme = ROOT / "README.md"
    readme.write_text(updated(readme.read_text(encoding="utf-8")), encoding="utf-8")
