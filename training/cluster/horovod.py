"""One process for each replica, started by horovodrun."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from training.cluster import Cluster
from training.data.sampler import Share
from training.errors import UserError
from zoo import distribute
from zoo.memory import devices

_FUSION_BYTES = 128 * 2**20  # Horovod's own default


class HorovodCluster(Cluster):
    def stand_in(self) -> Cluster:
        fusion = int(os.environ.get("HOROVOD_FUSION_THRESHOLD", _FUSION_BYTES))
        return dataclasses.replace(super().stand_in(), transport_bytes=fusion)

    def gather(self, value: Any) -> list[Any]:
        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
        with tf.device("CPU"):
            lines = distribute.init().allgather(tf.constant(line), name="gather")
        return [json.loads(each) for each in lines.numpy().tobytes().splitlines()]

    def broadcast(self, variables: Sequence[Any]) -> None:
        distribute.broadcast(variables)

    def is_lost_peer(self, error: Exception) -> bool:
        is_of_a_collective = any(name in str(error).lower() for name in ("horovod", "gloo"))
        return is_of_a_collective and isinstance(error, tf.errors.UnknownError | tf.errors.FailedPreconditionError)


def join() -> Cluster:
    try:
        hvd = distribute.init()
    except (ImportError, RuntimeError) as error:
        raise UserError(str(error)) from error
    on_host = "MPI" if hvd.mpi_enabled() else "Gloo"
    if devices.has_gpu():
        transport, sharing = "NCCL" if hvd.nccl_built() else f"{on_host} through host memory", 1
    else:
        transport, sharing = on_host, hvd.local_size()
    return HorovodCluster(Share(hvd.rank(), 1, hvd.size()), f"Horovod ({transport})", replicas_sharing_memory=sharing)
