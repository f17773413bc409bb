"""Whether the step that is being traced may be run in slices of its batch.

Code that has a choice then takes operations whose treatment of the batch is plain to see: a norm takes its moments
apart from its kernel, and a barrier reads no tensor's values.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_expected = contextvars.ContextVar("slices", default=False)
is_expected = _expected.get


@contextlib.contextmanager
def expected() -> Iterator[None]:
    token = _expected.set(True)
    try:
        yield
    finally:
        _expected.reset(token)
