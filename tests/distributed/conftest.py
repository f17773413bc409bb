import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
collect_ignore = ["launch.py", "worker.py"]  # scripts


@contextlib.contextmanager
def started(mode, *arguments, log, **environment):
    """A job on two replicas, of which no process outlives the context."""
    command = [sys.executable, HERE / "launch.py", mode, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1])} | environment
    with log.open("w") as file, psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*job.children(recursive=True), job]:
                    process.kill()


@pytest.fixture(name="started", scope="session")
def started_fixture():
    return started


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Run a job on two replicas to its end, and return what it printed."""

    def run(mode, *arguments, **environment):
        log = tmp_path_factory.mktemp("job") / "log"
        with started(mode, *arguments, log=log, **environment) as job:
            assert job.wait(timeout=840) == 0, log.read_text()[-6000:]
        return log.read_text()

    return run
