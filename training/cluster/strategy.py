"""tf.distribute: several devices in one process, or several processes that TF_CONFIG describes."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from training.cluster import Cluster
from training.data.sampler import Share
from training.errors import UserError
from training.output import console
from zoo.memory import devices

CPU_REPLICAS = "ZOO_CPU_REPLICAS"
_EXAMPLE = '{"cluster": {"worker": ["first:2222", "second:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class StrategyCluster(Cluster):
    strategy: Any = None

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope()

    def function(self, fn: Callable[..., Any], xla: bool) -> Callable[..., Sequence[Any]]:
        inner = tf.function(fn, jit_compile=True, autograph=False) if xla else fn

        @tf.function(autograph=False)
        def on_all(*batch: Any) -> Any:
            def own_rows(rows: Any) -> Any:
                parts = iter(tf.split(rows, self.share.local))
                return self.strategy.experimental_distribute_values_from_function(lambda _: next(parts))

            results = self.strategy.run(inner, args=tf.nest.map_structure(own_rows, batch))
            return None if results is None else self.strategy.experimental_local_results(results)

        return on_all

    def gather(self, value: Any) -> list[Any]:
        if self.size == self.share.local:
            return [value]
        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8).astype(np.float32)  # which NCCL can carry
        lines = self.strategy.gather(self._on_first(line, line[:0]), 0)
        return [json.loads(each) for each in lines.numpy().astype(np.uint8).tobytes().splitlines()]

    def broadcast(self, variables: Sequence[Any]) -> None:
        for variable in variables if self.size > self.share.local else ():
            value = np.asarray(variable.numpy())
            if value.dtype.kind != "f":
                variable.assign(np.array(self.gather(value.tolist())[0], value.dtype))
            elif value.size:
                zeros = np.zeros_like(value)
                total = self.strategy.reduce("SUM", self._on_first(value if self.is_chief else zeros, zeros), None)
                variable.assign(total.numpy())

    def copies(self, variable: Any) -> list[np.ndarray]:
        if not isinstance(variable, keras.Variable):
            return [variable.numpy()] * self.share.local
        return [copy.numpy() for copy in self.strategy.experimental_local_results(variable.value)]

    def is_lost_peer(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError | tf.errors.CancelledError)

    def _on_first(self, first: np.ndarray, others: np.ndarray) -> Any:
        """A value for each of this process's replicas."""
        values = iter([first, *[others] * self.share.local])
        return self.strategy.experimental_distribute_values_from_function(lambda _: tf.constant(next(values)))


def join(mode: str) -> Cluster:
    try:
        strategy, sharing = _mirrored() if mode == "mirrored" else _multiworker()
    except RuntimeError as error:
        raise UserError(f"--distribute {mode} must be set up before TensorFlow starts: {error}") from error
    numbers = strategy.experimental_distribute_values_from_function(lambda at: at.replica_id_in_sync_group)
    places = [int(number) for number in strategy.experimental_local_results(numbers)]
    in_process = "NCCL" if devices.has_gpu() else "shared memory"
    transport = in_process if mode == "mirrored" else "TensorFlow's collectives"
    share = Share(places[0], len(places), strategy.num_replicas_in_sync)
    return StrategyCluster(
        share,
        f"tf.distribute ({transport})",
        replicas_sharing_memory=sharing,
        replicas_sharing_allocator=1 if devices.has_gpu() else share.local,
        strategy=strategy,
    )


def _mirrored() -> tuple[tf.distribute.Strategy, int]:
    if tf.config.get_visible_devices("GPU"):
        strategy, sharing = tf.distribute.MirroredStrategy(), 1
    else:
        if not (count := os.environ.get(CPU_REPLICAS, "1")).isdecimal() or not (sharing := int(count)):
            raise UserError(f"{CPU_REPLICAS} must be a whole number above 0, not {count!r}.")
        if sharing > 1:
            parts = [tf.config.LogicalDeviceConfiguration()] * sharing
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(sharing)])
    if strategy.num_replicas_in_sync == 1:
        console.print("Note: --distribute mirrored finds only one device.")
    return strategy, sharing


def _multiworker() -> tuple[tf.distribute.Strategy, int]:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        own = config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
        hosts = [address.rpartition(":")[0] for addresses in config["cluster"].values() for address in addresses]
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    except (KeyError, IndexError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"--distribute multiworker needs TF_CONFIG to name the workers and this one's place, as in {_EXAMPLE} "
            f"({type(error).__name__}: {error})."
        ) from error
    return strategy, 1 if devices.has_gpu() else hosts.count(own.rpartition(":")[0])
