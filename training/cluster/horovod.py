"""One process for each replica, started by horovodrun."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from training import cluster
from training.data.batches import Share
from training.errors import UserError
from zoo import distribute
from zoo.backend import allocator

_FUSION_BYTES = 128 * 2**20  # Horovod's own default


class Ranks(cluster.Team):
    def stand_in(self) -> cluster.Team:
        fusion = int(os.environ.get("HOROVOD_FUSION_THRESHOLD", _FUSION_BYTES))
        return dataclasses.replace(super().stand_in(), reserves=fusion)

    def gather(self, value: Any) -> list[Any]:
        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
        with tf.device("CPU"):
            lines = distribute.init().allgather(tf.constant(line), name="gather")
        return [json.loads(each) for each in lines.numpy().tobytes().splitlines()]

    def broadcast(self, variables: Sequence[Any]) -> None:
        distribute.broadcast(variables)

    def explaining_loss(self) -> contextlib.AbstractContextManager[None]:
        return cluster.lost((tf.errors.UnknownError, tf.errors.FailedPreconditionError), ("horovod", "gloo"))


def join(_mode: str) -> cluster.Team:
    try:
        hvd = distribute.init()
    except (ImportError, RuntimeError) as error:
        raise UserError(str(error)) from error
    on_host = "MPI" if hvd.mpi_enabled() else "Gloo"
    if allocator.on_gpu():
        transport, neighbours = "NCCL" if hvd.nccl_built() else f"{on_host} through host memory", 1
    else:
        transport, neighbours = on_host, hvd.local_size()
    return Ranks(Share(hvd.rank(), 1, hvd.size()), f"Horovod ({transport})", neighbours=neighbours)
