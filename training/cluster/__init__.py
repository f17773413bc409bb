"""The processes and devices that a run is spread over. Importing this module does not import TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from training.data.sampler import Share
from training.errors import UserError

_Plain = TypeVar("_Plain")


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A single replica. Subclasses span several, and every process must then call these methods in the same order."""

    share: Share = dataclasses.field(default_factory=Share)
    transport: str = ""
    replicas_sharing_memory: int = 1
    """The replicas that draw on the same memory as this one, itself included."""
    replicas_sharing_allocator: int = 1
    """Those that also use the same allocator, as the logical CPUs of one process do."""
    transport_bytes: int | None = None
    """Set when one replica is measured alone: the bytes that the transport needs besides a copy of the gradients."""

    @property
    def size(self) -> int:
        return self.share.replicas

    @property
    def is_chief(self) -> bool:
        return self.share.first == 0

    def describe(self, batch_size: int, compression: str | None = None) -> str:
        """For the line with which a run begins."""
        if not self.transport:
            return ""
        compressed = f", compressed to {compression}" if compression else ""
        ranks = f"{self.size} rank{'s' * (self.size > 1)}"
        return f"{ranks} with a batch of {batch_size // self.size} on each, over {self.transport}{compressed}"

    def stand_in(self) -> "Cluster":
        """A single replica that has as much memory as each of these, for the search for a batch size."""
        return Cluster(
            replicas_sharing_memory=self.replicas_sharing_memory,
            replicas_sharing_allocator=self.replicas_sharing_allocator,
            transport_bytes=0,
        )

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Models and optimizers are made in it."""
        return contextlib.nullcontext()

    def function(self, fn: Callable[..., Any], xla: bool) -> Callable[..., Sequence[Any]]:
        """`fn`, traced. It takes this process's rows, and returns a result for each of its replicas."""
        import tensorflow as tf

        traced = tf.function(fn, jit_compile=xla, autograph=False)
        return lambda *batch: [traced(*batch)]

    def mapped(self, fn: Callable[[Any], Any], xla: bool) -> Callable[[Any], np.ndarray]:
        """Like `function`, for an `fn` that returns a row for each row of its input. The results are concatenated."""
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

    def is_lost_peer(self, error: Exception) -> bool:
        """Whether `error` means that another process has gone."""
        return False

    @contextlib.contextmanager
    def explaining_lost_peers(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.is_lost_peer(error):
                raise
            raise UserError(
                "Another rank has died or cannot be reached, so training stops. "
                "Start all ranks again with --resume to go on from the last snapshot."
            ) from error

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


ALONE = Cluster()
