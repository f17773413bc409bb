"""The cells as Markdown and as a plot."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
from matplotlib.figure import Figure

from training.cli.tables.cases import (
    BUDGET,
    MOST_GAIN,
    MOST_WORK,
    STREAMED,
    SUBJECTS,
    TILE,
    TITLES,
    VOLUME_TILE,
    Subject,
)
from training.cli.tables.cells import PLANNED, PREDICTED, RAN, Cell, Key
from training.cli.tables.measure import FULL_PLAN, FULL_RUN
from training.flags import POLICIES, Precision

Cells = Mapping[Key, Cell]

_STEP = """\
A step counts the weights, the optimizer's state, the batch, the activations and the gradients. The optimizer is SGD
with momentum, AdamW for BERT, and Adam for CycleGAN and the U-Net. XLA is on for a GPU and on JAX, and otherwise off.
Published figures are other people's runs on GPUs of 12 GB, in float32."""
_LEGENDS = {  # for the cells of each basis, and for the columns that are not a policy
    PLANNED: f"""\
**A "plan" is the compiler's plan, not a run.** XLA compiled the step for the card, and its buffers fit in the memory.
It leaves out the workspace of cuDNN's convolutions and what CUDA itself takes, so allow a real card some room. The
search ends when a size fills {FULL_PLAN:.0%} of the memory, or when one that is at most 5% larger does not fit.
On a nearly full card XLA recomputes some cheap operations on its own, also under `False`.

A plan has no time. The factor beside it is the arithmetic of its convolutions and matrix products for the same amount
of input, against that of the row's plan under `False`.""",
    RAN: f"""\
A **"run"** is a real step within the memory, which on a CPU is a hard cap in a fresh process. The search ends when a
size fills {FULL_RUN:.0%} of the memory, or when one that is at most 5% larger runs out of it. On a CPU, the time beside
it is that of this one step, and includes optimising the graph.""",
    PREDICTED: """\
A "predicted" size has been neither compiled nor run yet. It comes from shapes alone, by the estimate that budgets use,
and reads low because that leaves a margin. If it has a time, that is of one smaller step, and is a rough figure.""",
    BUDGET: f"""\
"{BUDGET}" is a `zoo.Budget` of this memory. It can take the batch in slices, and still makes the plain model's update.
Slices cost no work where the examples are independent, as in BERT, but much work around batch norm. So the search tries
sizes about a fifth apart, and takes the largest for which the planner expects at most {MOST_WORK} times the plain work.
A "+" marks the end of that search, at about {MOST_GAIN} times the batch that shapes predict for `True`. A budget also
leaves room for cuDNN's workspace and a margin of a tenth, so it can be below a policy's plan.""",
    STREAMED: f"""\
"{STREAMED}" is `checkpoint=True` with frozen batch norm and `zoo.stream(tile={TILE})`. For the U-Net it is
`checkpoint="memory"` with `zoo.stream(tile={VOLUME_TILE})`, and its instance norm is live.""",
}
_WORDS = {PREDICTED: "predicted", PLANNED: "plan", RAN: "run"}
_PLOTTED = ("densenet121-32", "densenet-bc100", "resnet50", "bert-base-512", "bert-large-512")


def markdown(cells: Cells, memory: str, card: str | None, plot: str) -> str:
    present = {word for cell in cells.values() for word in (cell.basis, cell.policy)}
    parts = [f"# What fits in {memory}" + (f" on the {card}?" if card else "?"), _STEP]
    parts += [text for word, text in _LEGENDS.items() if word in present]
    parts.append(f"![The largest batch under each policy]({plot})")
    for precision in get_args(Precision):
        for name, title in TITLES.items():
            subjects = [subject for subject in SUBJECTS if subject.table == name]
            if text := _table(cells, subjects, precision):
                parts += [f"## {title}, in {precision}", text]
    devices = "; ".join(sorted({cell.device for cell in cells.values()}))
    return "\n\n".join([*parts, f"Made by `{_command(cells, memory, card)}`.", f"On: {devices}.\n"])


