import shutil

import pytest

from training import Run


@pytest.fixture
def rewound(tmp_path):
    """Copy a run as it was at its last snapshot but one. Resuming that saves a test the trace of a first part."""

    def rewind(run):
        copy = Run(shutil.copytree(run.folder, tmp_path / "rewound"))
        copy.previous_snapshot_path.replace(copy.snapshot_path)
        return copy

    return rewind
