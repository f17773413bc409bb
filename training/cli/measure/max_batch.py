"""`zoo max-batch`."""

import dataclasses
from typing import Any

import zoo
from training.cli.commands import MaxBatch
from training.cli.measure import subject
from training.cluster import Cluster, capacity, launch
from training.errors import UserError, explained
from training.output import console, print_json, silenced
from training.recipes.common import runtime
from zoo.memory.batch_size import MaxBatch as Report
from zoo.memory.batch_size import TooMuchMemoryError
from zoo.memory.trace import trace_step


def run(flags: MaxBatch) -> None:
    cluster = launch.join("horovod" if launch.launched_by() else "none")
    with cluster.explaining_loss(), silenced(not cluster.is_chief):
        report = _search(flags, cluster)
    if flags.json and cluster.is_chief:
        print_json({**dataclasses.asdict(report), "checkpoint": flags.checkpoint, "ranks": cluster.size})
    if not report.batch_size:
        raise UserError(str(report))
    if not flags.json and cluster.is_chief:
        print(
            f"{report}\n  "
            + ", ".join(filter(None, [f"checkpoint {flags.checkpoint}", cluster.describe(report.batch_size)]))
        )


def _search(flags: MaxBatch, cluster: Cluster) -> Report:
    """With several ranks the batch is the global one, and the memory and the peak are one rank's."""
    memory = subject.memory_of(flags)
    with explained():
        model, shape = subject.model_and_shape(flags, compiled=True, checkpoint=flags.checkpoint)
        step: dict[str, Any] = {"input_shape": shape, "optimizer": flags.optimizer, "xla": runtime.uses_xla(flags.xla)}
        if cluster.size > 1:
            memory = memory or capacity.available(cluster)
        alone = capacity.for_search(model, cluster.stand_in(), memory) if cluster.size > 1 else memory
        try:
            report = zoo.max_batch_size(model, alone, confirm=flags.confirm, log=console.print, **step)
        except TooMuchMemoryError as error:
            raise UserError(f"{error.fact} Add --no-confirm for a prediction.") from error
    if cluster.size == 1:
        return report
    assert memory is not None
    size, peak, seconds = min(cluster.gather(report.batch_size)), report.peak_bytes, []
    if size and flags.confirm:
        step["optimizer"] = flags.optimizer or getattr(model, "optimizer", None) or "adam"
        together = trace_step(model, None, together=True, **step)

        def take_steps(size: int) -> int:
            measured = together.measure(size, steps=1)
            seconds.append(measured.step_seconds)
            return measured.peak_bytes

        with runtime.explaining_memory("Give a smaller --memory."):
            size, peak = capacity.confirmed(cluster, size, memory, take_steps)
    last = seconds[-1] if seconds else None
    return dataclasses.replace(
        report, memory_bytes=memory, batch_size=size * cluster.size, peak_bytes=peak, step_seconds=last
    )
