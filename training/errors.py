"""The ways that a command ends early without a traceback."""

import contextlib
from collections.abc import Iterator, Sequence


class UserError(Exception):
    """A fault that the user can mend. The message names the cause and the way out."""


class WriteError(UserError, OSError):
    """A file could not be written."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after writing a snapshot."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def explained(prefix: str = "") -> Iterator[None]:
    """Pass on a refusal of the zoo or of Keras, whose message already names its cause."""
    try:
        yield
    except (ValueError, MemoryError) as error:
        raise UserError(prefix + (str(error) or "Out of memory.")) from error


def listed(faults: Sequence[str], most: int = 20) -> str:
    """Faults as the end of a message, each on a line of its own."""
    rest = [f"and {len(faults) - most:,} more"] if len(faults) > most else []
    return "".join(f"\n  {fault}" for fault in [*faults[:most], *rest])
