"""This checkout against the last release, so that a change cannot cost memory or time unnoticed."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import conversation, race, release_steps
from benchmarks.page import Part, Row, mib, page

RELEASE = "88ce33f"
ROUNDS = 7


@page("against-release")
def against_release() -> Iterator[Part]:
    """Against version 0.1.0.

    The same steps in float32, with this checkout and with commit 88ce33f, each in a fresh process. Images are 224×224
    (32×32 for DenseNet-BC) unless the row says otherwise, and BERT has 256 tokens. The first step is timed once, from
    the call of the builder to its end, so it includes planning, tracing and compiling. The two processes then take
    turns for seven rounds. The peak is the highest of them, and the ratio their median, with its range.
    """
    return ((str(index), functools.partial(_compare, name)) for index, name in enumerate(release_steps.CASES))


def _compare(name: str) -> list[Row]:
    command = [sys.executable, "-P", release_steps.__file__, name]
    with contextlib.ExitStack() as stack:
        released = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(["git", "archive", f"--output={released / 'source.tar'}", RELEASE], check=True)
        shutil.unpack_archive(released / "source.tar", released)
        (first_then, ask_then), (first_now, ask_now) = (
            stack.enter_context(conversation.talking_to(command, {**os.environ, "PYTHONPATH": str(folder)}))
            for folder in (released, Path.cwd())
        )
        rounds = [(*ask_then("step"), *ask_now("step")) for _ in range(ROUNDS)]
    peaks_then, seconds_then, peaks_now, seconds_now = zip(*rounds, strict=True)
    return [
        {
            "Step": name,
            "Batch": release_steps.CASES[name].batch_size,
            "Peak in 0.1.0, MiB": mib(max(peaks_then)),
            "Peak now, MiB": mib(max(peaks_now)),
            "Time against 0.1.0": race.ratio(seconds_now, seconds_then),
            "First step in 0.1.0, s": f"{first_then:.1f}",
            "First step now, s": f"{first_now:.1f}",
        }
    ]
