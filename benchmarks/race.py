"""Several models measured in one run, in turns, so that their times can be compared."""

import statistics
from collections.abc import Mapping, Sequence

import keras

import zoo
from benchmarks.page import Row, mib
from zoo.memory.trace import trace_step


def against_stock(
    stock: keras.Model, ours: keras.Model, policies: Sequence[bool | str], batch_size: int, xla: bool, rounds: int
) -> list[Row]:
    """The highest peak of each, and the median over the rounds of its time over the stock model's."""
    models: Mapping[str, keras.Model] = {
        "stock Keras": stock,
        **{f"checkpoint={policy!r}": zoo.checkpoint(ours, policy) for policy in policies},
    }
    steps = [trace_step(model, batch_size, xla=xla) for model in models.values()]
    measured = list(zip(*([step.measure(steps=1) for step in steps] for _ in range(rounds)), strict=True))
    rows = []
    for name, step, own in zip(models, steps, measured, strict=True):
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(own, measured[0], strict=True)]
        rows.append(
            {
                "Mode": "XLA" if xla else "graph",
                "Model": name,
                "Peak, MiB": mib(max(each.peak_bytes for each in own)),
                "Step, s": f"{statistics.median(each.step_seconds for each in own):.2f}",
                "Against stock": f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
                "Tracing, s": f"{step.trace_seconds:.1f}",
                "First step, s": f"{own[0].first_step_seconds:.1f}",
            }
        )
    return rows
