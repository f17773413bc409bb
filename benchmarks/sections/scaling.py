"""Two ranks against one."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import training
from benchmarks.pages import Row
from benchmarks.section import Part, section
from benchmarks.sections.accuracy import CIFAR

_RECORD_BYTES = 3073  # of an image and its label in CIFAR-10's binary files


@section("two-ranks", data=CIFAR)
def two_ranks(data: Path) -> Iterator[Part]:
    """Two Horovod ranks against one process.

    DenseNet-BC-22 on CIFAR-10 with `checkpoint=True`, in float32, over Gloo on one machine. Each process stands for
    one device: it has one thread and 256 MiB, and Horovod's fusion buffer is 4 MiB. The largest batch is that of
    `zoo max-batch`, confirmed by real steps. The throughput is that of `zoo train` with 64 images on each rank, over
    the second and third epochs on the first 2,560 images.
    """
    model = ["densenet_cifar", "--depth", "22"]
    one_device = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1", "HOROVOD_FUSION_THRESHOLD": str(2**22)}

    def zoo_on(ranks: int, *words: object) -> Any:
        launcher = [Path(sys.executable).with_name("horovodrun"), "-np", ranks, "-H", f"127.0.0.1:{ranks}", "--gloo"]
        command = [*(launcher if ranks > 1 else []), sys.executable, "-m", "training", *words, "--json"]
        printed = subprocess.check_output(list(map(str, command)), env=os.environ | one_device, text=True)
        return json.loads(re.sub(r"(?m)^\[0\]<stdout>:", "", printed))

    def measure(ranks: int) -> list[Row]:
        largest = zoo_on(ranks, "max-batch", *model, "--memory", "256MiB", "--optimizer", "sgd")["batch_size"]
        with tempfile.TemporaryDirectory() as scratch:
            part, out = shutil.copytree(data, Path(scratch, data.name)), Path(scratch, "run")
            for file in part.glob("*_batch*.bin"):
                os.truncate(file, 512 * _RECORD_BYTES)
            mode = ["--distribute", "horovod" if ranks > 1 else "none", "--batch-size", 64 * ranks]
            zoo_on(ranks, "train", "cifar10", "--data", part, "--model", *model, *mode, "--epochs", 3, "--out", out)
            first, _, last = (row["seconds"] for row in training.Run(out).metrics())
        return [{"Ranks": ranks, "Largest batch": largest, "Images a second": f"{2 * 2560 / (last - first):.0f}"}]

    return ((str(ranks), functools.partial(measure, ranks)) for ranks in (1, 2))
