"""Several models measured in one run, in turns, so that their times can be compared."""

import statistics
from collections.abc import Mapping, Sequence

import keras

import zoo
from benchmarks.page import Row, mib
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step


def against_stock(
    stock: keras.Model,
    ours: keras.Model,
    policies: Sequence[bool | str],
    batch_size: int,
    xla: bool,
    tracing: bool = False,
    input_shape: tuple[int, ...] | None = None,
    rounds: int | None = None,
) -> list[Row]:
    models = {"stock Keras": stock, **{f"checkpoint={policy!r}": zoo.checkpoint(ours, policy) for policy in policies}}
    return run(models, batch_size, "stock", xla, tracing, input_shape, rounds)


def run(
    models: Mapping[str, keras.Model],
    batch_size: int,
    first: str,
    xla: bool = False,
    tracing: bool = False,
    input_shape: tuple[int, ...] | None = None,
    rounds: int | None = None,
) -> list[Row]:
    """The highest peak of each, and the median over the rounds of its time over that of the `first`."""
    steps = [trace_step(model, batch_size, xla=xla, input_shape=input_shape) for model in models.values()]
    compile_all(steps)
    rounds = rounds or (1 if xla else 3)  # its peak never varies, and on a CPU its stock convolutions are very slow
    measured = list(zip(*([step.measure(steps=1) for step in steps] for _ in range(rounds)), strict=True))
    rows = []
    for name, step, own in zip(models, steps, measured, strict=True):
        seconds = [each.step_seconds for each in own]
        row = {
            "Mode": "XLA" if xla else "graph",
            "Model": name,
            "Peak, MiB": mib(max(each.peak_bytes for each in own)),
            "Step, s": f"{statistics.median(seconds):.2f}",
            f"Against {first}": ratio(seconds, [each.step_seconds for each in measured[0]]),
        }
        traced = f"{step.trace_seconds:.1f} ({step.trace_seconds / steps[0].trace_seconds:.2f}×)"
        rows.append({**row, "Tracing, s": traced} if tracing else row)
    return rows


def ratio(seconds: Sequence[float], against: Sequence[float]) -> str:
    """The median over the rounds, with its range."""
    ratios = [a / b for a, b in zip(seconds, against, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if min(ratios) < max(ratios) else ""
    return f"{statistics.median(ratios):.2f}×{spread}"


def compile_all(steps: Sequence[TracedStep]) -> None:
    """Take each step once, which optimises or compiles it."""
    for step in steps:
        with step.preserved():
            step.run(step.batch())
