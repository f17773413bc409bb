"""The two ways that a command ends early without a traceback."""


class UserError(Exception):
    """A fault that the user can mend. The message names the cause and the way out."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after writing a snapshot."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
