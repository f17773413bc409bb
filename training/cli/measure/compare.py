"""`zoo compare`."""

import dataclasses
from typing import Any

import keras
import numpy as np

import zoo
from training import figures
from training.cli.commands import Compare
from training.cli.measure import subject
from training.errors import UserError, explained
from training.flags import POLICIES
from training.output import console, print_json, print_table
from training.recipes.common import runtime
from zoo.memory import Comparison, Row, StepSpec, allocator, devices, inputs_for, machine
from zoo.units import format_bytes, parse_bytes

_BUDGETS = 4  # that --plot tries, between the lowest peak and the highest


def run(flags: Compare) -> None:
    # With a cap, a step that is too large raises an error. Without one, the system kills the process.
    allocator.set_cap(machine.free_host_memory())
    if flags.plot is not None:
        figures.check_name(flags.plot)  # before the measurements, not after them
        if not flags.plot.parent.is_dir():
            raise UserError(f"There is no folder {flags.plot.parent} to write the plot in.")
    with explained():
        memory = machine.free_memory(flags.card) if flags.memory is None else parse_bytes(flags.memory)
        model, shape = subject.model_and_shape(flags)
        xla = runtime.uses_xla(flags.xla, model)
        where = machine.Machine.current(flags.card and devices.card_named(flags.card))
        source = f"{'from' if flags.card else 'on'} {where}"
        console.print(f"Measuring {source}.")
        if not flags.card and (unused := machine.unused_gpu()):
            console.print(f"Warning: {unused}")
        # A budget leaves room for Adam unless it is given an optimizer, and these steps have no optimizer state.
        spec = StepSpec(input_shape=shape, optimizer="sgd", xla=xla, card=flags.card)
        comparison = Comparison(model, flags.batch_size, spec)
        rows: dict[str, Row] = {}
        for name, policy in POLICIES.items():
            console.print(f"Measuring checkpoint {name}.")
            rows[name] = comparison.measure(policy, memory)
        budgets = {} if flags.plot is None else _sweep(comparison, rows, flags.batch_size, spec)

    setting: dict[str, Any] = {
        "model": flags.model,
        "input_shapes": [x.shape[1:] for x in keras.tree.flatten(inputs_for(model, 1, shape))],
        "batch_size": flags.batch_size,
        "precision": model.compute_dtype,
        "xla": xla,
    }
    every = rows | budgets
    if flags.json:
        policies = [{"policy": name, "out_of_memory": r.peak_bytes is None, **vars(r)} for name, r in every.items()]
        print_json({**setting, "memory_bytes": memory, "machine": dataclasses.asdict(where), "policies": policies})
    else:
        print(f"{_title(**setting)}\n")
        headings = ["peak", "", "step", "", "gradient error", f"largest batch in {format_bytes(memory)}"]
        print_table(["checkpoint"], headings, [[name, *_cells(row, rows["false"])] for name, row in every.items()])
        print("\nOne forward and backward pass. The largest batch allows for Adam; `zoo max-batch` confirms one.")
        print(f"Measured {source}.")
    if all(row.peak_bytes is None for row in rows.values()):
        raise UserError("Every policy ran out of memory. Try a smaller --batch-size or --image-size.")
    if flags.plot is not None:
        figures.memory_against_time(rows, budgets, f"{_title(**setting)}\n{where}", flags.plot)
        console.print(f"Wrote {flags.plot}.")


def _sweep(comparison: Comparison, rows: dict[str, Row], batch_size: int, spec: StepSpec) -> dict[str, Row]:
    peaks = [row.peak_bytes for row in rows.values() if row.peak_bytes is not None]
    amounts = np.geomspace(min(peaks), max(peaks), _BUDGETS + 2)[1:-1].tolist() if peaks else []
    found = {}
    for name, amount in {f"budget {format_bytes(amount)}": int(amount) for amount in amounts}.items():
        console.print(f"Measuring a {name}.")
        try:
            found[name] = comparison.measure(zoo.Budget(amount, batch_size, **vars(spec)))
        except zoo.BudgetError as error:
            console.print(f"No plan fits it: the smallest budget is {format_bytes(error.smallest)}.")
    return found


def _title(model: str, input_shapes: list[tuple[int, ...]], batch_size: int, precision: str, xla: bool) -> str:
    shapes = " and ".join("×".join(map(str, shape)) or "1" for shape in dict.fromkeys(input_shapes))
    return f"{model} on {shapes}, batch {batch_size}, {precision}, XLA {'on' if xla else 'off'}"


def _cells(row: Row, plain: Row) -> list[str]:
    largest = "" if row.max_batch_size is None else f"{row.max_batch_size:,}"
    if row.peak_bytes is None:
        return ["out of memory", "", "", "", "", largest]
    return [
        format_bytes(row.peak_bytes),
        f"{row.peak_bytes / plain.peak_bytes:.2f}×" if plain.peak_bytes else "",
        f"{row.step_seconds:.3g} s" if row.step_seconds else "",
        f"{row.step_seconds / plain.step_seconds:.2f}×" if row.step_seconds and plain.step_seconds else "",
        "" if row.gradient_error is None else f"{row.gradient_error:.1e}" if row.gradient_error else "0",
        largest,
    ]
