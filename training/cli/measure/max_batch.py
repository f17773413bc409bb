"""`zoo max-batch`."""

import dataclasses

from training.cli.commands import MaxBatch
from training.cli.measure import subject
from training.cluster import Cluster, capacity, launch
from training.errors import UserError, explained
from training.output import console, print_json, silenced
from training.recipes.common import runtime
from zoo.memory import MaxBatch as Report
from zoo.memory import StepSpec, find_max_batch, trace_step
from zoo.units import parse_bytes


def run(flags: MaxBatch) -> None:
    cluster = launch.join("horovod" if launch.launched_by() else "none")
    with cluster.explaining_lost_peers(), silenced(not cluster.is_chief):
        report = _search(flags, cluster)
    if flags.json and cluster.is_chief:
        print_json({**dataclasses.asdict(report), "checkpoint": flags.checkpoint, "ranks": cluster.size})
    if not report.batch_size:
        raise UserError(str(report))
    if not flags.json and cluster.is_chief:
        setting = filter(None, [f"checkpoint {flags.checkpoint}", cluster.describe(report.batch_size)])
        print(f"{report}\n  {', '.join(setting)}")


def _search(flags: MaxBatch, cluster: Cluster) -> Report:
    """With several ranks the batch is the global one, and the memory and the peak are one rank's."""
    with explained():
        memory = None if flags.memory is None else parse_bytes(flags.memory)
        model, shape = subject.model_and_shape(flags, compiled=True, checkpoint=flags.checkpoint)
        xla = runtime.uses_xla(flags.xla, model)
        spec = StepSpec(input_shape=shape, optimizer=flags.optimizer, xla=xla, card=flags.card)
        if cluster.size > 1:
            memory = memory or capacity.available(cluster)
        alone = capacity.for_search(model, cluster.stand_in(), memory) if cluster.size > 1 else memory
        report = find_max_batch(model, alone, spec, flags.confirm, console.print)
    if cluster.size == 1:
        return report
    assert memory is not None
    size, peak, seconds = min(cluster.gather(report.batch_size)), report.peak_bytes, {}
    if size and flags.confirm:
        optimizer = flags.optimizer or getattr(model, "optimizer", None) or "adam"
        together = trace_step(model, None, spec, together=True, optimizer=optimizer)

        def take_steps(size: int) -> int:
            measured = together.measure(size, steps=1)
            seconds[size] = measured.step_seconds
            return measured.peak_bytes

        with capacity.explaining_memory("Give a smaller --memory."):
            size, peak = capacity.largest_together(cluster, size, memory, take_steps)
    return dataclasses.replace(
        report,
        memory_bytes=memory,
        batch_size=size * cluster.size,
        peak_bytes=peak,
        fails_at=None,
        step_seconds=seconds.get(size),
    )
