"""From a run's settings to its trainer, on one replica or on many."""

from collections.abc import Callable

from training.cluster import Cluster, capacity
from training.errors import UserError
from training.output import console, silenced
from training.recipes.common.trainer import Trainer
from training.run import Config
from training.settings import Settings
from zoo.memory import devices, machine


def build(make: Callable[..., Trainer], config: Config, cluster: Cluster) -> Trainer:
    settings, resolved = config.settings, config.resolved or None
    if resolved and resolved["batch_size"] % cluster.size:
        raise UserError(
            f"The run's batch of {resolved['batch_size']} cannot be shared evenly among {cluster.size} replicas. "
            "Resume it with a number that divides it."
        )
    machine.claim_cpu_cap()
    if settings.batch_size == "max" and cluster.size > 1 and not resolved:
        settings = _with_largest_batch(make, settings, cluster)
    with cluster.scope():
        trainer = make(settings, resolved, cluster)
    if reason := machine.slowness(settings.precision):
        console.print(f"Warning: --precision {settings.precision} saves memory here, but will be slow: {reason}.")
    digests = cluster.gather(trainer.resolved["data_sha256"])
    if len(set(digests)) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise UserError(f"Rank {other} has other data at {settings.data} than rank 0. Give each a full copy.")
    return trainer


def _with_largest_batch(make: Callable[..., Trainer], settings: Settings, cluster: Cluster) -> Settings:
    """Each process searches for one replica. Then all take the recipe's own heaviest step together."""
    memory = capacity.available(cluster.stand_in())
    with silenced():
        alone = make(settings, None, cluster.stand_in()).resolved
    # Frozen batch norm changes the memory, so the choice that was made for the search is kept.
    decided = settings.updated({name: alone[name] for name in alone.keys() & {"freeze_norm"}})

    def take_steps(size: int) -> int | None:
        with cluster.scope(), silenced():
            trainer = make(decided.updated({"batch_size": size * cluster.size}), None, cluster)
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
    return decided.updated({"batch_size": size * cluster.size})
