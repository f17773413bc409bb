"""From a run's settings to its trainer, on one replica or on many."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from training.cluster import Cluster, capacity
from training.errors import UserError
from training.output import console, silenced
from training.recipes.common import study
from training.recipes.common.trainer import Trainer
from training.run import Config, digest
from zoo.memory import devices, machine


def build(make: Callable[..., Trainer], config: Config, cluster: Cluster) -> Trainer:
    settings, resolved = config.settings, config.resolved
    if resolved and resolved["batch_size"] % cluster.size:
        raise UserError(
            f"The run's batch of {resolved['batch_size']} cannot be shared evenly among {cluster.size} replicas. "
            "Resume it with a number that divides it."
        )
    data, config = study.split(config)
    digests = cluster.gather(digest(config.examples))
    if other := next((rank for rank, own in enumerate(digests) if own != digests[0]), None):
        raise UserError(f"Rank {other} has other data at {settings.data} than rank 0. Give each a full copy.")
    if reason := machine.slowness(settings.precision):
        console.print(f"Warning: --precision {settings.precision} saves memory here, but will be slow: {reason}.")

    def trainer(replicas: Cluster, **decided: Any) -> Trainer:
        keras.utils.set_random_seed(settings.seed)
        with replicas.scope():
            return make(dataclasses.replace(config, settings=settings.updated(decided)), data, replicas)

    machine.claim_cpu_cap()
    searches = settings.batch_size == "max" and cluster.size > 1 and not resolved
    return trainer(cluster, **_largest_batch(trainer, cluster) if searches else {})


def _largest_batch(make: Callable[..., Trainer], cluster: Cluster) -> dict[str, Any]:
    """Each process searches for one replica. Then all take the recipe's own heaviest step together."""
    memory = capacity.available(cluster.stand_in())
    with silenced():
        alone = make(cluster.stand_in()).resolved
    # Frozen batch norm changes the memory, so the choice that was made for the search is kept.
    decided = {name: alone[name] for name in alone.keys() & {"freeze_norm"}}

    def take_steps(size: int) -> int | None:
        with silenced():
            trainer = make(cluster, **decided, batch_size=size * cluster.size)
        try:
            with devices.raising_memory_error():
                trainer.train_step(trainer.heaviest_step)  # which also optimises the graph, and tries kernels out
                peak = machine.peak_of(lambda: trainer.train_step(trainer.heaviest_step))
            return peak // cluster.replicas_sharing_allocator
        except MemoryError:
            if cluster.size > cluster.share.local:  # the other processes wait for this one's gradients, so the job ends
                raise
            return None

    size, _ = capacity.largest_together(cluster, alone["batch_size"], memory, take_steps)
    return decided | {"batch_size": size * cluster.size}
