"""The cells as Markdown and as a plot."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
from matplotlib.figure import Figure

from training.cli.tables.cases import BUDGET, MOST_IN_SLICES, STREAMED, SUBJECTS, TILE, TITLES, VOLUME_TILE, Subject
from training.cli.tables.cells import RAN, Cell, Key
from training.flags import POLICIES, Precision

Cells = Mapping[Key, Cell]

_METHOD = f"""\
A step counts the weights, the optimizer's state, the batch, activations, gradients and kernels' scratch space. The
optimizer is SGD with momentum, AdamW for BERT, and Adam for CycleGAN and the U-Net. XLA is on with a GPU or on JAX, and
otherwise off.

A **bold** size ran: one real step within the memory, which on a CPU was a hard cap in a fresh process. A size at most
5% larger was tried and did not fit; the CSV file has it as `fails_at`. Every other size is predicted from shapes, with
the estimate that budgets use and its margin of a tenth, and was not run.

A time is that of one step, at the size in its cell unless "Timed at" names another. It has the optimizer's update,
which is much of a small step, and is taken once, so it is a rough figure. On a CPU, BERT is timed in a graph that takes
any length.

"{BUDGET}" is a `zoo.Budget` of this memory, which takes slices of the batch. It is tried up to {MOST_IN_SLICES:,}
examples. Its work is the plan's estimate of the time for each example, against the plain step's.

"{STREAMED}" is `checkpoint=True` with frozen batch norm and `zoo.stream(tile={TILE})`. For the U-Net it is
`checkpoint="memory"` with `zoo.stream(tile={VOLUME_TILE})`, and its instance norm is live. Published figures are for 12
GB GPUs, in float32."""
_PLOTTED = ("densenet121-32", "densenet-bc100", "resnet50", "bert-base-512", "bert-large-512")


def markdown(cells: Cells, memory: str, plot: str) -> str:
    parts = [f"# What fits in {memory}", _METHOD, f"![The largest batch under each policy]({plot})"]
    for precision in get_args(Precision):
        for name, title in TITLES.items():
            subjects = [subject for subject in SUBJECTS if subject.table == name]
            if text := table(cells, subjects, precision):
                parts += [f"## {title}, in {precision}", text]
    devices = "; ".join(sorted({cell.device for cell in cells.values()}))
    parts.append(f"Made by `zoo tables --memory {memory}`, whose other flags can leave cells or times out.")
    return "\n\n".join([*parts, f"On: {devices}.\n"])


def table(cells: Cells, subjects: Sequence[Subject], precision: str, times: bool = True) -> str:
    policies = list(dict.fromkeys(policy for subject in subjects for policy in subject.policies))
    rows = []
    for subject in subjects:
        own = [cells.get((subject.name, policy, precision)) for policy in policies]
        if any(own):
            is_small = times and any(cell and cell.timed_at == str(subject.small) for cell in own)
            extras = [str(subject.small) if is_small else "", subject.published if precision == "float32" else ""]
            rows.append([subject.title, *(_text(cell, times) for cell in own), *extras])
    if not rows:
        return ""
    headings = ["", *(f"`{POLICIES[policy]!r}`" if policy in POLICIES else policy for policy in policies)]
    lines = [[*headings, "Timed at", "Published"], ["---"] * len(rows[0]), *rows]
    used = [column for column in range(len(rows[0])) if any(row[column] for row in rows)]
    return "\n".join(f"| {' | '.join(line[column] for column in used)} |" for line in lines)


def _text(cell: Cell | None, times: bool) -> str:
    if cell is None:
        return ""
    size = f"**{cell.largest:,}**" if cell.basis == RAN else f"{cell.largest:,}"
    costs = [f"{cell.work:g}× the work"] if cell.work else []
    costs += [f"{cell.step_seconds:.3g} s"] if times and cell.step_seconds else []
    return f"{size} ({', '.join(costs)})" if costs else size


def plot(cells: Cells, memory: str) -> Figure:
    """The largest float32 batch of a few subjects, on a scale of logarithms. A hatched bar is a prediction."""
    present = [each for each in SUBJECTS if each.table == "batch" and (each.name, "true", "float32") in cells]
    subjects = [subject for subject in present if subject.name in _PLOTTED] or present
    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for shift, (policy, colour) in enumerate(zip(POLICIES, ("0.6", "C1", "C0", "C2"), strict=True)):
        axes.bar(0, 0, color=colour, label=repr(POLICIES[policy]))
        for place, subject in enumerate(subjects):
            if (cell := cells.get((subject.name, policy, "float32"))) and cell.largest:
                at, hatch = place + 0.23 * (shift - 1.5), None if cell.basis == RAN else "//"
                bars = axes.bar(at, cell.largest, 0.23, color=colour, edgecolor="white", hatch=hatch)
                axes.bar_label(bars, [f"{cell.largest:,}"], fontsize=6.5)
    axes.set_xticks(np.arange(len(subjects)), [subject.title.replace(", ", "\n") for subject in subjects])
    axes.set_ylim(1, 3 * max([cell.largest for cell in cells.values()] + [1]))
    axes.set(yscale="log", ylabel="largest batch")
    devices = ", ".join(sorted({cell.device.partition(" ")[0] for cell in cells.values()}))
    axes.set_title(
        f"Training in {memory} and float32, on a {devices}. Solid bars ran; hatched ones are predicted.", size=10
    )
    axes.legend(title="checkpoint", fontsize="small", ncols=2)
    return figure
