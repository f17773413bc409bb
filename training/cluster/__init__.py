"""The processes and devices that a run is spread over. This module imports no TensorFlow until a team is used."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from training.data.batches import Share
from training.errors import UserError

_Plain = TypeVar("_Plain")
# `zoo.backend.replicas` knows these variables too, but importing it would import TensorFlow.
_LAUNCHERS = {"HOROVOD_SIZE": "horovodrun", "OMPI_COMM_WORLD_SIZE": "mpirun", "PMI_SIZE": "mpirun"}
_MODULES = {"horovod": "horovod", "mirrored": "strategy", "multiworker": "strategy"}
_joined: dict[str, "Team"] = {}


@dataclasses.dataclass(frozen=True)
class Team:
    """One replica, and what larger teams override. Every process must call these methods, in the same order."""

    share: Share = dataclasses.field(default_factory=Share)
    transport: str = ""
    compression: str | None = None
    neighbours: int = 1
    """The replicas that draw on the same memory as this one, itself included."""
    housemates: int = 1
    """Those of them that also share its allocator, as logical CPUs do."""
    reserves: int | None = None
    """For a stand-in that measures one replica of a team: what the transport takes besides a copy of the gradients."""

    @property
    def size(self) -> int:
        return self.share.replicas

    @property
    def is_chief(self) -> bool:
        return self.share.first == 0

    def describe(self, batch_size: int) -> str:
        """For the line with which a run begins."""
        if not self.transport:
            return ""
        compressed = f", compressed to {self.compression}" if self.compression else ""
        ranks = f"{self.size} rank{'s' * (self.size > 1)}"
        return f"{ranks} with a batch of {batch_size // self.size} on each, over {self.transport}{compressed}"

    def stand_in(self) -> "Team":
        """One replica, with the memory that each has here."""
        return Team(neighbours=self.neighbours, housemates=self.housemates, reserves=0)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Models and optimizers are made in it."""
        return contextlib.nullcontext()

    def function(self, fn: Callable[..., Any], xla: bool) -> Callable[..., Sequence[Any]]:
        """`fn`, traced. It takes this process's rows, and returns a result for each of its replicas."""
        import tensorflow as tf

        traced = tf.function(fn, jit_compile=xla, autograph=False)
        return lambda *batch: [traced(*batch)]

    def mapped(self, fn: Callable[[Any], Any], xla: bool) -> Callable[[Any], np.ndarray]:
        """Likewise for a function from rows to rows, whose results are joined."""
        each = self.function(fn, xla)
        return lambda inputs: np.concatenate(each(inputs))

    def gather(self, value: _Plain) -> list[_Plain]:
        """Each process's value, by rank. Values travel as JSON."""
        return [value]

    def broadcast(self, variables: Sequence[Any]) -> None:
        """Give every replica the chief's values."""

    def copies(self, variable: Any) -> list[np.ndarray]:
        """Its value on each of this process's replicas."""
        return [variable.numpy()]

    def explaining_loss(self) -> contextlib.AbstractContextManager[None]:
        """Turn the failure of another process into a message."""
        return contextlib.nullcontext()

    def from_chief(self, work: Callable[[], _Plain]) -> _Plain:
        """The result of `work`, which only the chief does. If that fails, all do."""
        result, failure = None, None
        try:
            result = work() if self.is_chief else None
        except (UserError, OSError) as error:
            if self.size == self.share.local:
                raise
            failure = str(error)
        result, failure = self.gather((result, failure))[0]
        if failure is not None:
            raise UserError(failure)
        return result  # type: ignore[return-value]


ALONE = Team()


def join(mode: str) -> Team:
    """The team that `--distribute` names. A process can join each kind only once, before TensorFlow starts."""
    if mode != "horovod" and (launcher := launched_by()):
        raise UserError(
            f"{launcher} started several copies of this command, which would each train alone. "
            "Add --distribute horovod, or start it by itself."
        )
    if mode == "none":
        return ALONE
    if mode not in _joined:
        _joined[mode] = importlib.import_module(f"training.cluster.{_MODULES[mode]}").join(mode)
    return _joined[mode]


def launched_by() -> str | None:
    """The program that started this process as one of several ranks, if one did."""
    return next((name for variable, name in _LAUNCHERS.items() if os.environ.get(variable, "1") != "1"), None)


def is_chief() -> bool:
    """Whether this process reports for the teams that it has joined."""
    return all(team.is_chief for team in _joined.values())


@contextlib.contextmanager
def lost(kinds: tuple[type[Exception], ...], marks: Sequence[str] = ("",)) -> Iterator[None]:
    """Errors of these kinds, with one of these marks in their text, mean that another process has gone."""
    try:
        yield
    except kinds as error:
        if not any(mark in str(error).lower() for mark in marks):
            raise
        raise UserError(
            "Another rank has died or cannot be reached, so training stops. "
            "Start all ranks again with --resume to go on from the last snapshot."
        ) from error
