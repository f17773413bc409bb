"""Prepare tensorflow-datasets' cifar10 from a local copy of the official binary files, without a network.

python benchmarks/prepare_tfds.py ~/.cache/cifar-10/cifar-10-batches-bin ~/.cache/tfds-cifar
zoo train cifar10 --data ~/.cache/tfds-cifar
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import tyro

from training.data import tfds


def prepare(official: Path, out: Path, /) -> None:
    """Run the library's own builder, with the local files in place of its download.

    Args:
        official: The folder that cifar-10-binary.tar.gz unpacks to.
        out: The tensorflow-datasets folder to prepare it in.
    """
    files = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin", "batches.meta.txt"]
    if missing := [file for file in files if not (official / file).is_file()]:
        sys.exit(f"error: {official} lacks {missing[0]}. Name the folder that cifar-10-binary.tar.gz unpacks to.")

    library = tfds.library()
    builder = library.builder("cifar10", data_dir=out)
    with tempfile.TemporaryDirectory() as unpacked:
        Path(unpacked, "cifar-10-batches-bin").symlink_to(official.absolute())

        class Local:
            def download_and_extract(self, _url: Any) -> str:
                return unpacked

        split_generators = builder._split_generators
        builder._split_generators = lambda dl_manager: split_generators(Local())
        builder.download_and_prepare(download_config=library.download.DownloadConfig(try_download_gcs=False))
    counts = ", ".join(f"{split.num_examples:,} {name}" for name, split in builder.info.splits.items())
    print(f"{builder.data_dir} holds {counts} images.")


if __name__ == "__main__":
    tyro.cli(prepare)
