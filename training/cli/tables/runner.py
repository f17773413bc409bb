"""`zoo tables`: the cheap work for all cells first, with the files rewritten after each piece of it."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence
from typing import get_args

from training.cli.commands import Tables
from training.cli.tables import cells, measure, pages
from training.cli.tables.cases import BUDGET, SUBJECTS
from training.cli.tables.cells import PREDICTED, Cell, Key
from training.errors import UserError, explained
from training.flags import Precision
from training.output import console, print_json
from training.run import replacing, write_csv
from zoo.memory import devices, machine
from zoo.units import format_bytes, parse_bytes

_BY_NAME = {subject.name: subject for subject in SUBJECTS}


def run(flags: Tables) -> None:
    with explained():
        memory, chosen, card = parse_bytes(flags.memory), _chosen(flags), flags.card and devices.card_named(flags.card)
    where = machine.Machine.current(card)
    amount = f"{memory / 2**30:g}GiB" if memory >= 2**30 else f"{memory / 2**20:g}MiB"
    stem = flags.out / f"tables-{amount}-{(card or where.device).lower()}"
    table, page, plot = (stem.with_name(f"{stem.name}.{suffix}") for suffix in ("csv", "md", "png"))
    flags.out.mkdir(parents=True, exist_ok=True)
    found = cells.read(table)

    def fill(doing: str, keys: Sequence[Key], work: Callable[[Key], Cell]) -> None:
        for number, key in enumerate(keys, 1):
            console.print(f"{doing} {number} of {len(keys)}: {', '.join(key)}")
            gc.collect()
            with explained():
                found[key] = work(key)
            write()

    def write() -> None:
        write_csv([vars(found[key]) for key in _chosen(Tables()) if key in found], table, "utf-8")
        with replacing(page) as path:
            path.write_text(pages.markdown(found, amount, card, plot.name), encoding="utf-8")
        with replacing(plot) as path:
            pages.plot(found, amount, card or where.device).savefig(path)

    def predict(key: Key) -> Cell:
        """Start from the size of the row's most similar cell, because each guess may build a large network."""
        row = [cell for cell in found.values() if cell.subject == key[0]]
        near = next((cell for cell in reversed(row) if cell.policy == key[1]), row[-1] if row else None)
        return measure.predicted(_BY_NAME[key[0]], key[1], key[2], memory, card, near.largest if near else 0)

    stale = [key for key in chosen if flags.fresh or key not in found or found[key].device != str(where)]
    fill("Predicting", stale, predict)
    runs = [key for key in chosen if found[key].basis == PREDICTED and found[key].largest and _is_run(key, flags)]
    if runs and not card and memory > (free := machine.free_memory()):
        console.print(f"Note: this device has {format_bytes(free)} to spare, so all sizes stay predictions.")
        runs = []
    if flags.times and not (flags.quick or card):
        untimed = [key for key in chosen if not found[key].step_seconds and found[key].largest]
        small = [key for key in untimed if key not in runs and (devices.has_gpu() or key[2] == "float32")]
        small = [key for key in small if key[1] != BUDGET]  # a small step would take no slices
        small.sort(key=lambda key: (_BY_NAME[key[0]].small.model, key[2], key[1]))  # these can share a trace
        fill("Timing", small, lambda key: measure.timed(_BY_NAME[key[0]], found[key]))
    confirm = functools.partial(measure.confirmed, memory=memory, card=card, log=console.print)
    fill("Confirming", runs, lambda key: confirm(_BY_NAME[key[0]], found[key]))
    write()
    if flags.json:
        print_json([dataclasses.asdict(found[key]) for key in chosen])
    else:
        print(f"Wrote {table}, {page} and {plot}.")


def _chosen(flags: Tables) -> list[Key]:
    precisions = [flags.precision] if flags.precision else ["float32"] if flags.quick else get_args(Precision)
    keys = [
        (subject.name, policy, precision)
        for precision in precisions
        for subject in SUBJECTS
        for policy in subject.policies
        if flags.only or not (flags.quick and (subject.table == "depth" or policy == BUDGET))
    ]
    for pattern in flags.only:
        if not any(_matches(key, pattern) for key in keys):
            raise UserError(f"--only {pattern} matches no cell. The rows are: {', '.join(_BY_NAME)}.")
    return [key for key in keys if not flags.only or any(_matches(key, pattern) for pattern in flags.only)]


def _matches(key: Key, pattern: str) -> bool:
    name, _, policy = pattern.lower().partition(":")
    return (key[0] == name if name in _BY_NAME else key[0].startswith(name)) and policy in ("", key[1])


def _is_run(key: Key, flags: Tables) -> bool:
    if flags.quick or flags.confirm == "none":
        return False
    is_headline = key[2] == "float32" and key[1] in _BY_NAME[key[0]].headline
    return is_headline or flags.confirm == "all" or flags.card is not None or devices.has_gpu()