def _command(cells: Cells, memory: str, card: str | None) -> str:
    """That gives these cells."""
    precisions, present, names = {key[2] for key in cells}, {key[:2] for key in cells}, []
    for subject in SUBJECTS:
        own = [policy for policy in subject.policies if (subject.name, policy) in present]
        names += [subject.name] if tuple(own) == subject.policies else [f"{subject.name}:{policy}" for policy in own]
    words = ["zoo tables --memory", memory, *(["--card", card] if card else [])]
    words += ["--precision", *precisions] if len(precisions) == 1 else []
    return " ".join(words + ([] if names == [subject.name for subject in SUBJECTS] else ["--only", *names]))


def _table(cells: Cells, subjects: Sequence[Subject], precision: str) -> str:
    policies = list(dict.fromkeys(policy for subject in subjects for policy in subject.policies))
    rows = []
    for subject in subjects:
        keys = [(subject.name, policy, precision) for policy in policies]
        if own := [cells[key] for key in keys if key in cells]:
            is_small = any(cell.timed_at == str(subject.small) for cell in own)
            extras = [str(subject.small) if is_small else "", subject.published if precision == "float32" else ""]
            rows.append([subject.title, *(text_of(cells, key) for key in keys), *extras])
    if not rows:
        return ""
    lines = [["", *map(heading_of, policies), "Timed at", "Published"], ["---"] * len(rows[0]), *rows]
    used = [column for column in range(len(rows[0])) if any(row[column] for row in rows)]
    return "\n".join(f"| {' | '.join(line[column] for column in used)} |" for line in lines)


def heading_of(policy: str) -> str:
    return f"`{POLICIES[policy]!r}`" if policy in POLICIES else policy


def text_of(cells: Cells, key: Key) -> str:
    """A size, with how it was found and what it costs."""
    if (cell := cells.get(key)) is None:
        return ""
    size, notes = f"{cell.largest:,}" + "+" * (cell.policy == BUDGET and not cell.fails_at), [_WORDS[cell.basis]]
    plain = cells.get((cell.subject, "false", cell.precision))
    is_comparable = next(each.table for each in SUBJECTS if each.name == cell.subject) != "depth"
    if is_comparable and cell.multiplications and plain and plain.multiplications:
        notes.append(f"{cell.multiplications / plain.multiplications:.2f}×")
    elif cell.work and cell.basis != RAN:
        notes.append(f"about {cell.work:.1f}× the work")
    notes += [f"{float(f'{cell.step_seconds:.3g}'):,g} s"] if cell.step_seconds else []
    return f"{f'**{size}**' if cell.basis == RAN else size} ({', '.join(notes)})"


def plot(cells: Cells, memory: str, device: str) -> Figure:
    """The largest float32 batch of a few subjects, on a scale of logarithms."""
    present = [each for each in SUBJECTS if each.table == "batch" and (each.name, "true", "float32") in cells]
    subjects = [subject for subject in present if subject.name in _PLOTTED] or present
    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for shift, (policy, colour) in enumerate(zip((*POLICIES, BUDGET), ("0.6", "C1", "C0", "C2", "C4"), strict=True)):
        axes.bar(0, 0, color=colour, label=heading_of(policy).strip("`"))
        for place, subject in enumerate(subjects):
            if (cell := cells.get((subject.name, policy, "float32"))) and cell.largest:
                at, hatch = place + 0.18 * (shift - 2), "//" if cell.basis == PREDICTED else None
                bars = axes.bar(at, cell.largest, 0.18, color=colour, edgecolor="white", hatch=hatch)
                axes.bar_label(bars, [f"{cell.largest:,}"], fontsize=6.5)
    axes.set_xticks(np.arange(len(subjects)), [subject.title.replace(", ", "\n") for subject in subjects])
    axes.set_ylim(1, 3 * max([cell.largest for cell in cells.values()] + [1]))
    axes.set(yscale="log", ylabel="largest batch")
    solid = "the compiler's plans" if any(cell.basis == PLANNED for cell in cells.values()) else "runs"
    axes.set_title(f"{device}, {memory}, float32. Solid bars are {solid}, and any hatched ones are predicted.", size=10)
    axes.legend(title="checkpoint", fontsize="small", ncols=2)
    return figure
