"""Data sets from tensorflow-datasets, which is imported only when one is needed."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from training.errors import UserError
from training.output import console


def is_data_dir(folder: Path) -> bool:
    """Whether `folder` is empty, or is one in which tensorflow-datasets keeps its data."""
    if not folder.is_dir():
        return False
    marks = ("downloads", "*/*/dataset_info.json", "*/*/*/dataset_info.json")
    return not any(folder.glob("[!.]*")) or any(any(folder.glob(mark)) for mark in marks)


@contextlib.contextmanager
def prepared(name: str, folder: Path | None) -> Iterator[Any]:
    """Yield the builder of data set `name`, downloaded if need be, and explain any failure to read from it."""
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or TensorFlow asks Google Cloud's metadata server who it is
    import tensorflow as tf
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or the builder looks in a cloud bucket before the disk
    if not console.is_terminal:
        tfds.disable_progress_bar()

    try:
        builder = tfds.builder(name, data_dir=folder)
        if not builder.is_prepared():
            console.print(f"Downloading {name} to {builder.data_dir}.")
            with contextlib.redirect_stdout(sys.stderr):  # standard output is for the report
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # the network, checksums, extraction and the disk share no class of error
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise UserError(
            f"Could not download and prepare {name}: {cause}\n"
            "Check the connection and try again, or fetch the data another way and name it with --data."
        ) from error
    try:
        yield builder
    except (tf.errors.DataLossError, tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
        raise UserError(
            f"A file in {builder.data_dir} is missing or truncated. Delete that folder to have it prepared again."
        ) from error
