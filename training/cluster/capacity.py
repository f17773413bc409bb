"""The memory that one replica has, and confirming a batch in it with the steps of a whole cluster."""

import gc
import os
from collections.abc import Callable

import keras

from training.cluster import ALONE, Cluster
from training.errors import UserError
from training.output import console
from zoo.backend import allocator
from zoo.backend.costs import bytes_of
from zoo.memory import machine
from zoo.memory.growth import TRIAL_SHARE
from zoo.units import format_bytes


def available(cluster: Cluster) -> int:
    """For one replica: its GPU, or its part of the host's memory, or the cap on its allocator."""
    if allocator.on_gpu():
        return allocator.gpu_capacity()
    return _cpu_limit(cluster) or machine.free_host_memory() // cluster.replicas_sharing_memory


def claim() -> None:
    """Have a capped CPU serve its memory as the search's trials had it, so that the batch which they find trains."""
    if _cpu_limit(ALONE) and allocator.is_metered() and allocator.peak() < 2**20:
        allocator.claim_whole_cap()


def for_search(model: keras.Model, cluster: Cluster, memory: int | None = None) -> int | None:
    """What a search on one replica may use, which leaves room for the exchange of gradients. None is all."""
    if cluster.transport_bytes is None:
        return memory or _cpu_limit(cluster)
    memory = memory or available(cluster)
    exchange = cluster.transport_bytes + sum(map(bytes_of, model.trainable_weights))
    if exchange >= memory:
        raise UserError(f"Exchanging gradients takes {format_bytes(exchange)}, and there is {format_bytes(memory)}.")
    return memory - exchange


def confirmed(
    cluster: Cluster, size: int, memory: int, take_steps: Callable[[int], int | None]
) -> tuple[int, int | None]:
    """The batch for each replica, from the `size` that fitted this one alone; and its highest peak on any.

    `take_steps(size)` takes real steps with the whole cluster and returns the peak, if the allocator reports one.
    """
    size = min(cluster.gather(size))
    while size:
        console.print(f"Trying batch {size * cluster.size:,} on all {cluster.size} replicas.")
        gc.collect()
        peaks = cluster.gather((take_steps(size), memory))
        excess = max((peak or 0) / (own * TRIAL_SHARE) for peak, own in peaks)
        if excess <= 1:
            return size, max(peak or 0 for peak, _ in peaks) or None
        size = int(size / excess)
    raise UserError(f"Not even one example for each replica fits in {format_bytes(memory)}.")


def _cpu_limit(cluster: Cluster) -> int | None:
    """The cap on this process's CPU allocator, in bytes. The search runs in other processes, and would not see it."""
    mebibytes = os.environ.get(allocator.CAP_VARIABLE, "")
    capped = os.environ.get(allocator.METER_VARIABLE, "").lower() in ("true", "1") and mebibytes.isdecimal()
    return int(mebibytes) * 2**20 // cluster.replicas_sharing_allocator if capped and not allocator.on_gpu() else None
