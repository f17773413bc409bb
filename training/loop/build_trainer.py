"""From a run's settings to its trainer, on one replica or on many."""

import dataclasses

from training.cluster import Cluster, capacity
from training.errors import UserError
from training.output import silenced
from training.recipes import Recipe, Trainer
from training.recipes.common import runtime
from training.run import Config
from training.settings import Settings
from zoo.backend import allocator
from zoo.memory.step import OUT_OF_MEMORY

_AFTER_FAILURE = 1.25  # what a step that ran out of memory is taken to have needed


def build(recipe: Recipe, config: Config, cluster: Cluster) -> Trainer:
    settings, resolved = config.settings, config.resolved or None
    cluster = dataclasses.replace(cluster, compression=None if settings.compression == "none" else settings.compression)
    if resolved and resolved["batch_size"] % cluster.size:
        raise UserError(
            f"The run's batch of {resolved['batch_size']} cannot be shared evenly among {cluster.size} replicas. "
            "Resume it with a number that divides it."
        )
    capacity.claim()
    if settings.batch_size == "max" and cluster.size > 1 and not resolved:
        settings = _with_largest_batch(recipe, settings, cluster)
    with cluster.scope():
        trainer = recipe.Trainer(settings, resolved, cluster)
    runtime.warn_if_slow(settings.precision)
    digests = cluster.gather(trainer.resolved["data_sha256"])
    if len(set(digests)) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise UserError(f"Rank {other} has other data at {settings.data} than rank 0. Give each a full copy.")
    return trainer


def _with_largest_batch(recipe: Recipe, settings: Settings, cluster: Cluster) -> Settings:
    """Each process searches for one replica. Then all take the recipe's own heaviest step together."""
    memory = capacity.available(cluster.stand_in())
    with silenced():
        alone = recipe.Trainer(settings, None, cluster.stand_in()).resolved
    # What was decided before the search must stay so, since memory depends on it.
    decided = settings.updated({name: alone[name] for name in alone.keys() & {"freeze_norm"}})

    def take_steps(size: int) -> int | None:
        with cluster.scope(), silenced():
            trainer = recipe.Trainer(decided.updated({"batch_size": size * cluster.size}), None, cluster)
        try:
            trainer.train_step(trainer.heaviest_step)  # which also optimises the graph, and tries kernels out
            if not allocator.is_metered():
                return None
            allocator.reset_peak()
            trainer.train_step(trainer.heaviest_step)
        except UserError as error:
            # Other processes would be left waiting for this one's gradients, so then the job must end.
            if not isinstance(error.__cause__, OUT_OF_MEMORY) or cluster.size > cluster.share.local:
                raise
            return int(memory * _AFTER_FAILURE)
        return allocator.peak() // cluster.replicas_sharing_allocator

    size, _ = capacity.confirmed(cluster, alone["batch_size"], memory, take_steps)
    return decided.updated({"batch_size": size * cluster.size})
