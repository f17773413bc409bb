"""The memory that each replica has, and the batch that fits in it."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import keras

from training.cluster import Cluster
from training.errors import UserError, explained
from training.output import console
from zoo.memory import RESERVE, StepSpec, bytes_of, devices, find_max_batch, largest, machine
from zoo.units import format_bytes

FREE_THE_DEVICE = "Stop other work on the device, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."


def available(cluster: Cluster) -> int:
    """For one replica: its GPU, or its part of the host's memory, or the cap on its allocator."""
    if devices.has_gpu():
        return devices.capacity()
    return _cpu_cap(cluster) or machine.free_host_memory() // cluster.replicas_sharing_memory


def for_search(model: keras.Model, cluster: Cluster, memory: int | None = None) -> int | None:
    """What a search on one replica may use, which leaves room for the exchange of gradients. None is all."""
    if cluster.transport_bytes is None:
        return memory or _cpu_cap(cluster)  # the search runs in other processes, which would not see the cap
    memory = memory or available(cluster)
    exchange = cluster.transport_bytes + sum(map(bytes_of, model.trainable_weights))
    if exchange >= memory:
        raise UserError(f"Exchanging gradients takes {format_bytes(exchange)}, and there is {format_bytes(memory)}.")
    return memory - exchange


def largest_alone(model: keras.Model, spec: StepSpec, cluster: Cluster, examples: int) -> int:
    """`--batch-size max` on one replica, for a training set of this size."""
    console.print("Searching for the largest batch that fits.")
    with explained("--batch-size max: "):
        memory = for_search(model, cluster)
        report = find_max_batch(
            model, memory and round(memory * (1 - RESERVE)), spec, True, console.print, most=examples
        )
    if not report.batch_size:
        raise UserError(str(report))
    return report.batch_size


def largest_together(
    cluster: Cluster, alone: int, memory: int, take_steps: Callable[[int], int | None]
) -> tuple[int, int | None]:
    """The batch for each replica, which is at most the one that fitted `alone`; and its highest peak on any.

    `take_steps(size)` takes real steps on all replicas, and returns this one's peak: None if it ran out of memory.
    """
    most, memory, peaks = min(cluster.gather(alone)), min(cluster.gather(memory)), {}

    def trial(size: int) -> int | None:
        console.print(f"Trying batch {size * cluster.size:,} on all {cluster.size} replicas.")
        gc.collect()
        each = cluster.gather(take_steps(size))
        peaks[size] = None if None in each else max(peak or 0 for peak in each)
        return peaks[size]

    if not (size := largest(trial, memory * (1 - RESERVE / 2), range(1, most + 1), most, upward=False)):
        raise UserError(f"Not even one example for each replica fits in {format_bytes(memory)}.")
    return size, peaks[size]


@contextlib.contextmanager
def explaining_memory(way_out: str = FREE_THE_DEVICE) -> Iterator[None]:
    """Turn running out of memory into a message that ends with `way_out`."""
    try:
        with devices.raising_memory_error():
            yield
    except MemoryError as error:
        raise UserError(f"Out of memory. {way_out}") from error


def _cpu_cap(cluster: Cluster) -> int | None:
    return (cap := machine.cpu_cap()) and cap // cluster.replicas_sharing_allocator
