"""Joining the cluster that `--distribute` names. TensorFlow is imported only for one of several replicas."""

import os

from training.cluster import ALONE, Cluster
from training.errors import UserError

# `zoo.backend.replicas` knows these variables too, but importing it would import TensorFlow.
_LAUNCHERS = {"HOROVOD_SIZE": "horovodrun", "OMPI_COMM_WORLD_SIZE": "mpirun", "PMI_SIZE": "mpirun"}
_joined: dict[str, Cluster] = {}


def join(mode: str) -> Cluster:
    """A process can join each kind only once, before TensorFlow starts."""
    if mode not in ("horovod", "multiworker") and (launcher := launched_by()):
        raise UserError(
            f"{launcher} started several copies of this command, which would each train alone. "
            "Add --distribute horovod, or start it by itself."
        )
    if mode == "none":
        return ALONE
    if mode not in _joined:
        from training.cluster import horovod, strategy

        _joined[mode] = horovod.join() if mode == "horovod" else strategy.join(mode)
    return _joined[mode]


def launched_by() -> str | None:
    """The program that started this process as one of several ranks, if one did."""
    if (rank := os.environ.get("PMIX_RANK")) and (rank, os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != ("0", "1"):
        return "srun or mpirun"  # PMIx tells a process its rank alone, and Slurm adds how many there are
    return next((name for variable, name in _LAUNCHERS.items() if os.environ.get(variable, "1") != "1"), None)


def is_chief() -> bool:
    """Whether this process reports for the clusters that it has joined."""
    return all(cluster.is_chief for cluster in _joined.values())
