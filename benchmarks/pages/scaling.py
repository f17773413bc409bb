"""Mixed precision, and two ranks against one."""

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
from benchmarks.page import Part, Row, page
from benchmarks.pages.accuracy import CIFAR
from benchmarks.pages.bert import without_gradients
from training import models
from training.flags import Precision
from zoo.memory.search import Growth
from zoo.memory.trace import trace_step

_RECORD_BYTES = 3073  # of an image and its label in CIFAR-10's binary files

# The title, the builder's options, the shape of an example, and the smaller batch.
FAMILIES: dict[str, tuple[str, dict[str, Any], tuple[int, ...], int]] = {
    "densenet_cifar": ("DenseNet-BC-100, 32×32", {}, (32, 32, 3), 16),
    "resnet50": ("ResNet-50, 224×224", {}, (224, 224, 3), 4),
    "bert_base": ("BERT-base, 256 tokens", {"classes": 2}, (256,), 2),
    "cyclegan": ("CycleGAN, 32×32", {}, (32, 32, 3), 8),
}


@page("mixed-precision")
def mixed_precision() -> Iterator[Part]:
    """Activation memory in mixed precision.

    The growth of a forward and backward pass's peak for each added example, when a small batch is doubled, in graph
    mode, without recomputation, and with the gradients reduced as for [BERT-base](bert-base.md). bfloat16 has the size
    of float16. On a CPU each convolution works on float32 copies of its tensors. Recomputation leaves mostly those, so
    with it the ratio is higher.
    """

    def each_example(name: str, precision: Precision) -> float:
        _, options, shape, size = FAMILIES[name]
        model = models.create_model(name, precision, **options)
        step = without_gradients(trace_step(model, None, input_shape=shape, update=False))
        peaks = {batch: step.measure(batch, steps=1, timed=False).peak_bytes for batch in (size, 2 * size)}
        return Growth(peaks).bytes_per_example / 2**20

    def measure(name: str) -> list[Row]:
        full, half = each_example(name, "float32"), each_example(name, "float16")
        sizes = {"float32, MiB": f"{full:.1f}", "float16, MiB": f"{half:.1f}", "Ratio": f"{half / full:.2f}×"}
        return [{"Model": FAMILIES[name][0], **sizes}]

    return ((name, functools.partial(measure, name)) for name in FAMILIES)


@page("two-ranks", data=CIFAR)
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
