"""A process that stays alive between measurements, so that it can take turns with others."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


@contextlib.contextmanager
def talking_to(
    command: Sequence[str], environment: Mapping[str, str], advice: str = ""
) -> Iterator[tuple[Any, Callable[[str], Any]]]:
    """The process answers each line with a line of JSON. This yields its first line, and a way to ask for more."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def answer() -> Any:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"`{' '.join(command)}` ended. {advice}")
            return json.loads(line)

        def ask(line: str) -> Any:
            print(line, file=process.stdin, flush=True)
            return answer()

        yield answer(), ask
